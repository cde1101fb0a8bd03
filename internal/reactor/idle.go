package reactor

import (
	"math"
	"time"
)

// Forever is the Options.Spin of a reactor that never sleeps.
const Forever = time.Duration(math.MaxInt64)

const (
	// steadyPasses is how many passes in a row it takes to change from parking to blocking, or
	// back. A change costs system calls, which a single exception is not worth.
	steadyPasses = 16
	// longSleep is the sleep beside which the cost of a wake-up no longer matters. After a longer
	// sleep the worker goes back to parking.
	longSleep = 5 * time.Millisecond

	// parkingFactor bounds the cost of going back to parking to a hundredth of the time. For that
	// change Linux walks every descriptor that the epoll set leads to, which takes a millisecond
	// for 10,000 sockets. The worker then keeps parking for this many times as long as the change
	// took.
	parkingFactor = 100
	// longestParking caps that time.
	longestParking = time.Second

	// offerEvery is how often a spin offers its CPU to other threads while none has been taking it.
	// An offer takes longer than a message through memory does. One that lasts takenOffer has let
	// another thread run.
	offerEvery = 5 * time.Microsecond
	takenOffer = 1500 * time.Nanosecond

	// maxPenalty caps boundedWait.penalty.
	maxPenalty = 255
	// maxWasted caps the time that one failed wait counts as having wasted, in multiples of its
	// limit, so that a process which was stopped soon spins again.
	maxWasted = 16
)

// idlePolicy decides how a worker that has run out of work waits for more. It has two rules:
//
//   - If messages have gone on to other goroutines, the worker parks at once in Go's poller, which
//     gives them its thread.
//   - If callbacks answer messages as they come, the worker keeps its thread, and blocks in the
//     kernel.
//
// Except under the first rule, it spins before it sleeps, for as long as spinning has been finding
// messages. It also spins in the middle of a transfer through shared memory, whose next bytes come
// sooner than a doorbell could announce them. The policy reads no clock, and belongs to the
// reactor.
type idlePolicy struct {
	spin boundedWait
	cpu  cpuOffers
	// messagesIn and messagesOut are the counts of Traffic that have been accounted for.
	messagesIn, messagesOut uint64
	// othersSent is set when another goroutine has sent, and so may be waiting for an answer. The
	// runtime does not say whether a callback has readied a goroutine, so the policy guesses from
	// this.
	othersSent bool
	// streaming is set by a pass that has streamed, and cleared by the next completion or sleep.
	// streamedPasses counts such passes.
	streaming      bool
	streamedPasses uint64
	// score rises with each pass that answers its messages, and falls with each that does not. It
	// stays between 0 and steadyPasses.
	score int
	// blocks is set when the score reaches its top, and cleared when it reaches 0.
	blocks bool
	// parksUntil is the earliest time at which to block again.
	parksUntil time.Duration
}

// notePass accounts for a pass, and reports whether the pass is likely to have readied a goroutine
// of the user's. A pass that has given workers much to do counts as answered, though their answers
// come later.
func (p *idlePolicy) notePass(traffic *Traffic, loadedWorkers bool) (handedOff bool) {
	received := traffic.MessagesIn != p.messagesIn
	answered := traffic.MessagesOut != p.messagesOut
	p.messagesIn = traffic.MessagesIn
	p.messagesOut = traffic.MessagesOut
	if !received {
		return false
	}
	p.spin.succeed()
	if answered || loadedWorkers {
		p.othersSent = false
		p.addScore(1)
		return false
	}
	handedOff = p.othersSent
	p.othersSent = false
	p.addScore(-1)
	return handedOff
}

// passOutcome says what a pass has done.
type passOutcome uint8

const (
	foundNothing passOutcome = iota
	// streamed means that bytes moved through shared memory, and completed nothing.
	streamed
	completed
)

// noteStream accounts for what a pass means for a transfer through shared memory.
func (p *idlePolicy) noteStream(outcome passOutcome) {
	switch outcome {
	case streamed:
		p.streaming = true
		p.streamedPasses++
		p.spin.succeed()
	case completed:
		p.streaming = false
	case foundNothing:
	}
}

// noteSenderPost accounts for the messages that another goroutine has posted itself, so that the
// next pass does not take them for answers.
func (p *idlePolicy) noteSenderPost(traffic *Traffic) {
	p.othersSent = true
	p.messagesOut = traffic.MessagesOut
}

