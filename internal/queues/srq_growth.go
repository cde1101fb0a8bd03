package queues

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	// An SRQ starts with this many buffers or bytes, whichever is less. Either holds one default window and its control frames.
	firstSharedBuffers, firstSharedBytes = 68, 68 * 32 << 10
	// By default it grows to this many.
	mostSharedBuffers, mostSharedBytes = 1023, 64 << 20
	growthBackOff                      = time.Second

	// An SRQ that has run low and then completes nothing for frozenAfter is taken to be
	// held by half-arrived messages. Their peers then have at least answerWithin to show life.
	frozenAfter  = 250 * time.Millisecond
	answerWithin = 750 * time.Millisecond
)

// ErrSilentHolder is given to LinkOwner.Broke for a link that is ended to free the receive that it may hold.
var ErrSilentHolder = errors.New("the peer fell silent while half-arrived messages held every shared receive")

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

// armLimit asks for the next limit event. It is slow. A device that has no such event leaves the job to fitLinks.
func (q *sharedQueue) armLimit() { _ = q.raw.SetLimit(q.spec.lowMark()) }

// ranLow takes the limit event, the only sign of receives that were taken and have not completed.
// The event is armed again first, so a receive is either taken before the watch begins or raises another.
func (q *sharedQueue) ranLow() {
	if q.watching {
		q.lowAgain = true
		return
	}
	s := q.device.set
	s.Shortages.SharedLow.Add(1)
	q.watching, q.lowAgain = true, false
	s.lanes.Setup.Go(func() {
		q.armLimit()
		s.host.Post(func() {
			q.grow()
			q.ifStillFrozen(q.challengeLinks)
		})
	})
}

// ifStillFrozen runs then after frozenAfter, if nothing has completed meanwhile and the
// links are enough to hold all that is posted. Otherwise it ends the watch.
func (q *sharedQueue) ifStillFrozen(then func()) {
	before := q.completions
	q.device.set.host.After(frozenAfter, func() {
		if !q.gone && q.completions == before && q.couldBeHeldBy(q.links) {
			then()
		} else {
			q.endWatch()
		}
	})
}

func (q *sharedQueue) couldBeHeldBy(links int) bool { return links > q.surelyPosted()-q.spec.lowMark() }

func (q *sharedQueue) endWatch() {
	if q.frozen {
		q.dryUntil = time.Now()
	}
	q.watching, q.frozen = false, false
	if q.lowAgain && !q.gone {
		q.ranLow()
	}
}

// challengeLinks ends the links that hold the queue's receives. Silence alone
// would not tell them, since with no receive left a healthy peer is silent too.
func (q *sharedQueue) challengeLinks() {
	q.frozen = true
	suspects := map[*Link]func() bool{}
	for _, k := range q.device.numbers.all() {
		if k.shared != q || k.stopped {
			continue
		}
		if stillSilent := k.challenge(); stillSilent != nil {
			suspects[k] = stillSilent
		}
	}
	q.awaitAnswers(suspects, q.links, frozenAfter)
}

// awaitAnswers waits on while answers still come, since a device may need seconds for thousands of
// probes. It ends nobody once the links that have not answered are too few to hold the queue.
func (q *sharedQueue) awaitAnswers(suspects map[*Link]func() bool, unanswered int, waited time.Duration) {
	q.ifStillFrozen(func() {
		before := unanswered
		for k, stillSilent := range suspects {
			if k.stopped {
				delete(suspects, k)
			} else if !stillSilent() {
				delete(suspects, k)
				unanswered--
			}
		}
		switch {
		case !q.couldBeHeldBy(unanswered):
			q.endWatch()
		case unanswered < before || waited < answerWithin:
			q.awaitAnswers(suspects, unanswered, waited+frozenAfter)
		default:
			for k := range suspects {
				q.device.set.Shortages.HoldersEnded.Add(1)
				k.owner.Broke(fmt.Errorf("%w, for %v (all %d of Config.SharedRecvDepth, or all that memory allows)",
					ErrSilentHolder, frozenAfter+waited, q.buffers-q.spares))
			}
			q.endWatch()
		}
	})
}

// challenge returns a func that reports whether the link has shown no life since, or nil if it is no suspect.
func (k *Link) challenge() (stillSilent func() bool) {
	if qp, ok := k.raw.(provider.ReceiveHolder); ok {
		if !qp.HoldsReceive() {
			return nil
		}
		return qp.HoldsReceive
	}
	if k.sent == 0 && !k.heard {
		// The QP may not be connected yet, and its handshake has a limit of its own.
		return nil
	}
	// A NIC stops in mid-message only if its link is lost, and otherwise acknowledges a request that needs no receive.
	if k.allAnswered() && k.Room() {
		k.PostEmptyWrite()
	}
	before := k.answered
	return func() bool { return k.answered == before }
}
