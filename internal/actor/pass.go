package actor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// This file runs callbacks on the goroutine that holds the loop's turn. That spares a message the wake-up of a thread and the move
// to another core, which cost more than the rest of its way. The running actor's lock guards the turn meanwhile: whoever holds
// that lock during a callback may use the turn or take it away, and the runner finds out when it locks the actor again.

const (
	// One quick run in timeEvery is timed. The number is prime, so that connections which take turns are all sampled.
	timeEvery = 127
	// Once runs have blocked the loop more than allowedBlocks times in close succession, the next callbacksPerBlock
	// all go to other workers. That bounds the harm of many actors that each block once. An overrun counts as its share of a block.
	allowedBlocks     = 4
	callbacksPerBlock = 4096
)

// pass is the scheduler's state that belongs to the reactor.
type pass struct {
	// woken is the actors that the reactor has woken and has yet to run or hand on.
	woken fifo.Queue[*Actor]
	// open is set between BeginPass and EndPass, and placed while the reactor counts as a worker.
	open, placed bool
	completions  int
	// routine is set once the pass has run an actor, while nothing but an actor's own record stands in the way of the next.
	routine bool
	// untimed is how many runs may pass before one is timed, and sawClock is set when one has been.
	untimed  int
	sawClock bool
	// blocks is the loop's debt, in callbacks.
	blocks int

	// holder makes the passes. It is nil from when the turn has been taken from it until the next holder begins one.
	holder *Holder
}

// BeginPass lets the calling goroutine, which holds the turn and is in h.MakePasses, run callbacks until EndPass.
// completions is how many it has to route.
func (s *Scheduler) BeginPass(h *Holder, completions int) {
	s.open, s.completions = true, max(completions, 1)
	if s.holder != h {
		s.holder = h
	}
}

// EndPass runs the actors that have been woken, or hands them to workers. It reports whether the caller still holds the turn.
func (s *Scheduler) EndPass() (hasTurn bool) {
	if s.Pending() && !s.runWoken() {
		return false
	}
	s.open, s.routine, s.holder.running = false, false, nil
	if s.placed {
		s.placed = false
		s.leavePlace()
	}
	return true
}

// Pending reports whether EndPass has actors to run. Reactor only.
func (s *Scheduler) Pending() bool { return s.woken.Len() > 0 || s.waiting.Load() }

// Woken returns how many actors the reactor has woken and has yet to run. Reactor only.
func (s *Scheduler) Woken() int { return s.woken.Len() }

// Waiting reports whether another goroutine has woken an actor that only the reactor runs. Any goroutine may call it.
func (s *Scheduler) Waiting() bool { return s.waiting.Load() }

// takeWaiting adds the actors that other goroutines have woken for the reactor to its own.
func (s *Scheduler) takeWaiting() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting.Store(false)
	for s.forLoop.Len() > 0 {
		s.woken.Push(s.forLoop.Pop())
	}
}

func (s *Scheduler) runWoken() (hasTurn bool) {
	if s.waiting.Load() {
		s.takeWaiting()
	}
	s.completions = max(s.completions, s.woken.Len())
	for range s.woken.Len() {
		a := s.woken.Pop()
		a.Lock()
		if a.isRoutine() || s.admit(a) {
			a.BeginRun()
			if !a.Run() {
				return false
			}
			continue
		}
		a.Unlock()
		switch {
		case !a.inline:
			s.enqueue(a)
		case s.holder.IsGuest:
			// A guest leaves it to the loop's own worker.
			s.woken.Push(a)
		default:
			a.goAside()
		}
	}
	return true
}

// isRoutine is admit for the usual case, in which that has nothing to decide.
func (a *Actor) isRoutine() bool {
	s := a.scheduler
	return s.routine && s.untimed > 0 && a.record.fits(s.completions)
}

