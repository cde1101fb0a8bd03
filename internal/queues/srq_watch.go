package queues

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	// An SRQ that has run low and then completes nothing for frozenAfter is taken to be
	// held by half-arrived messages. Their peers then have at least answerWithin to show life.
	frozenAfter  = 250 * time.Millisecond
	answerWithin = 750 * time.Millisecond
	// A live peer's answer can be lost and sent again, so they also have this many ACK timeouts.
	// A dialler chooses that timeout, so longestAnswer bounds the wait.
	answerRetries = 4
	longestAnswer = 10 * time.Second
)

// ErrSilentHolder is given to LinkOwner.Broke for a link that is ended to free the receive that it may hold.
var ErrSilentHolder = errors.New("the peer fell silent while half-arrived messages held every shared receive")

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
	q.awaitAnswers(&challenge{suspects: suspects, unanswered: q.links})
}

// challenge is a search for the links that hold a frozen queue's receives.
type challenge struct {
	// suspects has, for each link that has shown no life, a func that reports whether that is still so.
	suspects map[*Link]func() bool
	// unanswered also counts the links that could not be probed.
	unanswered int
	waited     time.Duration
	// limit is how long the suspects have in all. It is 0 until their ACK timeouts are known.
	limit time.Duration
}

// takeAnswers forgets the suspects that have answered or ended, and reports whether any has answered.
func (c *challenge) takeAnswers() bool {
	before := c.unanswered
	for k, stillSilent := range c.suspects {
		if k.stopped {
			delete(c.suspects, k)
		} else if !stillSilent() {
			delete(c.suspects, k)
			c.unanswered--
		}
	}
	return c.unanswered < before
}

// awaitAnswers waits on while answers still come, since a device may need seconds for thousands of
// probes. It ends nobody once the links that have not answered are too few to hold the queue.
func (q *sharedQueue) awaitAnswers(c *challenge) {
	q.ifStillFrozen(func() {
		c.waited += frozenAfter
		answered := c.takeAnswers()
		switch {
		case !q.couldBeHeldBy(c.unanswered):
			q.endWatch()
		case c.limit == 0:
			q.learnLimit(c)
			q.awaitAnswers(c)
		case answered || c.waited < c.limit:
			q.awaitAnswers(c)
		default:
			q.endHolders(c)
		}
	})
}

// learnLimit asks the device, on a lane, for the ACK timeouts of the links that did not answer at once.
func (q *sharedQueue) learnLimit(c *challenge) {
	c.limit = longestAnswer
	s, links := q.device.set, slices.Collect(maps.Keys(c.suspects))
	s.lanes.Setup.Go(func() {
		limit := answerWithin
		for _, k := range links {
			limit = max(limit, k.longestSilence())
		}
		s.host.Post(func() { c.limit = limit })
	})
}

func (q *sharedQueue) endHolders(c *challenge) {
	for k := range c.suspects {
		q.device.set.Shortages.HoldersEnded.Add(1)
		k.owner.Broke(fmt.Errorf("%w, for %v (all %d of Config.SharedRecvDepth, or all that memory allows)",
			ErrSilentHolder, frozenAfter+c.waited, q.buffers-q.spares))
	}
	q.endWatch()
}

// longestSilence returns how long lost packets can keep back a live peer's answer. It is slow.
func (k *Link) longestSilence() time.Duration {
	if _, needsNoProbe := k.raw.(provider.ReceiveHolder); needsNoProbe {
		return 0
	}
	attr, err := k.raw.Query()
	if err != nil {
		return 0 // The QP is gone.
	}
	return min(answerRetries*4096*time.Nanosecond<<attr.ACKTimeout, longestAnswer)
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
