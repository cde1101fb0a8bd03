package queues

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// A half-arrived message holds one of an SRQ's receives, and gives no completion. If enough peers
// stop in the middle of a message, the queue is frozen: it is empty, and every other peer is stuck
// too.
//
// The only sign of this is the device's limit event. If nothing completes for a while after that
// event, the queue probes its links, and ends those that do not answer. Unless it is marked as
// slow, all of this file runs on the reactor.

const (
	// frozenAfter is how long an SRQ that has run low may complete nothing before it is taken to be
	// frozen. It is also the interval at which the answers to probes are collected.
	frozenAfter = 250 * time.Millisecond
	// shortestAnswerWait is the least time that a peer has to answer a probe.
	shortestAnswerWait = 750 * time.Millisecond
	// A peer has answerRetries times its QP's ACK timeout instead, if that is longer than
	// shortestAnswerWait. A live peer's answer can be lost and sent again.
	answerRetries = 4
	// longestAnswerWait caps that time, because it is the dialler that chooses the ACK timeout.
	longestAnswerWait = 10 * time.Second
	// A QP's ACK timeout is ackTimeoutUnit times two to the power of its ACKTimeout attribute.
	ackTimeoutUnit = 4096 * time.Nanosecond
)

// ErrSilentPeer is given to LinkOwner.Broke for a link that is ended to free the shared receive
// that it may be holding.
var ErrSilentPeer = errors.New("the peer fell silent while half-arrived messages held every shared receive")

// lowMark returns the number of receives below which the device raises the limit event.
func (spec sharedSpec) lowMark() int { return max(spec.firstBuffers()/4, 1) }

// armLimit asks for the next limit event. A device that has no such event refuses, and then only
// growForLinks protects the queue. It is slow.
func (srq *sharedQueue) armLimit() { _ = srq.raw.SetLimit(srq.spec.lowMark()) }

// limitReached takes the limit event. It has the queue grow, and begins to watch it.
func (srq *sharedQueue) limitReached() {
	if srq.watching {
		srq.lowAgain = true
		return
	}
	s := srq.device.set
	s.Shortages.SharedLow.Add(1)
	srq.watching = true
	srq.lowAgain = false
	s.lanes.Setup.Go(func() {
		// The event is armed again first. So each receive is either taken before the watch begins,
		// or raises another event.
		srq.armLimit()
		s.host.Post(func() {
			srq.grow()
			srq.ifStillFrozen(srq.probeLinks)
		})
	})
}

// ifStillFrozen waits for frozenAfter. It calls the func then if nothing has completed meanwhile,
// and if the queue has so many links that their half-arrived messages could be holding its
// receives. Otherwise it ends the watch.
func (srq *sharedQueue) ifStillFrozen(then func()) {
	completionsBefore := srq.completions
	srq.device.set.host.After(frozenAfter, func() {
		if !srq.detached && srq.completions == completionsBefore && srq.couldBeHeldBy(srq.links) {
			then()
		} else {
			srq.endWatch()
		}
	})
}

// couldBeHeldBy reports whether that many links, with one receive each, could have brought the
// queue below its low mark.
func (srq *sharedQueue) couldBeHeldBy(links int) bool {
	return links > srq.surelyPosted()-srq.spec.lowMark()
}

// probeRound is one search for the links that hold a frozen queue's receives. It belongs to the
// reactor.
type probeRound struct {
	// suspects holds each link that has not answered, with a func that reports whether that is
	// still so.
	suspects map[*Link]func() bool
	// unanswered counts the queue's links that have not answered, including those that were not
	// probed.
	unanswered int
	// waited is the time since the probes.
	waited time.Duration
	// limit is how long the suspects have in all. It is 0 until their ACK timeouts have been asked
	// for.
	limit time.Duration
}

// probeLinks begins the search. Silence alone would not single out the links that hold receives,
// because with no receive left a healthy peer is silent too.
func (srq *sharedQueue) probeLinks() {
	srq.frozen = true
	suspects := map[*Link]func() bool{}
	for _, link := range srq.device.numbers.all() {
		if link.shared != srq || link.stopped {
			continue
		}
		if stillSilent := link.probe(); stillSilent != nil {
			suspects[link] = stillSilent
		}
	}
	srq.awaitAnswers(&probeRound{suspects: suspects, unanswered: srq.links})
}

