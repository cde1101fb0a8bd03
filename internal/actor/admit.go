package actor

import "time"

// This file decides whether the reactor runs an actor itself, and times the runs on which that
// decision rests.
//
// A slow run adds to a debt, and each later callback pays off one unit. While the debt is too high,
// callbacks go to workers. Each actor has a debt of its own (history.go), and the loop has another
// for all its actors together.

const (
	// timeEvery bounds what the clock costs quick actors: only one of this many runs is timed. The
	// number is prime, so that connections which run in a fixed rotation are all sampled.
	timeEvery = 127

	// loopDebtPerBlock is what a run that blocks the reactor adds to the loop's debt, in callbacks.
	// A run that is only slow adds a share of that, in proportion to its length.
	loopDebtPerBlock = 4096
	// allowedLoopDebt is the debt of four blocked runs in close succession. While the loop owes
	// more, every callback goes to a worker. The actors' own debts could not bound the harm of
	// thousands of actors that each block once.
	allowedLoopDebt = 4 * loopDebtPerBlock
)

// isRoutine reports whether admit would let the actor in without changing anything. It is the fast
// path, and must stay small enough to be inlined.
func (a *Actor) isRoutine() bool {
	s := a.scheduler
	return s.routine && s.untimedRuns > 0 && a.history.fits(s.completions)
}

// admit reports whether the reactor is to run the actor, which is locked. If so, BeginRun must
// follow.
func (s *Scheduler) admit(a *Actor) bool {
	if !s.inPass || !s.holder.mayRun(a) {
		return false
	}
	// A loop that has no workers runs every callback itself, whatever that costs.
	hasWorkers := s.pool != nil
	if hasWorkers && !s.affords(a) {
		return false
	}
	onlyHistoryMatters := !hasWorkers || (s.reservedWorker && s.loopDebt == 0)
	s.routine = !s.holder.IsWaiter && onlyHistoryMatters
	if s.untimedRuns <= 0 {
		a.startTiming()
	}
	// The watchdog stops if it finds nothing running, so it must be able to see the actor before it
	// is told to watch.
	s.holder.running = a
	s.watchdog.watch()
	return true
}

// affords reports whether the actor's callbacks are likely to be quick, and whether the limit on
// workers allows one more to run. It counts the reactor as a worker where the actor needs one.
func (s *Scheduler) affords(a *Actor) bool {
	if !s.payLoopDebt() {
		return false
	}
	if a.inline {
		// An inline actor has promised not to block. A slow run was most likely an interrupt, so
		// its debt is not held against it.
		return a.history.isQuick(s.completions)
	}
	if !a.history.fits(s.completions) {
		return false
	}
	if !s.reservedWorker {
		s.reservedWorker = s.reserveWorker()
	}
	return s.reservedWorker
}

// payLoopDebt takes one callback off the loop's debt, and reports whether what is left allows that
// callback to run on the reactor.
func (s *Scheduler) payLoopDebt() (allowed bool) {
	if s.loopDebt == 0 {
		return true
	}
	s.loopDebt--
	return s.loopDebt <= allowedLoopDebt
}

// startTiming has the rest of the present run timed, unless it is being timed already.
func (a *Actor) startTiming() {
	if a.timedFrom == 0 {
		a.timedFrom = a.scheduler.now()
		a.debtBefore = a.history.debt
	}
}

// endTiming adds the run that is ending to the actor's history and, if the reactor made the run, to
// the loop's debt.
func (s *Scheduler) endTiming(a *Actor) {
	took := max(s.now()-a.timedFrom, 0)
	a.timedFrom = 0
	callbacks := a.debtBefore - a.history.debt
	a.history.noteRun(took, callbacks)
	if a.hasTurn {
		// The actor counts as usually quick if all the runs up to the next timed run would fit in
		// one pass.
		s.noteTimedRun(took, a.history.fits(timeEvery))
	}
}

// noteTimedRun chooses the next run to time, and charges the loop for a slow one. Beside a slow
// callback the clock costs little, so the run that follows a slow actor's run is timed too.
func (p *pass) noteTimedRun(took time.Duration, isUsuallyQuick bool) {
	p.hasTimed = true
	p.untimedRuns = 0
	if isUsuallyQuick {
		p.untimedRuns = timeEvery - 1
	}
	if took > passBudget {
		p.routine = false
		p.loopDebt += int(loopDebtPerBlock * min(took, longestBlock) / longestBlock)
	}
}

// TimeNext has the reactor's next run timed. The reactor calls it after a sleep, beside which the
// clock costs nothing. Reactor only.
func (s *Scheduler) TimeNext() { s.untimedRuns = 0 }

// HasTimed reports whether the reactor has timed a run since the last call. Reactor only.
func (s *Scheduler) HasTimed() bool {
	timed := s.hasTimed
	s.hasTimed = false
	return timed
}

// Untimed calls post with the clock of runs stopped. It is for the loop's work that is done on a
// goroutine which may be in a callback: a doorbell or the wake-up of a thread can take far longer
// than the callback itself, and must not make that look slow. Any goroutine may call it.
func (s *Scheduler) Untimed(post func()) {
	if s.pool == nil {
		post()
		return
	}
	began := time.Since(s.epoch)
	post()
	s.untimedNanos.Add(int64(time.Since(s.epoch) - began))
}

// now reads the clock by which runs are timed. It never returns 0, which marks an untimed run.
func (s *Scheduler) now() time.Duration {
	return max(time.Since(s.epoch)-time.Duration(s.untimedNanos.Load()), 1)
}
