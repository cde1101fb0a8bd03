package qpactor

import (
	"cmp"
	"sync"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/admission"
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
	traits := ln.r.Queues.Traits(device)
	// A device that serves loopback is made of this process's sockets.
	if traits.Can(provider.CapLoopbackAddress) {
		if err := admission.CheckDescriptors(sys.LowestFreeDescriptor(ln.r.Channel().FD()), sys.DescriptorLimit()); err != nil {
			return nil, err
		}
	}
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

func leavePlace(place *admission.Newcomer) {
	if place != nil {
		processLedger().Leave(*place)
	}
}