// probe asks the link's peer for a sign of life that needs no receive. It returns a func that
// reports whether none has come yet, or nil if the link is not a suspect.
func (link *Link) probe() (stillSilent func() bool) {
	if qp, ok := link.raw.(provider.ReceiveHolder); ok {
		// This provider can simply say whether the QP holds a receive.
		if !qp.HoldsReceive() {
			return nil
		}
		return qp.HoldsReceive
	}
	if link.sent == 0 && !link.hasReceived {
		// The QP may not be connected yet, and its handshake has a time limit of its own.
		return nil
	}
	// A NIC stops in the middle of a message only if its connection is lost. Otherwise it
	// acknowledges any request that needs no receive.
	if link.allAnswered() && link.HasRoom() {
		link.AddEmptyWrite()
	}
	answeredBefore := link.answered
	return func() bool { return link.answered == answeredBefore }
}

// awaitAnswers collects the answers, and ends the suspects when their time is up. It waits beyond
// the limit while answers still come, because a device may need seconds for thousands of probes. It
// ends nobody once the links that have not answered are too few to hold the queue.
func (srq *sharedQueue) awaitAnswers(round *probeRound) {
	srq.ifStillFrozen(func() {
		round.waited += frozenAfter
		someAnswered := round.collectAnswers()
		switch {
		case !srq.couldBeHeldBy(round.unanswered):
			srq.endWatch()
		case round.limit == 0:
			srq.queryLimit(round)
			srq.awaitAnswers(round)
		case someAnswered || round.waited < round.limit:
			srq.awaitAnswers(round)
		default:
			srq.endSuspects(round)
		}
	})
}

// collectAnswers forgets the suspects that have answered or ended, and reports whether any has
// answered.
func (round *probeRound) collectAnswers() bool {
	before := round.unanswered
	for link, stillSilent := range round.suspects {
		if link.stopped {
			delete(round.suspects, link)
		} else if !stillSilent() {
			delete(round.suspects, link)
			round.unanswered--
		}
	}
	return round.unanswered < before
}

// queryLimit sets the round's limit from the ACK timeouts of the suspects that did not answer at
// once. It asks the device on a lane, and the longest limit applies until the result is back.
func (srq *sharedQueue) queryLimit(round *probeRound) {
	round.limit = longestAnswerWait
	s := srq.device.set
	suspects := slices.Collect(maps.Keys(round.suspects))
	s.lanes.Setup.Go(func() {
		limit := shortestAnswerWait
		for _, link := range suspects {
			limit = max(limit, link.longestSilence())
		}
		s.host.Post(func() { round.limit = limit })
	})
}

// longestSilence returns how long lost packets can keep back the answer of a live peer. It is slow.
func (link *Link) longestSilence() time.Duration {
	if _, needsNoProbe := link.raw.(provider.ReceiveHolder); needsNoProbe {
		return 0
	}
	attr, err := link.raw.Query()
	if err != nil {
		return 0 // The QP is gone.
	}
	ackTimeout := ackTimeoutUnit << attr.ACKTimeout
	return min(answerRetries*ackTimeout, longestAnswerWait)
}

func (srq *sharedQueue) endSuspects(round *probeRound) {
	for link := range round.suspects {
		srq.device.set.Shortages.SilentPeersEnded.Add(1)
		link.owner.Broke(fmt.Errorf("%w, for %v (all %d of Config.SharedRecvDepth, or all that memory allows)",
			ErrSilentPeer, frozenAfter+round.waited, srq.sureBuffers()))
	}
	srq.endWatch()
}

// endWatch ends the watch, and begins another if a limit event came during it.
func (srq *sharedQueue) endWatch() {
	if srq.frozen {
		srq.dryUntil = time.Now()
	}
	srq.watching = false
	srq.frozen = false
	if srq.lowAgain && !srq.detached {
		srq.limitReached()
	}
}
