package queues

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// NewLink gives id its QP. It is slow. The link must be given to Drain in the end, started or not.
func (d *Device) NewLink(id *cmevents.ID, spec LinkSpec, owner LinkOwner) (_ *Link, err error) {
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	k := &Link{owner: owner, Device: d}
	defer func() {
		if err != nil {
			k.release()
		}
	}()
	entries, kept := d.sendSlots(spec)
	k.depth = uint32(entries - kept)
	if spec.Shared {
		if k.shared, err = d.useShared(sharedSpec{spec.RecvDepth, spec.RecvLead, spec.RecvSize}); err != nil {
			return nil, err
		}
	} else {
		k.recv = newReceives(spec.RecvLead, spec.RecvSize)
		if k.recv.slots, err = d.receiveBuffers(spec.RecvDepth, spec.RecvSize); err != nil {
			return nil, err
		}
		if !d.Can(provider.CapWaitsForReceive) {
			k.overrun = new(overrunSigns)
		}
		entries += spec.RecvDepth
	}
	if k.cq, err = d.reserve(entries, k.shared); err != nil {
		return nil, err
	}
	k.reserved = entries
	shape := k.shapeFor(spec)
	if k.QP, err = shape.qpFor(id); err != nil {
		return nil, err
	}
	k.ringBytes = shape.ringBytes()
	k.raw = handle.Get[provider.QP](k.QP)
	k.number, k.inline = k.raw.Number(), int32(min(spec.Inline, k.raw.Limits().Inline))
	return k, nil
}

// sendSlots returns the depth of a link's send queue, and how much of that is kept for EndReads.
func (d *Device) sendSlots(spec LinkSpec) (all, kept int) {
	if spec.Type == verbs.RC && d.Has(provider.QuirkReadCompletesEarly) {
		return min(spec.SendDepth+1, d.Info.MaxQueueDepth), 1
	}
	return spec.SendDepth, 0
}

// qpShape is all that a QP is made from. Links of one shape could take each other's QPs.
type qpShape struct {
	device *Device
	config verbs.QPConfig
}

// shapeFor needs the link's CQ, and its SRQ if it has one.
func (k *Link) shapeFor(spec LinkSpec) qpShape {
	config := verbs.QPConfig{Type: spec.Type, SendCQ: k.cq.verbs, RecvCQ: k.cq.verbs, Limits: verbs.QPLimits{SendSGE: spec.SendSGE, Inline: spec.Inline}}
	config.Limits.SendDepth, _ = k.Device.sendSlots(spec)
	if k.shared != nil {
		config.SRQ = k.shared.verbs
	} else {
		config.Limits.RecvDepth = spec.RecvDepth
	}
	return qpShape{k.Device, config}
}

func (s qpShape) ringBytes() int {
	return s.device.Info.QPRingBytes(provider.QPLimits(s.config.Limits))
}

// qpFor gives id a spare QP or a new one, with its rings charged to the budgets. It is slow.
func (s qpShape) qpFor(id *cmevents.ID) (*verbs.QP, error) {
	if qp := takeSpare(s); qp != nil {
		if err := handle.Get[qpAdopter](id).AdoptQP(qp); err != nil {
			s.destroy(qp)
			return nil, err
		}
		return qp, nil
	}
	droppedBefore := spares.dropped.Load()
	qp, err := s.newQPFor(id)
	if err == nil {
		return qp, nil
	}
	// Spares may have taken the device's last QPs, and drivers do not agree on the error for that.
	dropAllSpares()
	if spares.dropped.Load() == droppedBefore {
		return nil, err
	}
	return s.newQPFor(id)
}

func (s qpShape) newQPFor(id *cmevents.ID) (qp *verbs.QP, err error) {
	err = s.device.withRing(s.ringBytes(), func() (err error) {
		qp, err = id.NewQP(s.device.PD, s.config)
		return err
	})
	return qp, err
}
