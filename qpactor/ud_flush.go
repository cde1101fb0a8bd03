package qpactor

import (
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file is the reactor's visit to an endpoint that has queued work for it. That visit is called
// a flush, and has nothing to do with the public Flush. It moves datagrams from the outbox into the
// device's batch, and acts on a close or an abort.

// Flush does the work that other goroutines, and earlier callbacks, have left for the reactor.
func (v *endpointEvents) Flush() {
	e := (*Endpoint)(v)
	e.actor.Lock()
	e.flushDue = false
	e.repostSpentLocked()
	if e.mayPostLocked() {
		e.postOutboxLocked()
		e.watchForStallLocked()
		if len(e.outbox.pending) > 0 {
			// Datagrams to a silent peer may just have given back their room, or failed.
			e.offerRoomInPassLocked()
		}
	}

	isClosing := e.life.Intent() == lifecycle.Close && e.life.IsOpen()
	if isClosing && e.outbox.outstanding() == 0 {
		e.life.EndWell()
	}
	mustStop := e.life.MustStop()
	e.actor.Unlock()
	if mustStop {
		e.stop(nil)
	} else if isClosing {
		e.reactor.SweepWithin(&e.sweep, e.settings.CloseTimeout)
	}
}

func (e *Endpoint) mayPostLocked() bool {
	return e.life.IsOpen() && !e.life.IsAborted() && !e.repair.active
}

// postOutboxLocked posts datagrams in their order, until none is left or one must wait for the
// device, for memory or for room in the cache of address handles. A datagram whose handle is still
// being made is set aside, and the next one goes ahead.
func (e *Endpoint) postOutboxLocked() {
	outbox := &e.outbox
	for {
		queue := outbox.nextQueue()
		if queue == nil || !e.link.HasRoom() {
			return
		}
		d := queue.At(0)
		if err := e.checkReadable(&d.one[0]); err != nil {
			e.settleLocked(d, err)
			queue.Drop()
			e.outboxChangedLocked()
			continue
		}
		if d.handle == nil && !e.findHandleLocked(d) {
			return
		}
		if d.handle.AH == nil {
			e.awaitHandleLocked(outbox.pending[d.handle], d)
		} else {
			if !e.postDatagramLocked(d) {
				return
			}
			outbox.inFlight.Push(*d)
		}
		queue.Drop()
	}
}
