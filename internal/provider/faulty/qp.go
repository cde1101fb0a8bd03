package faulty

import (
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type qp struct {
	object
	inner          provider.QP
	sendCQ, recvCQ *cq
	srq            *srq
	limits         provider.QPLimits
	datagrams      bool
}

func (o *pd) NewQP(config provider.QPConfig) (provider.QP, error) {
	q, err := o.newQP(config, o.inner.NewQP)
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (o *pd) newQP(config provider.QPConfig, create func(provider.QPConfig) (provider.QP, error)) (_ *qp, err error) {
	d, q := o.device, &qp{datagrams: config.Type == provider.UD}
	if err := d.check(NewQP); err != nil {
		return nil, err
	}
	if err := d.require(provider.CapUD); err != nil && config.Type == provider.UD {
		return nil, err
	}
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*srq)
	if want := config.Limits; want.Inline > d.info.MaxInline || max(want.SendSGE, want.RecvSGE) > d.info.MaxSGE ||
		q.sendCQ == nil || q.recvCQ == nil || q.srq == nil && config.SRQ != nil {
		return nil, syscall.EINVAL
	}
	if config.SendCQ, config.RecvCQ = q.sendCQ.inner, q.recvCQ.inner; q.srq != nil {
		config.SRQ = q.srq.inner
	}

	if d.qps.Add(1) > int64(d.info.MaxQP) {
		err = syscall.ENOMEM
	} else {
		q.inner, err = create(config)
	}
	if err != nil {
		d.qps.Add(-1)
		return nil, err
	}
	q.limits = q.inner.Limits()
	q.limits.SendSGE, q.limits.RecvSGE = min(q.limits.SendSGE, d.info.MaxSGE), min(q.limits.RecvSGE, d.info.MaxSGE)
	if o.p.config.NoInline {
		q.limits.Inline = 0
	}
	q.init(o.p, d, "QP")
	remember(o.p, o.p.qps, q.inner, q)
	return q, nil
}

func (q *qp) Number() uint32            { return q.inner.Number() }
func (q *qp) Limits() provider.QPLimits { return q.limits }

func (q *qp) Capabilities() provider.Capabilities {
	return q.inner.Capabilities() &^ q.p.config.Without
}

func (q *qp) Modify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	if err := q.device.check(ModifyQP); err != nil {
		return err
	}
	if mask&provider.AttrState != 0 {
		defer q.settle()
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
	if err := q.p.fault(Detach); err != nil {
		return err
	}
	return q.inner.DetachMulticast(gid, lid)
}

func (q *qp) Close() error {
	return q.close(q.inner.Close, func() {
		q.settle()
		q.device.qps.Add(-1)
		forget(q.p, q.p.qps, q.inner)
	})
}

// settle ends any delay of the QP's completions. A device adds no success to a CQ once the QP has stopped.
func (q *qp) settle() {
	q.sendCQ.settle()
	q.recvCQ.settle()
}

func (q *qp) enterError() {
	// It fails only on a QP that is already closed.
	_ = q.inner.Modify(provider.QPAttr{State: provider.StateError}, provider.AttrState)
	q.settle()
}

func (q *qp) fail() {
	q.device.raise(provider.AsyncEvent{Type: provider.AsyncQPFatal, QP: q})
	q.enterError()
}

// unwrapped is a batch that names the wrapped objects, with the index that each list has in the caller's.
type unwrapped struct {
	provider.Batch
	origins []int
}

var scratch = sync.Pool{New: func() any { return new(unwrapped) }}

func (d *device) Post(b *provider.Batch) {
	u := scratch.Get().(*unwrapped)
	u.Sends, u.Recvs, u.SGEs, u.Inline = d.p.withLosses(b), b.Recvs, b.SGEs, b.Inline
	for _, address := range b.AHs {
		if wrapper, ok := address.(*ah); ok {
			address = wrapper.inner
		}
		u.AHs = append(u.AHs, address)
	}
	for i := range b.Lists {
		list := &b.Lists[i]
		inner := provider.List{Recv: list.Recv, First: list.First}
		if q, ok := list.QP.(*qp); ok {
			inner.QP = q.inner
		}
		if s, ok := list.SRQ.(*srq); ok {
			inner.SRQ = s.inner
		}
		list.Posted = 0
		if inner.Count, list.Err = d.admit(b, list); inner.Count > 0 {
			u.Lists, u.origins = append(u.Lists, inner), append(u.origins, i)
		}
	}
	d.inner.Post(&u.Batch)
	for i, origin := range u.origins {
		if b.Lists[origin].Posted = u.Lists[i].Posted; u.Lists[i].Err != nil {
			b.Lists[origin].Err = u.Lists[i].Err
		}
	}
	u.Sends, u.Recvs, u.SGEs, u.Inline, u.origins = nil, nil, nil, nil, u.origins[:0]
	u.Reset()
	scratch.Put(u)
}

// admit returns how many of a list's requests the device takes, and why no more.
func (d *device) admit(b *provider.Batch, list *provider.List) (int32, error) {
	call := PostSend
	if list.Recv {
		call = PostRecv
	}
	if err := d.check(call); err != nil {
		return 0, err
	}
	q, _ := list.QP.(*qp)
	for n := range list.Count {
		at := int(list.First + n)
		switch {
		case list.Recv && at < len(b.Recvs):
			if int(b.Recvs[at].Count) > d.info.MaxSGE {
				return n, syscall.EINVAL
			}
		case !list.Recv && at < len(b.Sends) && q != nil:
			if err := q.admit(&b.Sends[at]); err != nil {
				return n, err
			}
		}
	}
	return list.Count, nil
}

func (q *qp) admit(wr *provider.SendWR) error {
	limit := q.limits.SendSGE
	if wr.Flags&provider.SendInline != 0 {
		limit = q.limits.Inline
	}
	if int(wr.Count) > limit || !wr.Opcode.IsKnown() {
		return syscall.EINVAL
	}
	return q.device.require(wr.Opcode.Needs())
}
