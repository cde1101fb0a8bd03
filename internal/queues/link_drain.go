package queues

import (
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// drainLimit bounds the wait for flush completions, which some devices never give.
const drainLimit = 250 * time.Millisecond

// Stop posts no more receives. The owner must post no more sends.
func (k *Link) Stop() { k.stopped = true }

// Drain waits for what is outstanding on a QP that is in the error state, and destroys it.
// It then calls also, unless that is nil, on the Blocking lane, and last done, which must call Reclaim.
func (k *Link) Drain(also, done func()) {
	k.stopped = true
	k.endSuspension()
	k.cq.attach()
	k.SignalLast()
	if k.quietTail() > 0 && !k.unaccounted {
		// Its flush comes behind those of any quiet sends that did not get through.
		k.PostEmptyWrite()
	}
	limit := k.Device.set.host.After(drainLimit, func() {
		k.unaccounted = true
		k.checkDrained()
	})
	k.drained = func() {
		limit.Stop()
		k.cq.afterPolling(func() { k.destroy(also, done) })
	}
	k.checkDrained()
}

func (k *Link) destroy(also, done func()) {
	s := k.Device.set
	// A chain that is still in the batch needs the link and its queues.
	k.Device.submit()
	k.unroute()
	k.giveBackQueues()
	// The QP's share of the CQ is free only once its last flushes have been polled.
	finish := func() { k.cq.afterPolling(done) }
	destroyOn := s.lanes.Teardown
	if k.Device.Has(provider.QuirkCMCallsWaitForPeer) {
		destroyOn = s.lanes.Blocking
	}
	destroyOn.Go(func() {
		if err := k.QP.Close(); err != nil {
			s.log.Warn("could not destroy a QP", zap.Uint32("qp", k.number), zap.Error(err))
		}
		k.closeSink()
		if also == nil {
			finish()
			return
		}
		s.lanes.Blocking.Go(func() {
			also()
			finish()
		})
	})
}

func (k *Link) checkDrained() {
	if k.drained == nil {
		return
	}
	receivesOver := k.recv.posted == 0
	if k.shared != nil {
		receivesOver = k.lastWQE || !k.Device.Can(provider.CapLastWQEEvent)
	}
	if !k.started || k.unaccounted || receivesOver && k.allAnswered() {
		drained := k.drained
		k.drained = nil
		drained()
	}
}

func (k *Link) unroute() {
	if k.started {
		k.Device.set.links.Remove(k.key)
		k.Device.numbers.remove(k)
		if k.shared != nil {
			k.shared.links--
		}
	}
}

// Reclaim frees what a destroyed QP held, and fails its unfinished work with
// cause. Unless the peer is known to have finished sending, pass midMessage.
func (k *Link) Reclaim(cause error, midMessage bool) {
	k.reclaimed = true
	for k.tracked.Len() > 0 {
		k.finishOldest(cause)
	}
	k.tracked.Trim()
	if midMessage && k.shared != nil && k.Device.Has(provider.QuirkLosesPartialReceive) {
		k.shared.addSpare()
	}
	k.release()
}

func (k *Link) release() {
	k.recv.release()
	k.Device.Budgets.Refund(k.ringBytes)
	if k.reserved > 0 {
		k.cq.unreserve(k.reserved)
	}
	if k.shared != nil {
		k.shared.leave()
	}
	k.Device.Release()
}
