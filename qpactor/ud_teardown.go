package qpactor

import (
	"maps"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file takes an endpoint that has stopped to the point where only callbacks are left. An
// endpoint has no peer to wait for, so its teardown has no choices to make. It runs on the reactor.

func (e *Endpoint) beginTeardown() {
	e.actor.Lock()
	link := e.link
	for _, ln := range e.listeners {
		(*listenerMember)(ln).Abort(&closedError{cause: e.life.Cause()})
	}
	e.actor.Unlock()
	if link != nil {
		link.Stop()
	}
	e.handleTimers.expiry.stop()
	e.port.addressSearch.stop()
	e.handleTimers.stallCheck.stop()
	if e.listener != nil {
		maps.DeleteFunc(e.listener.sharedEndpoints, func(_ netip.Addr, other *Endpoint) bool { return other == e })
	}
}

// continueTeardown leaves the endpoint's groups, refuses a request that is still unanswered, and
// destroys the QP. It does that once, when no step is out any more.
func (e *Endpoint) continueTeardown() {
	e.actor.Lock()
	if e.life.Stage() != lifecycle.Stopping {
		e.actor.Unlock()
		return
	}
	e.life.Enter(lifecycle.Disconnecting)
	handles := e.outbox.handles.TakeAll()
	joined := e.endGroupsLocked()
	mustReject := e.unanswered != nil
	var rejection []byte
	if mustReject {
		rejection = e.unanswered.rejection()
		e.reactor.Counters.Refused.Add(1)
	}
	e.actor.Unlock()
	if e.port.stopFollowing != nil {
		e.port.stopFollowing()
	}

	closeHandlesAndID := func() {
		for _, ah := range handles {
			e.closeHandle(ah)
		}
		e.reactor.CloseID(e.id)
	}
	e.reactor.Lanes.Teardown.Go(func() {
		for _, group := range joined {
			e.leaveGroup(group)
		}
		if mustReject {
			// This fails only if the peer or the device has already gone.
			_ = e.id.Reject(rejection)
		}
		if e.link != nil {
			e.flushQP()
		}
		e.reactor.Post(func() { e.destroyQP(closeHandlesAndID, e.reclaim) })
	})
}

// reclaim frees all buffers and fails all unsent datagrams. It runs once the QP is gone, since the
// device may touch that memory until then.
func (e *Endpoint) reclaim() {
	e.actor.Lock()
	unfinished := e.settleCauseLocked()
	e.failAllLocked(unfinished)
	if e.link != nil {
		e.repostSpentLocked()
		e.link.Reclaim(unfinished)
	}
	e.actor.Unlock()
	e.finishTeardown()
}
