package queues

import (
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// HasQueuesFor reports whether dev is open, and has the SRQ for a link of that spec. Such a link
// needs no new buffers, so on a QuickID neither Device nor NewLink is slow. Any goroutine may call
// it.
func (s *Set) HasQueuesFor(dev *verbs.Device, spec LinkSpec) bool {
	s.mu.Lock()
	d := s.devices[dev]
	s.mu.Unlock()
	if d == nil || !spec.Shared {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.failure == nil && d.shared[spec.sharedSpec()] != nil
}

func (spec LinkSpec) sharedSpec() sharedSpec {
	return sharedSpec{depth: spec.RecvDepth, lead: spec.RecvLead, size: spec.RecvSize}
}

// NewLink gives id a QP, and returns its link. The link must be given to Drain in the end, whether
// or not it has been started. NewLink is slow.
func (d *Device) NewLink(id *cmevents.ID, spec LinkSpec, owner LinkOwner) (*Link, error) {
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	link := &Link{owner: owner, Device: d}
	link.endsQuickly = spec.Type == verbs.RC && AsQuick(id) != nil
	if err := link.build(id, spec); err != nil {
		link.release()
		return nil, err
	}
	return link, nil
}

// build gets the link its receives, its room in a CQ, and its QP. It is slow.
func (link *Link) build(id *cmevents.ID, spec LinkSpec) (err error) {
	d := link.Device
	sendSlots, keptSlots := d.sendSlots(spec)
	link.depth = uint32(sendSlots - keptSlots)
	if err := link.getReceives(spec); err != nil {
		return err
	}

	cqEntries := sendSlots
	if !spec.Shared {
		cqEntries += spec.RecvDepth
	}
	link.cq, err = d.reserveCQ(cqEntries, link.shared)
	if err != nil {
		return err
	}
	link.cqEntries = cqEntries

	shape := link.shapeFor(spec)
	link.QP, err = shape.qpFor(id)
	if err != nil {
		return err
	}
	link.ringBytes = shape.ringBytes()
	link.raw = handle.Get[provider.QP](link.QP)
	link.number = link.raw.Number()
	link.maxInline = int32(min(spec.Inline, link.raw.Limits().Inline))
	return nil
}

// sendSlots returns the depth of a link's send queue, and how many of those slots are kept for
// EndReads.
func (d *Device) sendSlots(spec LinkSpec) (all, kept int) {
	if spec.Type == verbs.RC && d.Has(provider.QuirkReadCompletesEarly) {
		return min(spec.SendDepth+1, d.Info.MaxQueueDepth), 1
	}
	return spec.SendDepth, 0
}

// getReceives gives the link an SRQ, or buffers for a receive queue of its own. It is slow.
func (link *Link) getReceives(spec LinkSpec) (err error) {
	d := link.Device
	if spec.Shared {
		link.shared, err = d.useShared(spec.sharedSpec())
		return err
	}
	link.recv = newReceives(spec.RecvLead, spec.RecvSize)
	link.recv.slots, err = d.getReceiveBuffers(spec.RecvDepth, spec.RecvSize)
	return err
}

// qpShape is all that a QP is made from. Two links of equal shape could take each other's QPs.
type qpShape struct {
	device *Device
	config verbs.QPConfig
}

// shapeFor returns the shape of the link's QP. The link must already have its CQ, and its SRQ if it
// uses one.
func (link *Link) shapeFor(spec LinkSpec) qpShape {
	config := verbs.QPConfig{
		Type:   spec.Type,
		SendCQ: link.cq.verbs,
		RecvCQ: link.cq.verbs,
		Limits: verbs.QPLimits{SendSGE: spec.SendSGE, Inline: spec.Inline},
	}
	config.Limits.SendDepth, _ = link.Device.sendSlots(spec)
	if link.shared != nil {
		config.SRQ = link.shared.verbs
	} else {
		config.Limits.RecvDepth = spec.RecvDepth
	}
	return qpShape{device: link.Device, config: config}
}

// qpFor gives id a QP that was made ahead (spare.go) or else a new one, whose rings are charged to
// the budgets. It is slow.
func (shape qpShape) qpFor(id *cmevents.ID) (*verbs.QP, error) {
	if qp := takeSpare(shape); qp != nil {
		if err := shortcutsOf(id).Adopter.AdoptQP(qp); err != nil {
			shape.destroyUnused(qp)
			return nil, err
		}
		return qp, nil
	}
	droppedBefore := spares.dropped.Load()
	qp, err := shape.newQPFor(id)
	if err == nil {
		return qp, nil
	}
	// Spares may have taken the device's last QPs. Drivers do not agree on the error for that, so
	// any error is worth a second try if there were spares to drop.
	dropAllSpares()
	if spares.dropped.Load() == droppedBefore {
		return nil, err
	}
	return shape.newQPFor(id)
}

func (shape qpShape) newQPFor(id *cmevents.ID) (qp *verbs.QP, err error) {
	err = shape.device.chargeAndCreate(shape.ringBytes(), func() (err error) {
		qp, err = id.NewQP(shape.device.PD, shape.config)
		return err
	})
	return qp, err
}

func (shape qpShape) ringBytes() int {
	return shape.device.Info.QPRingBytes(provider.QPLimits(shape.config.Limits))
}

// destroyUnused destroys a QP that never was a link's, and refunds its rings. It is slow.
func (shape qpShape) destroyUnused(qp *verbs.QP) {
	if err := qp.Close(); err != nil {
		shape.device.set.log.Warn("could not destroy a QP", zap.Uint32("qp", qp.Number()), zap.Error(err))
	}
	shape.device.Budgets.Refund(shape.ringBytes())
}
