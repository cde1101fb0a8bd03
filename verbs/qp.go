package verbs

import (
	"cmp"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// QPType is a QP's transport service.
type QPType uint8

const (
	// RC is a reliable, ordered connection to one other QP.
	RC QPType = 2
	// UD is unreliable datagrams of up to one MTU, to any QP or group.
	UD QPType = 4
)

// String names the type.
func (t QPType) String() string { return nameOf(t, "QPType", []string{RC: "RC", UD: "UD"}) }

// QPLimits are a QP's capacities.
type QPLimits struct {
	// SendDepth and RecvDepth are how many work requests each queue holds.
	SendDepth, RecvDepth int
	// SendSGE and RecvSGE are how many SGEs one work request may have.
	SendSGE, RecvSGE int
	// Inline is how many bytes SendWR.Inline may have.
	Inline int
}

// QPConfig describes a QP. Only SendCQ is required.
type QPConfig struct {
	// Type is RC if zero.
	Type QPType
	// SendCQ takes the send queue's completions, and RecvCQ the receives'. A nil RecvCQ means SendCQ.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, replaces the QP's own receive queue.
	SRQ *SRQ
	// Limits are the least capacities wanted. A zero depth means 16, and zero SGEs mean 1.
	Limits QPLimits
	// SignalAll gives every send a completion, as if it had SendSignaled.
	SignalAll bool
}

const defaultDepth = 16

type qpHandle = handle.Of[provider.QP]

// QP is a queue pair.
type QP struct {
	qpHandle
	poster
	srq    *SRQ
	limits QPLimits
	number uint32
	kind   QPType
}

// NewQP makes a QP in [StateReset], to be driven with [QP.Modify]. For one that
// the connection manager drives, see package cmevents.
func (pd *PD) NewQP(config QPConfig) (*QP, error) { return pd.newQP(config, provider.PD.NewQP) }

type createQP = func(provider.PD, provider.QPConfig) (provider.QP, error)

func (pd *PD) newQP(config QPConfig, create createQP) (*QP, error) {
	config = config.withDefaults()
	if err := config.check(pd); err != nil {
		return nil, pd.device.createFailed("QP", err)
	}
	raw := provider.QPConfig{
		Type: provider.QPType(config.Type), SendCQ: config.SendCQ.inner, RecvCQ: config.RecvCQ.inner,
		Limits: provider.QPLimits(config.Limits), SignalAll: config.SignalAll,
	}
	if config.SRQ != nil {
		raw.SRQ = config.SRQ.raw()
	}
	inner, err := create(pd.inner, raw)
	if err != nil {
		return nil, pd.device.createFailed("QP", err)
	}
	qp := &QP{
		qpHandle: handle.To(inner), poster: poster{pd: pd, toQP: inner}, srq: config.SRQ,
		limits: QPLimits(inner.Limits()), number: inner.Number(), kind: config.Type,
	}
	if config.SRQ != nil {
		config.SRQ.completeOn(config.RecvCQ)
	} else {
		qp.recvTargets = pd.device.newPollTargets(qp.limits.RecvDepth)
	}
	if config.SignalAll {
		qp.sendTargets = pd.device.newPollTargets(qp.limits.SendDepth)
	}
	pd.device.qps.put(inner, qp)
	return qp, nil
}

func (c QPConfig) withDefaults() QPConfig {
	c.Type, c.RecvCQ = cmp.Or(c.Type, RC), cmp.Or(c.RecvCQ, c.SendCQ)
	l := &c.Limits
	l.SendDepth, l.SendSGE = cmp.Or(l.SendDepth, defaultDepth), cmp.Or(l.SendSGE, 1)
	l.RecvDepth, l.RecvSGE = cmp.Or(l.RecvDepth, defaultDepth), cmp.Or(l.RecvSGE, 1)
	if c.SRQ != nil {
		l.RecvDepth, l.RecvSGE = 0, 0
	}
	return c
}

func (c QPConfig) check(pd *PD) error {
	d := pd.device
	switch {
	case c.Type != RC && c.Type != UD:
		return errs.Invalid("QPConfig.Type is %s; use RC or UD", c.Type)
	case c.Type == UD && !d.info.Capabilities.Has(CapUD):
		return d.need(CapUD, "datagrams (UD)")
	case c.SendCQ == nil:
		return errs.Invalid("QPConfig.SendCQ is nil")
	case c.SendCQ.device != d || c.RecvCQ.device != d:
		return errs.Invalid("a CQ in the QPConfig belongs to another device")
	case c.SRQ != nil && c.SRQ.pd != pd:
		return errs.Invalid("QPConfig.SRQ belongs to another PD")
	}
	return cmp.Or(
		errs.Within("QPConfig.Limits.SendDepth", c.Limits.SendDepth, 0, d.info.MaxQueueDepth, d.info.Name),
		errs.Within("QPConfig.Limits.RecvDepth", c.Limits.RecvDepth, 0, d.info.MaxQueueDepth, d.info.Name),
		errs.Within("QPConfig.Limits.SendSGE", c.Limits.SendSGE, 0, d.info.MaxSGE, d.info.Name),
		errs.Within("QPConfig.Limits.RecvSGE", c.Limits.RecvSGE, 0, d.info.MaxSGE, d.info.Name),
		errs.Within("QPConfig.Limits.Inline", c.Limits.Inline, 0, d.info.MaxInline, d.info.Name),
	)
}

func (qp *QP) raw() provider.QP { return handle.Get[provider.QP](qp) }

// Number returns the QP's number. The device reuses it after Close.
func (qp *QP) Number() uint32 { return qp.number }

// Type returns the QP's transport service.
func (qp *QP) Type() QPType { return qp.kind }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// SRQ returns the shared queue that the QP receives from, or nil.
func (qp *QP) SRQ() *SRQ { return qp.srq }

// Limits returns the capacities granted, which may exceed those asked for.
func (qp *QP) Limits() QPLimits { return qp.limits }

// Capabilities returns the device's, less what the connected peer is known to lack.
func (qp *QP) Capabilities() Capabilities { return Capabilities(qp.raw().Capabilities()) }

// String names the QP and its device.
func (qp *QP) String() string { return fmt.Sprintf("%s QP %d on %s", qp.kind, qp.number, qp.pd.device) }

// AttachMulticast makes a UD QP receive a group's datagrams. It does not tell
// the network: join through package cmevents, which also attaches the id's own QP.
func (qp *QP) AttachMulticast(group GID, lid uint16) error {
	return qp.membership("attach", provider.QP.AttachMulticast, group, lid)
}

// DetachMulticast undoes [QP.AttachMulticast].
func (qp *QP) DetachMulticast(group GID, lid uint16) error {
	return qp.membership("detach", provider.QP.DetachMulticast, group, lid)
}

func (qp *QP) membership(verb string, change func(provider.QP, provider.GID, uint16) error, group GID, lid uint16) error {
	err := qp.pd.device.need(CapMulticast, "multicast")
	switch {
	case err != nil:
	case qp.kind != UD:
		err = errs.Invalid("only a UD QP can be in a group")
	case !group.IsMulticast():
		err = errs.Invalid("that is not a multicast address")
	default:
		err = change(qp.raw(), group, lid)
	}
	return failed(fmt.Sprintf("%s %s, group %s", verb, qp, group), err)
}

// Close destroys the QP. Unfinished work requests get no completion; to collect
// them, first move the QP to [StateError] and poll. It fails while the QP is in a group.
func (qp *QP) Close() error {
	if err := qp.raw().Close(); err != nil {
		return closeFailed(qp.String(), "leave or detach from its multicast groups", err)
	}
	qp.pd.device.qps.remove(qp.raw())
	qp.closed()
	return nil
}
