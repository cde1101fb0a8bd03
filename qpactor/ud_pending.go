package qpactor

import (
	"fmt"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file keeps the datagrams whose address handle is being made. All of it runs on the reactor.
//
// Making a handle can take seconds if the peer's host does not answer. A peer whose handle is
// overdue counts as silent. It then no longer counts against the two limits that all peers share,
// HighWater and MaxHandles. Its datagrams get a limit of their own instead. So a few dead hosts
// cannot keep the endpoint from sending to the live ones.

const (
	// silentPeerDelay is how long the making of a handle may take before its peer counts as silent.
	silentPeerDelay = 200 * time.Millisecond
	// The datagrams of one silent peer may take HighWater bytes, and those of all silent peers
	// together may take this many times as much.
	silentPeersFactor = 4
)

var errSilentPeer = fmt.Errorf(
	"the peer's host does not answer, and as many datagrams as may wait for it already do: %w", syscall.EHOSTUNREACH)

// pendingHandle is an address handle that is being made, with the datagrams that wait for it.
type pendingHandle struct {
	path      verbs.AHAttr
	datagrams []outgoingDatagram
	// Once the peer is silent, its datagrams are charged to silentBytes and not to the send queue.
	isSilent    bool
	silentBytes int
}

// addPendingLocked notes that the handle for a new entry of the cache is being made. A peer that
// was silent at the last try counts as silent from the start.
func (e *Endpoint) addPendingLocked(entry *ahcache.Entry, path verbs.AHAttr) {
	pending := &pendingHandle{path: path}
	e.outbox.pending[entry] = pending
	if _, wasSilent := e.outbox.silentPaths[path]; wasSilent {
		e.markSilentLocked(pending)
	}
}

// awaitHandleLocked keeps a datagram until its handle has been made. If the peer is silent and too
// much waits already, it fails the datagram instead.
func (e *Endpoint) awaitHandleLocked(pending *pendingHandle, d *outgoingDatagram) {
	if pending.isSilent {
		highWater := e.settings.HighWater
		if pending.silentBytes >= highWater || e.outbox.silentBytes >= silentPeersFactor*highWater {
			e.settleLocked(d, errSilentPeer)
			return
		}
		// The datagram's cost moves from the shared send queue to the limits for silent peers.
		e.room.Refund(d.claim)
		pending.silentBytes += d.claim.Cost()
		e.outbox.silentBytes += d.claim.Cost()
	}
	pending.datagrams = append(pending.datagrams, *d)
}

// handleIsOverdue marks a peer as silent, unless its handle has been made meanwhile.
func (e *Endpoint) handleIsOverdue(entry *ahcache.Entry) {
	e.actor.Lock()
	defer e.actor.Unlock()
	pending := e.outbox.pending[entry]
	if pending != nil && !pending.isSilent {
		e.markSilentLocked(pending)
		e.outboxChangedLocked()
	}
}

// markSilentLocked takes a peer out of the shared limits. A pinned entry does not count against
// MaxHandles, and the datagrams that wait are charged again as those of a silent peer.
func (e *Endpoint) markSilentLocked(pending *pendingHandle) {
	pending.isSilent = true
	e.outbox.handles.Pin(pending.path)
	waiting := pending.datagrams
	pending.datagrams = nil
	for i := range waiting {
		e.awaitHandleLocked(pending, &waiting[i])
	}
}

// endPendingLocked lets the datagrams that have waited for a handle be posted or, if err says why
// the handle could not be made, fails them. It ends the step's use of the entry.
func (e *Endpoint) endPendingLocked(entry *ahcache.Entry, err error) {
	outbox := &e.outbox
	pending := outbox.pending[entry]
	delete(outbox.pending, entry)
	outbox.silentBytes -= pending.silentBytes
	for i := range pending.datagrams {
		d := &pending.datagrams[i]
		if pending.isSilent {
			// Settling a datagram refunds its claim, so the claim must be charged again first.
			e.room.Charge(d.claim)
		}
		if err != nil {
			e.settleLocked(d, err)
		} else {
			outbox.resolved.Push(*d)
		}
	}
	outbox.handles.Release(entry)

	if pending.isSilent {
		outbox.handles.Unpin(pending.path)
		delete(outbox.silentPaths, pending.path)
		if err != nil {
			e.rememberSilentPathLocked(pending.path)
		}
	}
}

// rememberSilentPathLocked spares the next try for a silent peer the wait for silentPeerDelay. It
// keeps at most MaxHandles paths, and forgets them all when it has that many.
func (e *Endpoint) rememberSilentPathLocked(path verbs.AHAttr) {
	paths := e.outbox.silentPaths
	if len(paths) >= e.settings.MaxHandles {
		clear(paths)
	}
	paths[path] = struct{}{}
}
