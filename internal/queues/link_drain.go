package queues

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// This file ends a link. The steps are Stop, Drain, destroy and Reclaim.

// drainLimit bounds the wait for flushed completions, which some devices never give.
const drainLimit = 250 * time.Millisecond

// Stop makes the link post no more receives. The owner must add no more sends.
func (link *Link) Stop() { link.stopped = true }

// Drain waits for the outstanding requests of a QP that is in the error state, and destroys the QP.
// It then calls afterDestroy on the Blocking lane, unless that is nil. Last it calls done on the
// reactor, and done must call Reclaim. Drain itself returns at once.
func (link *Link) Drain(afterDestroy, done func()) {
	link.stopped = true
	link.endSuspension()
	link.cq.attach()
	link.SignalLast()
	if link.quietTail() > 0 && !link.lostRequests {
		// Quiet sends give completions only if they fail. The QP flushes this empty WRITE after all
		// such failures, so its completion shows that no more are to come.
		link.AddEmptyWrite()
	}
	timeout := link.Device.set.host.After(drainLimit, func() {
		link.lostRequests = true
		link.checkDrained()
	})
	link.onDrained = func() {
		timeout.Stop()
		link.cq.afterPolling(func() { link.destroy(afterDestroy, done) })
	}
	link.checkDrained()
}

// checkDrained moves a drain on, if one is under way and has no more completions to wait for.
func (link *Link) checkDrained() {
	if link.onDrained == nil {
		return
	}
	receivesAreOver := link.recv.posted == 0
	if link.shared != nil {
		receivesAreOver = link.sawLastWQE || !link.Device.Can(provider.CapLastWQEEvent)
	}
	allCompleted := receivesAreOver && link.allAnswered()
	if allCompleted || !link.started || link.lostRequests {
		onDrained := link.onDrained
		link.onDrained = nil
		onDrained()
	}
}

// destroy takes a drained link off the reactor, and has its QP destroyed on a lane.
func (link *Link) destroy(afterDestroy, done func()) {
	s := link.Device.set
	// A chain that is still in the batch needs the link and its queues, so it is posted first.
	link.Device.submit()
	link.unroute()
	link.giveBackQueues()

	// The QP's reservation in the CQ is free only once its last flushes have been polled.
	finish := func() { link.cq.afterPolling(done) }
	destroyLane := s.lanes.Teardown
	if link.Device.Has(provider.QuirkCMCallsWaitForPeer) {
		destroyLane = s.lanes.Blocking
	}
	destroyLane.Go(func() {
		if err := link.QP.Close(); err != nil {
			s.log.Warn("could not destroy a QP", zap.Uint32("qp", link.number), zap.Error(err))
		}
		link.closeSink()
		if afterDestroy == nil {
			finish()
			return
		}
		s.lanes.Blocking.Go(func() {
			afterDestroy()
			finish()
		})
	})
}

// unroute makes the link's later completions and events lead nowhere.
func (link *Link) unroute() {
	if !link.started {
		return
	}
	link.Device.set.links.Remove(link.key)
	link.Device.numbers.remove(link)
	if link.shared != nil {
		link.shared.links--
	}
}

func (link *Link) giveBackQueues() {
	link.Device.giveBack(link.sendQueue, provider.List{QP: link.raw})
	link.Device.giveBack(link.recv.queue, provider.List{QP: link.raw, Recv: true})
}

// MakeUpForPartialReceive adds a buffer to the link's SRQ, on a device that loses the receive which
// a destroyed QP had half filled. Call it before Reclaim, unless the peer is known to have finished
// sending.
func (link *Link) MakeUpForPartialReceive() {
	if link.shared != nil && link.Device.Has(provider.QuirkLosesPartialReceive) {
		link.shared.addStandIn()
	}
}

// Reclaim frees what a destroyed QP held, and fails its unfinished work with cause.
func (link *Link) Reclaim(cause error) {
	link.reclaimed = true
	for link.tracked.Len() > 0 {
		link.finishOldest(cause)
	}
	link.tracked.Trim()
	link.release()
}

// release gives back all that NewLink took, or as much as a failed NewLink had taken.
func (link *Link) release() {
	link.recv.release()
	link.Device.Budgets.Refund(link.ringBytes)
	if link.cqEntries > 0 {
		link.cq.unreserve(link.cqEntries)
	}
	if link.shared != nil {
		link.shared.removeUser()
	}
	link.Device.Release()
}
