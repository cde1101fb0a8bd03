package qpactor

import (
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/admission"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file checks a request against a listener's limits, and refuses one that is over them.

// processLedger returns the ledger that all listeners with no MaxConns share. Its first call is
// slow.
var processLedger = sync.OnceValue(func() *admission.Ledger { return admission.NewLedger(sys.UsableMemory()) })

// reserveShare admits a connection request, or says which limit it would exceed. If the listener
// has no MaxConns, it reserves a share of the process's resources, which releaseShare gives back.
// Otherwise it returns nil. The caller must raise the listener's own counts. Reactor only.
func (ln *Listener) reserveShare(s *settings, id *cmevents.ID) (*admission.Share, error) {
	if err := checkCount(&ln.actors, s.MaxConns, "connections (Config.MaxConns)"); err != nil {
		return nil, err
	}
	if err := checkCount(&ln.halfOpen, s.MaxHalfOpen, "connections being opened (Config.MaxHalfOpen)"); err != nil {
		return nil, err
	}
	device := id.Device()
	if s.MaxConns != 0 || device == nil {
		return nil, nil
	}
	if err := ln.checkDescriptors(device); err != nil {
		return nil, err
	}

	traits := ln.reactor.Queues.Traits(device)
	share := &admission.Share{Device: device, MaxQP: traits.Info.MaxQP}
	// A config that does not fit the device fails the request later, with a better reason.
	spec, _, _ := s.fitTo(traits)
	if !spec.Shared {
		share.ReceiveBytes = int64(spec.RecvDepth) * int64(spec.RecvSize)
	}
	if err := processLedger().Admit(*share); err != nil {
		return nil, err
	}
	return share, nil
}

// releaseShare gives back what reserveShare has returned, which may be nil.
func releaseShare(share *admission.Share) {
	if share != nil {
		processLedger().Leave(*share)
	}
}

// checkCount fails if count has reached limit, where a limit of 0 or less is none. what names the
// things that are counted. Only the reactor raises a count, so a count that the reactor finds below
// its limit stays below it.
func checkCount(count *atomic.Int64, limit int, what string) error {
	if limit > 0 && count.Load() >= int64(limit) {
		return fmt.Errorf("at its limit of %d %s", limit, what)
	}
	return nil
}

// checkDescriptors fails if one more QP on device would use descriptors that the process keeps for
// its other work.
func (ln *Listener) checkDescriptors(device *verbs.Device) error {
	// Only a device that can serve loopback addresses makes its QPs of this process's sockets.
	usesDescriptors := device != nil && device.Info().Capabilities.Has(verbs.CapLoopbackAddress)
	if !usesDescriptors {
		return nil
	}
	lowestFree := sys.LowestFreeDescriptor(ln.reactor.Channel().FD())
	return admission.CheckDescriptors(lowestFree, sys.DescriptorLimit())
}

// refuse rejects a request for which no actor was made, and counts and logs that.
func (ln *Listener) refuse(logMessage string, request cmevents.Event, why error, privateData []byte) {
	ln.reactor.Counters.Refused.Add(1)
	ln.reactor.Log.Info(logMessage, zap.Stringer("peer", request.ID.RemoteAddr()), zap.Error(why))
	ln.reactor.Refuse(request.ID, privateData)
}
