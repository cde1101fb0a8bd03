package reactor

import (
	"errors"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// A waiter is a goroutine of the user's that has sent something and waits for the answer. If the
// turn is free, the waiter takes it and polls for that answer itself. It first spins, and then
// blocks on the completion channels.

const (
	// longestWaiterSpin bounds a waiter's spin, because it serves no descriptors meanwhile.
	longestWaiterSpin = time.Millisecond
	// longestWaiterTurn bounds its spin and its blocking together, because it does not notice the
	// end of its context meanwhile.
	longestWaiterTurn = 2 * time.Millisecond
)

// reactorOfWorker maps the goroutine.ID of each loop's worker in the process to its *Reactor.
var reactorOfWorker sync.Map

var errInlineWait = errors.New(
	"an inline callback cannot wait for its own loop or another; use the callback form, or pool dispatch")

// waiters is the state that a loop's waiters share. It belongs to the reactor.
type waiters struct {
	// spin and block are the two ways of waiting. Each is used for as long as it brings answers.
	spin, block boundedWait
	// began is when the present wait began.
	began time.Duration
	// awaits counts the calls of Await that have taken the turn.
	awaits uint64
	// holder is kept for the next waiter, so that a wait allocates nothing. It is nil while it is
	// in use, and after a waiter has lost the turn.
	holder *actor.Holder
}

func (w *waiters) init(spin time.Duration) {
	w.spin.limit = min(spin, longestWaiterSpin)
	w.block.limit = longestWaiterTurn
}

// MayWait must be called before any wait for the loop, with no actor's lock held. If the caller is
// in a callback that holds a loop's turn, the callback's sends are posted and another goroutine
// takes over that loop's turn.
//
// MayWait fails in a callback of any inline loop. A wait there for its own loop would never end,
// and two such loops that waited for each other would deadlock.
func (r *Reactor) MayWait() error {
	// A callback on a loop's worker holds that loop's turn, whichever loop it is about to wait for.
	if own := ofCallingWorker(); own != nil {
		own.SendNow()
		if own.inline {
			return errInlineWait
		}
		own.Scheduler.GiveUpTurn()
	}
	// A callback that a waiter runs, inside Await, holds this loop's turn.
	r.SendNow()
	r.Scheduler.GiveUpTurn()
	return nil
}

// IsInline reports whether the loop has no workers, and so runs every callback itself.
func (r *Reactor) IsInline() bool { return r.inline }

// CheckWait returns the error that MayWait would, and does nothing else. It is for a caller that
// goes on to Await.
func CheckWait() error {
	if own := ofCallingWorker(); own != nil && own.inline {
		return errInlineWait
	}
	return nil
}

// ofCallingWorker returns the reactor whose worker the calling goroutine is, or nil.
func ofCallingWorker() *Reactor {
	entry, _ := reactorOfWorker.Load(goroutine.Current())
	own, _ := entry.(*Reactor)
	return own
}

// Await polls for a goroutine that has just sent, and is about to wait for the answer. That spares
// both the caller and the worker a wake-up. It does nothing unless the turn is free, or the caller
// is a spawner's job that holds the turn. Unless the answer has come, it ends as MayWait does.
//
// Await returns as soon as one of these is so:
//
//   - answered reports true.
//   - The callbacks of own have run. own is the only actor whose callbacks the caller may run, and
//     is nil if it may run none.
//   - Work has come for anybody else.
//   - The time for polling is up.
//
// So the caller must still wait in its usual way afterwards. The caller must hold no actor's lock.
func (r *Reactor) Await(own *actor.Actor, answered func() bool) {
	if own == nil && r.spinWithinJob(answered) {
		return
	}
	if err := r.MayWait(); err != nil {
		return
	}
	if r.inline || answered() {
		return
	}
	if !r.turn.take() {
		return
	}
	r.waiters.awaits++
	// Polling is worthwhile only if some goroutine has just posted a send itself (push.go).
	hasSent := r.early.bySenders > 0
	if hasSent && r.beginWait() {
		hasTurn := r.pollAsWaiter(own, answered)
		if !hasTurn {
			return
		}
		r.idle.noteWaiterPasses(&r.Traffic)
	}
	r.release()
}

// spinWithinJob lets a job that runs on the worker poll for its own answer, and reports whether
// that came. The job then keeps the turn, so the loop needs no new worker and no thread has to
// wake.
func (r *Reactor) spinWithinJob(answered func() bool) (isAnswered bool) {
	r.Scheduler.BetweenPasses(func() {
		w := &r.waiters
		w.awaits++
		if !w.spin.allows(w.awaits) {
			return
		}
		w.began = r.now()
		w.spin.begin(w.began)
		r.pollAsWaiter(nil, answered) // With no callbacks to run, it cannot lose the turn.
		isAnswered = answered()
		// The wait can be long, so the periodic work is looked at after this pass.
		r.periodic.sinceClock += clockEvery
	})
	return isAnswered
}

// beginWait begins each way of waiting that has been paying, and reports whether there is any.
func (r *Reactor) beginWait() bool {
	w := &r.waiters
	now := r.now()
	w.began = now
	if w.spin.allows(w.awaits) {
		w.spin.begin(now)
	}
	if w.block.allows(w.awaits) {
		w.block.begin(now)
	}
	return w.spin.active || w.block.active
}

// pollAsWaiter makes the caller a Holder for the length of makeWaiterPasses. It reports whether the
// caller still holds the turn afterwards.
func (r *Reactor) pollAsWaiter(own *actor.Actor, answered func() bool) (hasTurn bool) {
	holder := r.waiters.holder
	r.waiters.holder = nil
	if holder == nil {
		holder = &actor.Holder{IsWaiter: true}
	}
	holder.Own = own
	holder.OwnHadWork = false
	holder.MakePasses(func() { hasTurn = r.makeWaiterPasses(holder, answered) })
	if hasTurn {
		holder.Own = nil
		r.waiters.holder = holder
	}
	return hasTurn
}

// makeWaiterPasses is the waiter's main loop, which goes on until both ways of waiting have ended.
func (r *Reactor) makeWaiterPasses(holder *actor.Holder, answered func() bool) (hasTurn bool) {
	w := &r.waiters
	r.early.bySenders = 0
	// The sleeping worker must not be woken by the completions that the waiter is polling for.
	r.Queues.ActivateAll()
	r.Queues.SilenceChannels()
	receivedBefore := r.Traffic.MessagesIn
	for w.spin.active || w.block.active {
		_, hasTurn = r.pass(holder)
		if !hasTurn {
			return false
		}
		othersHaveWork := r.Traffic.MessagesIn != receivedBefore || r.Scheduler.Pending() || r.hasPosted.Load()
		switch {
		case holder.OwnHadWork || answered():
			w.spin.succeed()
			w.block.succeed()
		case othersHaveWork:
			// The worker would have served that work better, so this wait counts as a failure.
			w.spin.giveUp()
			w.block.giveUp()
		case w.spin.active && r.Queues.Progressed():
			// A long transfer is under way, so the spin's time starts again.
			r.extendWaiterSpin()
		case w.spin.active:
			r.pauseSpin(&w.spin)
		default:
			r.blockAsWaiter()
		}
	}
	return true
}

// extendWaiterSpin starts the spin's time again, or ends the wait if it has lasted too long.
func (r *Reactor) extendWaiterSpin() {
	w := &r.waiters
	now := r.now()
	if now-w.began < longestWaiterSpin {
		w.spin.begin(now)
		return
	}
	w.spin.giveUp()
	w.block.giveUp()
}

// blockAsWaiter puts the waiter's own thread to sleep until the next completion. That costs one
// sleep, where leaving the answer to the worker, which must then wake the waiter, costs two or
// three. The sleep ends as soon as there is anything for the worker to do.
func (r *Reactor) blockAsWaiter() {
	w := &r.waiters
	r.flush()
	if !r.Queues.Armed() {
		// Arming may itself find the answer, so another pass must come before the sleep.
		r.Queues.Arm(lightPass)
		w.block.failIfExpired(r.now())
		return
	}
	if starved() || !admitBlocker() {
		w.block.giveUp()
		return
	}
	defer blockers.Add(-1)
	r.yieldIfDue(r.now())

	// The flag is set before the look for work. So work that is queued later raises wakeFD.
	r.waiterBlocked.Store(true)
	othersHaveWork := r.pending() || r.turn.isWanted()
	if !othersHaveWork && r.Queues.Armed() {
		timeLeft := max(w.block.began+w.block.limit-r.now(), 0)
		r.Queues.BlockOnUnwatched(r.sleeper.wakeFD, timeLeft)
	}
	wasWoken := !r.waiterBlocked.Swap(false)

	if othersHaveWork || wasWoken {
		w.block.giveUp()
	} else {
		w.block.failIfExpired(r.now())
	}
}

// wakeWaiter wakes the waiter that is blocked with the turn, if there is one. It is called when
// work has just been queued, or when the worker wants the turn. Any goroutine may call it.
func (r *Reactor) wakeWaiter() {
	if r.waiterBlocked.Load() && r.waiterBlocked.Swap(false) {
		r.sleeper.raiseWakeFD()
	}
}
