package reactor

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// turn is the right to do the loop's work. Whoever holds it is "the reactor":
//
//   - The loop's worker holds it whenever it is awake.
//   - A sender takes it while it is free, to post its own work: see Push.
//   - A lane takes it while it is free, to hand back a result: see RunOrPost.
//   - A goroutine that waits for an answer takes it while it is free, to poll: see Await.
//
// The turn is free only while the loop's worker sleeps. A holder that is in a callback can have the
// turn taken from it: see GoOnWithout.
//
// Only the holder may call release, and only the worker may call takeForWorker. Any goroutine may
// call the other methods.
type turn struct {
	state atomic.Uint32
	// handover brings the turn to a worker that woke while another goroutine held it.
	handover chan struct{}
}

// The values of turn.state.
const (
	// turnHeld is the zero value, because a new loop's worker starts out holding the turn.
	turnHeld uint32 = iota
	turnFree
	// turnReserved means that the turn is kept for the worker, which is being woken.
	turnReserved
	// turnWanted means that another goroutine holds the turn, and that the worker waits for it.
	turnWanted
)

func (t *turn) init() { t.handover = make(chan struct{}, 1) }

func (t *turn) isFree() bool { return t.state.Load() == turnFree }

func (t *turn) isWanted() bool { return t.state.Load() == turnWanted }

// take gives the caller the turn if it is free, and reports whether it did.
func (t *turn) take() bool { return t.isFree() && t.state.CompareAndSwap(turnFree, turnHeld) }

// reserveForWorker keeps the turn for the worker if it is free, and reports whether it did. If so,
// the caller must wake the worker.
func (t *turn) reserveForWorker() bool {
	return t.isFree() && t.state.CompareAndSwap(turnFree, turnReserved)
}

// takeForWorker gives the worker the turn after its sleep. If another goroutine holds the turn, it
// calls wakeHolder and waits for that goroutine to release it.
func (t *turn) takeForWorker(wakeHolder func()) {
	for {
		state := t.state.Load()
		if state != turnHeld && t.state.CompareAndSwap(state, turnHeld) {
			return
		}
		if t.state.CompareAndSwap(turnHeld, turnWanted) {
			wakeHolder()
			<-t.handover
			return
		}
	}
}

// release frees the turn or, if the worker is waiting for it, hands it to the worker.
func (t *turn) release() {
	if !t.state.CompareAndSwap(turnHeld, turnFree) {
		t.state.Store(turnHeld)
		t.handover <- struct{}{}
	}
}

// Wake makes sure that the reactor makes another pass. Any goroutine may call it, with any lock
// held.
func (r *Reactor) Wake() {
	if r.turn.reserveForWorker() {
		r.sleeper.wake()
	} else {
		// Whoever has the turn looks for queued work before giving it up, but may be blocked.
		r.wakeWaiter()
	}
}

// release ends the turn of any holder but the worker, and wakes the worker if there is more to do.
func (r *Reactor) release() {
	settled := r.settle()
	r.turn.release()
	// Goroutines that queued work while the turn was held have woken nobody.
	if !settled || r.hasQueued() {
		r.Wake()
	}
}

// settle prepares for the turn to be free. It posts everything and arms the CQs, so that
// descriptors will announce what comes next. It reports false if work is left that they will not
// announce.
func (r *Reactor) settle() bool {
	r.Queues.WatchChannels()
	r.flush()
	if !r.Queues.Armed() {
		r.Queues.Arm(lightPass)
		r.flush()
	}
	r.publishTraffic()
	return r.Queues.Armed() && !r.Scheduler.Pending()
}

// hasQueued reports whether other goroutines have left work for the reactor. Any goroutine may call
// it.
func (r *Reactor) hasQueued() bool {
	return r.dirty.Load() != nil || r.hasPosted.Load() || r.Scheduler.Waiting()
}

// GoOnWithout passes on the turn, which the scheduler has just taken from a goroutine in a
// callback. If that goroutine was the loop's worker, a new worker is started and inherits the turn.
func (r *Reactor) GoOnWithout(holder goroutine.ID) {
	if holder == r.worker {
		r.Scheduler.Go(r.run)
		return
	}
	r.turn.release()
	r.Wake()
}