// admit reports whether the reactor is to run a, which is locked. If so, BeginRun must follow.
func (s *Scheduler) admit(a *Actor) bool {
	if !s.open || !s.holder.mayRun(a) || s.pool != nil && !s.affords(a) {
		return false
	}
	s.routine = !s.holder.IsGuest && (s.pool == nil || s.placed && s.blocks == 0)
	if s.untimed <= 0 {
		a.startTiming()
	}
	// The watchdog stops if it finds nothing running, so it must be able to see the actor before it is asked.
	s.holder.running = a
	s.watchdog.watch()
	return true
}

// BeginRun begins a run on the reactor, with no task due. The caller may deliver one message itself, and must then end the run.
func (a *Actor) BeginRun() {
	s := a.scheduler
	a.active, a.hasTurn, a.runner = true, true, s.holder.id
	s.holder.running = a
	s.untimed--
}

// affords reports whether a's callbacks are likely to be quick, and the reactor may count as the worker that runs them.
func (s *Scheduler) affords(a *Actor) bool {
	switch {
	case s.isWary():
		return false
	case a.inline:
		// It has promised not to block, so an overrun was most likely an interrupt, and its debt is not held against it.
		return a.record.isQuick(s.completions)
	case !a.record.fits(s.completions):
		return false
	}
	s.placed = s.placed || s.takePlace()
	return s.placed
}

// isWary pays a callback off the loop's debt, and reports whether that callback must keep off the loop.
func (s *Scheduler) isWary() bool {
	if s.blocks == 0 {
		return false
	}
	s.blocks--
	return s.blocks > allowedBlocks*callbacksPerBlock
}

// timed follows a timed run of the reactor's. Slow callbacks can afford the clock, and are all timed.
func (p *pass) timed(took time.Duration, isUsuallyQuick bool) {
	p.sawClock, p.untimed = true, 0
	if isUsuallyQuick {
		p.untimed = timeEvery - 1
	}
	if took > quickPass {
		p.routine = false
		p.blocks += int(callbacksPerBlock * min(took, longestBlock) / longestBlock)
	}
}

// TimeNext has the reactor's next run timed. It is for after a sleep, beside which the clock costs nothing. Reactor only.
func (s *Scheduler) TimeNext() { s.untimed = 0 }

// HasTimed reports whether the reactor has timed a run since the last call. Reactor only.
func (s *Scheduler) HasTimed() bool {
	timed := s.sawClock
	s.sawClock = false
	return timed
}

// lockOwn returns, locked, the actor whose callback the caller is running with the turn, or else nil.
func (s *Scheduler) lockOwn() *Actor {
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

// Borrow calls f as the reactor, if the caller is in a callback that the reactor runs, and reports whether it did.
// The caller must hold no actor's lock.
func (s *Scheduler) Borrow(f func()) bool {
	a := s.lockOwn()
	if a == nil {
		return false
	}
	a.BorrowLocked(f)
	a.Unlock()
	return true
}

// BorrowLocked is Borrow for a caller that has found, by IsTurnOf, that it is the reactor. It unlocks the actor meanwhile.
func (a *Actor) BorrowLocked(f func()) {
	// Nobody can take the turn while the actor does not have it.
	a.hasTurn = false
	timed := a.began != 0
	a.Unlock()
	if timed {
		a.scheduler.Excuse(f)
	} else {
		f()
	}
	a.Lock()
	a.hasTurn = true
}

// GiveUpTurn lets the loop go on without the caller, if that is in a callback that the reactor runs. It must hold no actor's lock.
func (s *Scheduler) GiveUpTurn() {
	a := s.lockOwn()
	if a == nil {
		return
	}
	defer a.Unlock()
	a.startTiming()
	s.takeTurnFrom(a)
}

// takeTurnFrom ends the pass in which a, which is locked, is running. The loop's next holder carries on where that stopped.
func (s *Scheduler) takeTurnFrom(a *Actor) {
	a.hasTurn, a.hasPlace, s.placed = false, s.placed, false
	if a.inline && a.hasPlace {
		// The place was taken for another actor's callback.
		a.hasPlace = false
		s.leavePlace()
	}
	if p, ok := a.behaviour.(*Spawner); ok {
		p.lostTurnLocked()
	}
	s.open, s.routine, s.holder = false, false, nil
	s.loop.GoOnWithout(a.runner)
}
