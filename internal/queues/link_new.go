package queues

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// NewLink makes id's QP. It is slow. The link must be given to Drain in the end, started or not.
func (d *Device) NewLink(id *cmevents.ID, spec LinkSpec, owner LinkOwner) (_ *Link, err error) {
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	k := &Link{owner: owner, Device: d, depth: uint32(spec.SendDepth)}
	if spec.Type == verbs.RC && d.Has(provider.QuirkReadCompletesEarly) {
		// One slot is kept for EndReads.
		spec.SendDepth = min(spec.SendDepth+1, d.Info.MaxQueueDepth)
		k.depth = uint32(spec.SendDepth - 1)
	}
	defer func() {
		if err != nil {
			k.release()
		}
	}()
	config := verbs.QPConfig{Type: spec.Type, Limits: verbs.QPLimits{SendDepth: spec.SendDepth, SendSGE: spec.SendSGE, Inline: spec.Inline}}
	entries := spec.SendDepth
	if spec.Shared {
		if k.shared, err = d.useShared(sharedSpec{spec.RecvDepth, spec.RecvLead, spec.RecvSize}); err != nil {
			return nil, err
		}
		config.SRQ = k.shared.verbs
	} else {
		k.recv = newReceives(spec.RecvLead, spec.RecvSize)
		if k.recv.slots, err = d.receiveBuffers(spec.RecvDepth, spec.RecvSize); err != nil {
			return nil, err
		}
		if !d.Can(provider.CapWaitsForReceive) {
			k.overrun = new(overrunSigns)
		}
		config.Limits.RecvDepth = spec.RecvDepth
		entries += spec.RecvDepth
	}
	if k.cq, err = d.reserve(entries, k.shared); err != nil {
		return nil, err
	}
	k.reserved = entries
	config.SendCQ, config.RecvCQ = k.cq.verbs, k.cq.verbs
	ring := d.Info.QPRingBytes(provider.QPLimits(config.Limits))
	if err = d.withRing(ring, func() (err error) {
		k.QP, err = id.NewQP(d.PD, config)
		return err
	}); err != nil {
		return nil, err
	}
	k.ringBytes = ring
	k.raw = handle.Get[provider.QP](k.QP)
	k.number, k.inline = k.raw.Number(), int32(min(spec.Inline, k.raw.Limits().Inline))
	return k, nil
}
