package qpactor

import (
	"cmp"
	"sync"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/admission"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// processLedger is shared by the listeners that have no MaxConns. The first call is slow.
var processLedger = sync.OnceValue(func() *admission.Ledger { return admission.NewLedger(sys.UsableMemory()) })

// takePlace admits a request, or says which limit it would pass. The place is nil unless it is
// in processLedger. The listener's own counts are the caller's to raise. Reactor only.
func (ln *Listener) takePlace(set *settings, id *cmevents.ID) (*admission.Newcomer, error) {
	err := cmp.Or(atLimit(&ln.actors, set.MaxConns, "connections (Config.MaxConns)"),
		atLimit(&ln.halfOpen, set.MaxHalfOpen, "connections being opened (Config.MaxHalfOpen)"))
	device := id.Device()
	if err != nil || set.MaxConns != 0 || device == nil {
		return nil, err
	}
	if err := ln.checkDescriptors(device); err != nil {
		return nil, err
	}
	traits := ln.reactor.Queues.Traits(device)
	place := &admission.Newcomer{Device: device, MaxQP: traits.Info.MaxQP}
	// A config that does not fit the device fails the request later, with a better reason.
	if spec, _, _ := set.fitTo(traits); !spec.Shared {
		place.ReceiveBytes = int64(spec.RecvDepth) * int64(spec.RecvSize)
	}
	if err := processLedger().Admit(*place); err != nil {
		return nil, err
	}
	return place, nil
}

// checkDescriptors fails if one more QP on device would eat into the descriptors that the process keeps for other work.
func (ln *Listener) checkDescriptors(device *verbs.Device) error {
	// Only a device that serves loopback is made of this process's sockets.
	if device == nil || !device.Info().Capabilities.Has(verbs.CapLoopbackAddress) {
		return nil
	}
	return admission.CheckDescriptors(sys.LowestFreeDescriptor(ln.reactor.Channel().FD()), sys.DescriptorLimit())
}

func leavePlace(place *admission.Newcomer) {
	if place != nil {
		processLedger().Leave(*place)
	}
}
