package reactor

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// turn is the right to do the loop's work. Whoever holds it is "the reactor":
//
//   - The loop's worker holds it whenever it is awake.
//   - A sender takes it while it is free, to post its own work: see Push.
//   - A goroutine that awaits an answer takes it while it is free, to poll: see Await.
//
// It is free only while the loop's worker sleeps. A holder that is in a callback can lose it: see GoOnWithout.
type turn struct {
	state atomic.Uint32
	// handed brings the turn to a worker that woke while another goroutine held it.
	handed chan struct{}
}

const (
	turnHeld uint32 = iota
	turnFree
	// turnCalled keeps the turn for the worker, which is being woken.
	turnCalled
	// turnWanted is turnHeld while the worker waits for it.
	turnWanted
)

func (t *turn) isFree() bool { return t.state.Load() == turnFree }

// take reports whether the turn was free, and is now the caller's.
func (t *turn) take() bool { return t.isFree() && t.state.CompareAndSwap(turnFree, turnHeld) }

// call reports whether the turn was free, in which case the caller must wake the worker.
func (t *turn) call() bool { return t.isFree() && t.state.CompareAndSwap(turnFree, turnCalled) }

func (t *turn) isWanted() bool { return t.state.Load() == turnWanted }

// await takes the turn for the worker, after its sleep. If another goroutine holds it, it calls hurry and waits.
func (t *turn) await(hurry func()) {
	for {
		switch state := t.state.Load(); {
		case state != turnHeld && t.state.CompareAndSwap(state, turnHeld):
			return
		case t.state.CompareAndSwap(turnHeld, turnWanted):
			hurry()
			<-t.handed
			return
		}
	}
}

func (t *turn) release() {
	if !t.state.CompareAndSwap(turnHeld, turnFree) {
		t.state.Store(turnHeld)
		t.handed <- struct{}{}
	}
}

// Wake makes sure that the reactor makes another pass. Any goroutine may call it, with any lock held.
func (r *Reactor) Wake() {
	if r.turn.call() {
		r.sleeper.ring()
	} else {
		r.rouse()
	}
}

// settle leaves nothing unposted, and has the descriptors announce what comes next. It reports false if work is left that they will not.
func (r *Reactor) settle() bool {
	r.Queues.Unmute()
	r.flush()
	if !r.Queues.Armed() {
		r.Queues.Arm(lightPass)
		r.flush()
	}
	r.publishTraffic()
	return r.Queues.Armed() && !r.Scheduler.Pending()
}

// release ends the turn of a sender or a waiter, and wakes the worker if there is more to do.
func (r *Reactor) release() {
	settled := r.settle()
	r.turn.release()
	// Whoever queued work during the turn has left it to the holder.
	if !settled || r.hasQueued() {
		r.Wake()
	}
}

// hasQueued reports whether other goroutines have left work for the reactor. Any goroutine may call it.
func (r *Reactor) hasQueued() bool {
	return r.dirty.Load() != nil || r.hasPosted.Load() || r.Scheduler.Waiting()
}

// GoOnWithout passes on the turn, which has been taken from a goroutine in a callback. If that was the loop's worker, a new one takes its place.
func (r *Reactor) GoOnWithout(holder goroutine.ID) {
	if holder == r.worker {
		r.Scheduler.Go(r.run)
		return
	}
	r.turn.release()
	r.Wake()
}
