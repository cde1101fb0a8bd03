package queues

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

const (
	// An SRQ starts with firstSharedBuffers buffers, or fewer if those would exceed
	// firstSharedBytes. Either is enough for one default window and its control frames.
	firstSharedBuffers = 68
	firstSharedBytes   = firstSharedBuffers * 32 << 10
	// minSharedBuffers is the fewest buffers that a queue gets from the limits in bytes, however
	// large its buffers are.
	minSharedBuffers = 2

	// By default an SRQ grows to maxSharedBuffers buffers, or fewer if those would exceed
	// maxSharedBytes or a quarter of the memory limit.
	maxSharedBuffers   = 1023
	maxSharedBytes     = 64 << 20
	sharedLimitDivisor = 4

	// growthBackOff is how long a queue waits after a failure to grow before it may try again.
	growthBackOff = time.Second
)

// SharedDepth returns the default depth of an SRQ whose receives take size bytes each.
func (t *Traits) SharedDepth(size int) int {
	bytes := min(t.Budgets.Limit()/sharedLimitDivisor, maxSharedBytes)
	return int(min(max(bytes/int64(size), minSharedBuffers), maxSharedBuffers))
}

// firstBuffers returns how many buffers an SRQ of this shape starts with.
func (spec sharedSpec) firstBuffers() int {
	return min(spec.depth, firstSharedBuffers, max(firstSharedBytes/spec.size, minSharedBuffers))
}

// growForLinks keeps three buffers for every two links. A half-arrived message holds one receive
// and gives no completion. With more buffers than links, no number of such messages can empty the
// queue, until it has reached its depth. Reactor only.
func (srq *sharedQueue) growForLinks() {
	if 2*srq.sureBuffers() < 3*srq.links {
		srq.grow()
	}
}

// grow has the buffers doubled, up to the queue's depth. Reactor only.
func (srq *sharedQueue) grow() {
	have := max(srq.sureBuffers(), 1)
	count := min(have, srq.spec.depth-have)
	if count <= 0 || srq.growing {
		return
	}
	srq.growing = true
	srq.fetchBuffers(count, func(err error) {
		if err != nil {
			srq.device.set.host.After(growthBackOff, func() { srq.growing = false })
			return
		}
		srq.growing = false
		srq.growForLinks()
	})
}

// addStandIn adds a buffer to make up for a receive that a destroyed QP may have lost. Soft-RoCE
// never completes a receive that was half filled when its QP failed. Reactor only.
func (srq *sharedQueue) addStandIn() {
	srq.fetchBuffers(1, func(err error) {
		if err == nil {
			srq.standIns++
		}
	})
}

// fetchBuffers gets up to count buffers on a lane. Back on the reactor, it adds them to the queue
// and calls the func then, unless the queue has been detached meanwhile.
func (srq *sharedQueue) fetchBuffers(count int, then func(error)) {
	s := srq.device.set
	s.lanes.Memory.Go(func() {
		buffers, err := srq.device.getReceiveBuffers(count, srq.spec.size)
		posted := s.host.Post(func() {
			if srq.detached {
				putAll(buffers)
				return
			}
			srq.addBuffers(buffers)
			then(err)
		})
		if !posted {
			putAll(buffers)
		}
	})
}

// addBuffers puts new buffers into circulation, as if an owner had handed them back.
func (srq *sharedQueue) addBuffers(buffers []*bufpool.Buffer) {
	for _, buf := range buffers {
		srq.buffers++
		srq.lent++
		srq.repost(srq.takeVacantSlot(), buf)
	}
}

// takeVacantSlot returns a slot that has no buffer, and adds one if there is none.
func (srq *sharedQueue) takeVacantSlot() uint32 {
	if len(srq.vacant) == 0 {
		srq.slots = append(srq.slots, nil)
		return uint32(len(srq.slots) - 1)
	}
	last := len(srq.vacant) - 1
	slot := srq.vacant[last]
	srq.vacant = srq.vacant[:last]
	return slot
}
