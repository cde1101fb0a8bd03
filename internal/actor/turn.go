package actor

import (
	"runtime/debug"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// While the reactor is in a callback, the lock of that callback's actor guards the loop's turn. The
// callback may use the turn under that lock, and any goroutine that holds the lock may take the
// turn away. The goroutine that has lost it finds out when it locks the actor again.

// Holder stands for one goroutine that holds the loop's turn and makes passes. If a callback costs
// that goroutine the turn, the Holder stays with it, and the next goroutine brings its own.
//
// Only that goroutine writes the fields. Others read id and running, and only through peek.
type Holder struct {
	// IsWaiter is set for a goroutine of the user's that holds the turn while it waits for an
	// answer.
	IsWaiter bool
	// Own is the only actor whose callbacks a waiter runs. It may be nil.
	Own *Actor
	// OwnHadWork is set once Own has had something to do.
	OwnHadWork bool

	id goroutine.ID
	// running is the actor that the goroutine is running, or last ran, in this pass.
	running *Actor
}

// MakePasses calls passes, which must give h to each BeginPass. If a callback panics or calls
// runtime.Goexit, the loop goes on without this goroutine. The one deferred call here covers every
// callback, so that no message pays for one of its own.
func (h *Holder) MakePasses(passes func()) {
	h.id = goroutine.Current()
	returned := false
	defer func() {
		if !returned {
			endCrashedRun(h.running, recover())
		}
	}()
	passes()
	returned = true
}

// mayRun reports whether the holder may run the actor, which has something to do. It notes when
// that is a waiter's own.
func (h *Holder) mayRun(a *Actor) bool {
	if !h.IsWaiter {
		return true
	}
	if a != h.Own {
		return false
	}
	h.OwnHadWork = true
	return true
}

// WithTurn calls f as the reactor, if the caller is in a callback that the reactor runs, and
// reports whether it did. Any goroutine may call it, but must hold no actor's lock.
func (s *Scheduler) WithTurn(f func()) bool {
	a := s.lockCallersActor()
	if a == nil {
		return false
	}
	a.WithTurnLocked(f)
	a.Unlock()
	return true
}

// WithTurnLocked calls f as the reactor, for a callback that has found by IsTurnOf that it holds
// the turn. The actor is unlocked during the call.
func (a *Actor) WithTurnLocked(f func()) {
	// While hasTurn is clear, nobody can take the turn from this run.
	a.hasTurn = false
	timed := a.timedFrom != 0
	a.Unlock()
	if timed {
		a.scheduler.Untimed(f)
	} else {
		f()
	}
	a.Lock()
	a.hasTurn = true
}

// GiveUpTurn passes the loop's turn to another goroutine, if the caller is in a callback that the
// reactor runs. The loop then serves its other actors, while the caller's own actor still waits for
// the callback to return. Any goroutine may call it, but must hold no actor's lock.
func (s *Scheduler) GiveUpTurn() {
	a := s.lockCallersActor()
	if a == nil {
		return
	}
	defer a.Unlock()
	a.startTiming()
	s.takeTurnFrom(a)
}

// lockCallersActor locks and returns the actor in whose callback the caller is, provided that the
// caller holds the turn. Otherwise it returns nil.
func (s *Scheduler) lockCallersActor() *Actor {
	a, holder := s.peek()
	if a == nil || holder != goroutine.Current() {
		return nil
	}
	a.Lock()
	if a.hasTurn && a.inCallback && a.runner == holder {
		return a
	}
	a.Unlock()
	return nil
}

// peek returns the actor that the reactor may be running, and the reactor's goroutine. Any
// goroutine may call it.
//
// It races with the reactor on purpose, so that no message pays for an atomic store. Go reads each
// word whole, and a stale value does no harm, because the caller must lock the actor to be sure.
//
//go:norace
//go:noinline
func (p *pass) peek() (*Actor, goroutine.ID) {
	holder := p.holder
	if holder == nil {
		return nil, 0
	}
	return holder.running, holder.id
}

// takeTurnFrom ends the pass in which the actor is running, and passes the turn on. The next holder
// carries on where that pass stopped. The actor is locked.
func (s *Scheduler) takeTurnFrom(a *Actor) {
	a.hasTurn = false
	// The goroutine stays in its callback, so the reservation of a worker goes with it.
	a.reservedWorker = s.reservedWorker
	s.reservedWorker = false
	if a.inline && a.reservedWorker {
		// An inline actor needs no reservation. The reservation was made for an earlier actor of
		// the pass.
		a.reservedWorker = false
		s.releaseWorker()
	}
	if spawner, ok := a.behaviour.(*Spawner); ok {
		spawner.lostTurnLocked()
	}
	s.inPass = false
	s.routine = false
	s.holder = nil
	s.loop.GoOnWithout(a.runner)
}

// endCrashedRun ends a run whose callback has panicked with value, or has called runtime.Goexit.
// The goroutine may be ending, so the loop goes on without it.
//
// If a is nil, or the goroutine was not running it, the panic came from the library and not from a
// callback, and ends the program.
func endCrashedRun(a *Actor, value any) {
	if a == nil || a.runner != goroutine.Current() {
		if value != nil {
			panic(value)
		}
		return
	}
	// The actor is unlocked if the crash came in user code, and locked if it came in the library.
	if a.inCallback {
		a.EndCallback()
	}
	if a.hasTurn {
		a.scheduler.takeTurnFrom(a)
	}
	a.Unlock()
	a.behaviour.Crashed(value, debug.Stack())
	a.Lock()
	// Crashed promises the behaviour another run, in which it can end.
	const hasMore = true
	a.EndRun(hasMore)
}
