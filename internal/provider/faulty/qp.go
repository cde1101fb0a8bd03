package faulty

import (
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type qp struct {
	object
	inner          provider.QP
	sendCQ, recvCQ *cq
	srq            *srq
	// limits has the inner QP's limits, less what the Config takes away.
	limits provider.QPLimits
	// datagrams is set for a UD QP.
	datagrams bool
}

func (o *pd) NewQP(config provider.QPConfig) (provider.QP, error) {
	q, err := o.newQP(config, o.inner.NewQP)
	if err != nil {
		return nil, err
	}
	return q, nil
}

// newQP wraps the QP that create makes. create gets a config that names the inner CQs and SRQ.
func (o *pd) newQP(config provider.QPConfig, create func(provider.QPConfig) (provider.QP, error)) (*qp, error) {
	d := o.device
	if err := d.check(NewQP); err != nil {
		return nil, err
	}
	q := &qp{datagrams: config.Type == provider.UD}
	if q.datagrams {
		if err := d.require(provider.CapUD); err != nil {
			return nil, err
		}
	}
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*srq)
	hasUnwrappedQueue := q.sendCQ == nil || q.recvCQ == nil || (q.srq == nil && config.SRQ != nil)
	want := config.Limits
	exceedsLimits := want.Inline > d.info.MaxInline || max(want.SendSGE, want.RecvSGE) > d.info.MaxSGE
	if hasUnwrappedQueue || exceedsLimits {
		return nil, syscall.EINVAL
	}
	config.SendCQ = q.sendCQ.inner
	config.RecvCQ = q.recvCQ.inner
	if q.srq != nil {
		config.SRQ = q.srq.inner
	}

	if d.openQPs.Add(1) > int64(d.info.MaxQP) {
		d.openQPs.Add(-1)
		return nil, syscall.ENOMEM
	}
	inner, err := create(config)
	if err != nil {
		d.openQPs.Add(-1)
		return nil, err
	}
	q.inner = inner
	q.limits = inner.Limits()
	q.limits.SendSGE = min(q.limits.SendSGE, d.info.MaxSGE)
	q.limits.RecvSGE = min(q.limits.RecvSGE, d.info.MaxSGE)
	if o.provider.config.NoInline {
		q.limits.Inline = 0
	}
	q.init(o.provider, d, "QP")
	store(o.provider, o.provider.qps, q.inner, q)
	return q, nil
}

func (q *qp) Number() uint32            { return q.inner.Number() }
func (q *qp) Limits() provider.QPLimits { return q.limits }

func (q *qp) Capabilities() provider.Capabilities {
	return q.inner.Capabilities() &^ q.provider.config.Without
}

func (q *qp) Modify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	if err := q.device.check(ModifyQP); err != nil {
		return err
	}
	if mask&provider.AttrState != 0 {
		defer q.endDelay()
	}
	return q.inner.Modify(attr, mask)
}

func (q *qp) Query() (provider.QPAttr, error) {
	if err := q.device.check(QueryQP); err != nil {
		return provider.QPAttr{}, err
	}
	return q.inner.Query()
}

func (q *qp) AttachMulticast(gid provider.GID, lid uint16) error {
	if err := q.device.check(Attach); err != nil {
		return err
	}
	return q.inner.AttachMulticast(gid, lid)
}

func (q *qp) DetachMulticast(gid provider.GID, lid uint16) error {
	// Only the hook is asked, so a QP can still be detached after its device has been removed.
	if err := q.provider.fault(Detach); err != nil {
		return err
	}
	return q.inner.DetachMulticast(gid, lid)
}

// KeepDatagrams implements provider.DatagramKeeper. It does nothing unless the inner QP implements
// that interface too.
func (q *qp) KeepDatagrams(lost func(count uint64)) {
	if keeper, ok := q.inner.(provider.DatagramKeeper); ok {
		keeper.KeepDatagrams(lost)
	}
}

// Carrier implements provider.CarrierReporter.
func (q *qp) Carrier() provider.Carrier { return provider.CarrierOf(q.inner) }

func (q *qp) Close() error {
	return q.close(q.inner.Close, func() {
		q.endDelay()
		q.device.openQPs.Add(-1)
		remove(q.provider, q.provider.qps, q.inner)
	})
}

// endDelay ends any delay of the QP's completions. It is called whenever the QP may have stopped,
// because a real device adds no successful completion to a CQ after that.
func (q *qp) endDelay() {
	q.sendCQ.endDelay()
	q.recvCQ.endDelay()
}

func (q *qp) enterError() {
	// This fails only on a QP that is already closed.
	_ = q.inner.Modify(provider.QPAttr{State: provider.StateError}, provider.AttrState)
	q.endDelay()
}

func (q *qp) fail() {
	q.device.raise(provider.AsyncEvent{Type: provider.AsyncQPFatal, QP: q})
	q.enterError()
}
