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

// QPConfig describes a QP to be made. Only SendCQ is required.
type QPConfig struct {
	// Type is RC if zero.
	Type QPType
	// SendCQ takes the completions of the send queue, and RecvCQ takes those of the receives. If
	// RecvCQ is nil, SendCQ takes both kinds.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, replaces the QP's own receive queue.
	SRQ *SRQ
	// Limits are the smallest capacities that will do. A depth of zero means 16, and an SGE count
	// of zero means 1.
	Limits QPLimits
	// SignalAll gives every send a completion, as if it had SendSignaled.
	SignalAll bool
}

const defaultDepth = 16

type qpHandle = handle.Of[provider.QP]

// QP is a queue pair: a send queue, and a receive queue of its own or a shared one.
type QP struct {
	qpHandle
	poster
	srq    *SRQ
	limits QPLimits
	number uint32
	kind   QPType
}

// NewQP makes a QP in [StateReset], which the caller moves through its states with [QP.Modify]. For
// a QP that the connection manager drives, see package cmevents.
func (pd *PD) NewQP(config QPConfig) (*QP, error) { return pd.newQP(config, provider.PD.NewQP) }

// createQP makes the provider's QP. Package cmevents supplies a function that makes the QP on a CM
// id.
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
	inner, err := create(pd.raw(), raw)
	if err != nil {
		return nil, pd.device.createFailed("QP", err)
	}
	qp := &QP{
		qpHandle: handle.To(inner), poster: poster{pd: pd, toQP: inner}, srq: config.SRQ,
		limits: QPLimits(inner.Limits()), number: inner.Number(), kind: config.Type,
	}
	if config.SRQ != nil {
		config.SRQ.noteRecvCQ(config.RecvCQ)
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
	c.Type = cmp.Or(c.Type, RC)
	c.RecvCQ = cmp.Or(c.RecvCQ, c.SendCQ)
	c.Limits.SendDepth = cmp.Or(c.Limits.SendDepth, defaultDepth)
	c.Limits.SendSGE = cmp.Or(c.Limits.SendSGE, 1)
	c.Limits.RecvDepth = cmp.Or(c.Limits.RecvDepth, defaultDepth)
	c.Limits.RecvSGE = cmp.Or(c.Limits.RecvSGE, 1)
	if c.SRQ != nil {
		c.Limits.RecvDepth = 0
		c.Limits.RecvSGE = 0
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
		within("QPConfig.Limits.SendDepth", c.Limits.SendDepth, 0, d.info.MaxQueueDepth, d.info.Name),
		within("QPConfig.Limits.RecvDepth", c.Limits.RecvDepth, 0, d.info.MaxQueueDepth, d.info.Name),
		within("QPConfig.Limits.SendSGE", c.Limits.SendSGE, 0, d.info.MaxSGE, d.info.Name),
		within("QPConfig.Limits.RecvSGE", c.Limits.RecvSGE, 0, d.info.MaxSGE, d.info.Name),
		within("QPConfig.Limits.Inline", c.Limits.Inline, 0, d.info.MaxInline, d.info.Name),
	)
}

func (qp *QP) raw() provider.QP { return handle.Get[provider.QP](qp) }

// Number returns the QP's number. The device may give that number to another QP after Close.
func (qp *QP) Number() uint32 { return qp.number }

// Type returns the QP's transport service.
func (qp *QP) Type() QPType { return qp.kind }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// SRQ returns the shared queue that the QP receives from, or nil.
func (qp *QP) SRQ() *SRQ { return qp.srq }

// Limits returns the capacities granted, which may exceed those asked for.
func (qp *QP) Limits() QPLimits { return qp.limits }

// Capabilities returns the device's capabilities, without those that the connected peer is known to
// lack.
func (qp *QP) Capabilities() Capabilities { return Capabilities(qp.raw().Capabilities()) }

// String names the QP and its device.
func (qp *QP) String() string { return fmt.Sprintf("%s QP %d on %s", qp.kind, qp.number, qp.pd.device) }

// AttachMulticast makes a UD QP receive a group's datagrams. It does not tell the network. To do
// that, join the group through package cmevents, which also attaches the id's own QP.
func (qp *QP) AttachMulticast(group GID, lid uint16) error {
	return qp.changeMembership("attach", provider.QP.AttachMulticast, group, lid)
}

// DetachMulticast stops a UD QP from receiving a group that [QP.AttachMulticast] attached.
func (qp *QP) DetachMulticast(group GID, lid uint16) error {
	return qp.changeMembership("detach", provider.QP.DetachMulticast, group, lid)
}

// membershipChange is the provider's AttachMulticast or DetachMulticast.
type membershipChange func(provider.QP, provider.GID, uint16) error

func (qp *QP) changeMembership(verb string, change membershipChange, group GID, lid uint16) error {
	op := fmt.Sprintf("%s %s, group %s", verb, qp, group)
	if err := qp.pd.device.need(CapMulticast, "multicast"); err != nil {
		return failed(op, err)
	}
	if qp.kind != UD {
		return failed(op, errs.Invalid("only a UD QP can be in a group"))
	}
	if !group.IsMulticast() {
		return failed(op, errs.Invalid("that is not a multicast address"))
	}
	return failed(op, change(qp.raw(), group, lid))
}

// Close destroys the QP. It fails while the QP is in a multicast group. Unfinished work requests
// get no completion. To collect them, first move the QP to [StateError] and poll.
func (qp *QP) Close() error {
	if err := qp.raw().Close(); err != nil {
		return closeFailed(qp.String(), "leave or detach from its multicast groups", err)
	}
	qp.pd.device.qps.remove(qp.raw())
	qp.releaseTargets()
	return nil
}
