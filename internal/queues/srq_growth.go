package queues

import (
	"time"
)

const (
	// An SRQ starts with this many buffers or bytes, whichever is less. Either holds one default window and its control frames.
	firstSharedBuffers, firstSharedBytes = 68, 68 * 32 << 10
	// By default it grows to this many.
	mostSharedBuffers, mostSharedBytes = 1023, 64 << 20
	growthBackOff                      = time.Second
)

// SharedDepth returns the default depth of an SRQ whose receives take size bytes.
func (t *Traits) SharedDepth(size int) int {
	bytes := min(t.Budgets.Limit()/4, mostSharedBytes)
	return int(min(max(bytes/int64(size), 2), mostSharedBuffers))
}

func (s sharedSpec) firstBuffers() int {
	return min(s.depth, firstSharedBuffers, max(firstSharedBytes/s.size, 2))
}

// lowMark is the number of receives below which the device raises the limit event.
func (s sharedSpec) lowMark() int { return max(s.firstBuffers()/4, 1) }

// fitLinks keeps half as many buffers again as there are links. A half-arrived message holds
// one receive and gives no completion, so below its depth no number of them can empty the queue.
func (q *sharedQueue) fitLinks() {
	if 2*(q.buffers-q.spares) < 3*q.links {
		q.grow()
	}
}

// grow doubles the buffers, up to the depth.
func (q *sharedQueue) grow() {
	have := max(q.buffers-q.spares, 1)
	n := min(have, q.spec.depth-have)
	if n <= 0 || q.growing {
		return
	}
	q.growing = true
	q.supply(n, func(err error) {
		if err == nil {
			q.growing = false
			q.fitLinks()
		} else {
			q.device.set.host.After(growthBackOff, func() { q.growing = false })
		}
	})
}

func (q *sharedQueue) supply(n int, then func(error)) {
	s := q.device.set
	s.lanes.Memory.Go(func() {
		buffers, err := q.device.receiveBuffers(n, q.spec.size)
		posted := s.host.Post(func() {
			if q.gone {
				putAll(buffers)
				return
			}
			q.adopt(buffers)
			then(err)
		})
		if !posted {
			putAll(buffers)
		}
	})
}

// addSpare makes up for a receive that a QP may have taken to its grave:
// Soft-RoCE never completes one that was half filled when its QP failed.
func (q *sharedQueue) addSpare() {
	q.supply(1, func(err error) {
		if err == nil {
			q.spares++
		}
	})
}