// noteWaiterPasses leaves out of the score the messages that a waiter has polled for itself
// (wait.go).
func (p *idlePolicy) noteWaiterPasses(traffic *Traffic) {
	p.messagesIn = traffic.MessagesIn
	p.messagesOut = traffic.MessagesOut
}

// noteSleep accounts for a sleep of that length.
func (p *idlePolicy) noteSleep(length time.Duration) {
	p.streaming = false
	if length > longSleep {
		p.addScore(-steadyPasses)
	}
}

// noteReturnToParking accounts for a change from blocking to parking, by when it began and ended.
func (p *idlePolicy) noteReturnToParking(began, ended time.Duration) {
	p.parksUntil = ended + min(parkingFactor*(ended-began), longestParking)
}

func (p *idlePolicy) addScore(points int) {
	p.score = min(max(p.score+points, 0), steadyPasses)
	p.blocks = p.score == steadyPasses || (p.blocks && p.score > 0)
}

// keepsThread reports whether the worker will not park, and so must yield to the goroutines that it
// readies.
func (p *idlePolicy) keepsThread() bool { return p.blocks || p.spin.limit == Forever }

// othersNeedThread reports whether other goroutines need the worker's thread, or are about to, so
// that it should park without spinning.
func (p *idlePolicy) othersNeedThread(handedOff bool) bool {
	return (handedOff || p.othersSent) && !p.keepsThread() && !p.streaming
}

// wantsToBlock reports whether a sleep that begins now should block in the kernel.
func (p *idlePolicy) wantsToBlock(now time.Duration) bool { return p.blocks && now >= p.parksUntil }

// cpuOffers decides when a spin offers its CPU to other threads. It reads no clock, and belongs to
// the reactor.
type cpuOffers struct {
	// last is when the last offer ended, and taken says whether another thread ran during it.
	last  time.Duration
	taken bool
}

func (o *cpuOffers) shouldOffer(spinBegan, now time.Duration) bool {
	return o.taken || now-max(spinBegan, o.last) >= offerEvery
}

func (o *cpuOffers) noteOffer(began, ended time.Duration) {
	o.last = ended
	o.taken = ended-began >= takenOffer
}

// boundedWait is a way of waiting, such as a spin, that pays only if the next message comes within
// its limit. Each wait that fails doubles the number of waits that are then skipped, and each that
// succeeds halves it. It reads no clock, and belongs to the reactor.
type boundedWait struct {
	// limit is how long one wait may last. If it is 0, none is allowed.
	limit time.Duration

	// active is set from the time began until the wait succeeds or fails.
	active bool
	began  time.Duration
	// skip is how many more messages must go by without a wait.
	skip int
	// penalty goes 1, 3, 7 and so on with failures in a row. A failed wait that took n times its
	// limit sets skip to n times penalty.
	penalty int
	// messages is the count that allows was last given.
	messages uint64
}

// allows reports whether to wait in this way. messages is a count that rises with the traffic, and
// each call that finds it changed uses up one skip.
func (w *boundedWait) allows(messages uint64) bool {
	allowed := w.limit > 0 && w.skip == 0
	if w.skip > 0 && messages != w.messages {
		w.skip--
	}
	w.messages = messages
	return allowed
}

func (w *boundedWait) begin(now time.Duration) {
	w.active = true
	w.began = now
}

// succeed ends the wait, if there is one, because its message has come.
func (w *boundedWait) succeed() {
	if w.active {
		w.active = false
		w.penalty /= 2
	}
}

// failIfExpired ends a wait that has passed its limit. That is a failure even if the next poll
// would find a message: other work had the CPU meanwhile, and a sleeper would have got it back
// sooner.
func (w *boundedWait) failIfExpired(now time.Duration) {
	waited := now - w.began
	if waited >= w.limit {
		w.fail(int(min(waited/w.limit, maxWasted)))
	}
}

// giveUp fails the wait, if there is one, because other work has come.
func (w *boundedWait) giveUp() {
	if w.active {
		w.fail(1)
	}
}

// fail ends a wait that has wasted that many times its limit.
func (w *boundedWait) fail(wasted int) {
	w.active = false
	w.penalty = min(2*w.penalty+1, maxPenalty)
	w.skip = w.penalty * wasted
}
