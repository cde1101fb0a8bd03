package queues

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file ends a link. The steps are Stop, Drain, destroy and Reclaim.

// drainLimit bounds the wait for flushed completions, which some devices never give.
const drainLimit = 250 * time.Millisecond

// Stop makes the link post no more receives. The owner must add no more sends.
func (link *Link) Stop() { link.stopped = true }

// FetchEvents routes the asynchronous events that the link's device has at present. If the reactor
// itself has just stopped the QP, that spares Drain a wait for them.
func (link *Link) FetchEvents() {
	if link.started && link.Device.Err() == nil {
		link.Device.readAsync(sys.Readable)
	}
}

// Drain waits for the outstanding requests of a QP that is in the error state, and destroys the QP.
// It then calls afterDestroy, unless that is nil: on the reactor if the link's id is a QuickID, and
// otherwise on the Blocking lane. Last it calls done on the reactor, and done must call Reclaim.
// Drain itself returns at once.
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
	destroy := func() { link.destroy(afterDestroy, done) }
	if link.isDrained() {
		link.cq.afterPolling(destroy)
		return
	}
	timeout := link.Device.set.host.After(drainLimit, func() {
		link.lostRequests = true
		link.checkDrained()
	})
	link.onDrained = func() {
		timeout.Stop()
		link.cq.afterPolling(destroy)
	}
}

// checkDrained moves a drain on, if one is under way and has no more completions to wait for.
func (link *Link) checkDrained() {
	if onDrained := link.onDrained; onDrained != nil && link.isDrained() {
		link.onDrained = nil
		onDrained()
	}
}

func (link *Link) isDrained() bool {
	receivesAreOver := link.recv.posted == 0
	if link.shared != nil {
		receivesAreOver = link.sawLastWQE || !link.Device.Can(provider.CapLastWQEEvent)
	}
	allCompleted := receivesAreOver && link.allAnswered()
	return allCompleted || !link.started || link.lostRequests
}

// destroy takes a drained link off the reactor, and has its QP destroyed.
func (link *Link) destroy(afterDestroy, done func()) {
	s := link.Device.set
	// A chain that is still in the batch needs the link and its queues, so it is posted first.
	link.Device.submit()
	link.unroute()
	link.giveBackQueues()

	// The QP's reservation in the CQ is free only once its last flushes have been polled.
	finish := func() {
		if afterDestroy != nil {
			afterDestroy()
		}
		link.cq.afterPolling(done)
	}
	if link.endsQuickly {
		link.closeQP()
		finish()
		return
	}
	destroyLane := s.lanes.Teardown
	if link.Device.Has(provider.QuirkCMCallsWaitForPeer) {
		destroyLane = s.lanes.Blocking
	}
	destroyLane.Go(func() {
		link.closeQP()
		if afterDestroy == nil {
			finish()
		} else {
			s.lanes.Blocking.Go(finish)
		}
	})
}

// closeQP destroys the QP. It is slow, unless the link ends quickly.
func (link *Link) closeQP() {
	if err := link.QP.Close(); err != nil {
		link.Device.set.log.Warn("could not destroy a QP", zap.Uint32("qp", link.number), zap.Error(err))
	}
	link.closeSink()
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
