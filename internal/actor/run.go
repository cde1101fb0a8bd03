package actor

import "github.com/rdmaloop/rdmaloop/internal/goroutine"

// This file has the steps of a run. An owner that is handed a message by the reactor delivers it on
// the spot like this:
//
//	a.Lock()
//	if a.IsReady() || a.Admit() {
//		a.BeginRun()
//		a.BeginCallback()
//		onMessage()
//		a.EndCallback()
//		// End with TryEndRun and Unlock if that succeeds, or else with EndRun or Run.
//	}
//
// If the actor is not admitted, the owner queues the message and calls WakeInPass. The scheduler
// later calls Run, on the reactor or on a worker.

// IsReady reports whether the reactor may run the actor at once, with no task due before the
// message. If so, BeginRun must follow. It is inlined and covers only the usual case, so where it
// reports false, Admit has the last word. Reactor only.
func (a *Actor) IsReady() bool { return a.hasNothingDue() && a.isRoutine() }

// Admit makes the full decision on whether the reactor may run the actor at once. If it reports
// true, BeginRun must follow. Reactor only.
func (a *Actor) Admit() bool { return a.hasNothingDue() && a.scheduler.admit(a) }

func (a *Actor) hasNothingDue() bool { return !a.active && a.imminent == nil }

// BeginRun begins a run on the reactor. The caller may deliver one message itself, and must then
// end the run.
func (a *Actor) BeginRun() {
	s := a.scheduler
	a.active = true
	a.hasTurn = true
	a.runner = s.holder.id
	s.holder.running = a
	s.untimedRuns--
}

// BeginCallback unlocks the actor, so that the caller can run user code.
func (a *Actor) BeginCallback() {
	a.inCallback = true
	a.Unlock()
}

// EndCallback locks the actor again after user code. The reactor may have lost the turn meanwhile,
// which HasTurn then shows.
func (a *Actor) EndCallback() {
	a.Lock()
	a.inCallback = false
	a.history.debt--
}

// InOwnCallback reports whether the calling goroutine is inside one of the actor's callbacks.
func (a *Actor) InOwnCallback() bool { return a.inCallback && a.runner == goroutine.Current() }

// HasTurn reports whether the goroutine that runs the actor holds the loop's turn. The answer holds
// until the actor is unlocked.
func (a *Actor) HasTurn() bool { return a.hasTurn }

// IsTurnOf reports whether caller is running the actor and holds the loop's turn. If so, it may use
// the reactor's state until it unlocks the actor.
func (a *Actor) IsTurnOf(caller goroutine.ID) bool { return a.hasTurn && a.runner == caller }

// TryEndRun ends the usual kind of run: one that was not timed, has kept the turn, and has left
// no task. It is inlined, and leaves the actor locked. For any other run it reports false and does
// nothing, so the caller must go on to EndRun or Run.
func (a *Actor) TryEndRun() bool {
	if a.timedFrom != 0 || !a.hasTurn || a.tasks.Len() > 0 {
		return false
	}
	a.active = false
	a.hasTurn = false
	a.runner = 0
	return true
}

// Run runs the tasks and callbacks that are due, up to RunBudget, ends the run and unlocks the
// actor. It reports whether the caller holds the loop's turn afterwards. A caller that has lost the
// turn must return without touching the reactor's state.
func (a *Actor) Run() (hasTurn bool) {
	if a.MayHaveTasks() {
		a.RunTasks(RunBudget)
	}
	more := a.behaviour.Deliver()
	return a.EndRun(more)
}

// MayHaveTasks reports whether a task is waiting or a timer is nearly due, so that RunTasks is
// worth a call. It reads no clock.
func (a *Actor) MayHaveTasks() bool { return a.tasks.Len() > 0 || a.imminent != nil }

// RunTasks runs up to limit of the tasks that are already waiting, including timers that are due,
// and returns how many it ran. Deliver may call it between two callbacks.
func (a *Actor) RunTasks(limit int) int {
	if timers := a.imminent; timers != nil {
		timers.schedule(timers.now())
	}
	count := min(a.tasks.Len(), limit)
	for range count {
		task := a.tasks.Pop()
		a.BeginCallback()
		task()
		a.EndCallback()
	}
	return count
}

// EndRun ends any run and unlocks the actor. If more is set, or tasks are waiting, another run
// follows. It reports whether the caller holds the loop's turn afterwards.
func (a *Actor) EndRun(more bool) (hasTurn bool) {
	more = more || a.tasks.Len() > 0
	hasTurn = a.hasTurn
	if a.timedFrom != 0 {
		a.scheduler.endTiming(a)
	}
	a.active = more
	a.hasTurn = false
	a.runner = 0
	if more || a.reservedWorker {
		a.scheduler.requeue(a, hasTurn)
	}
	a.Unlock()
	if !hasTurn {
		// No pass of this goroutine's follows, which would post what the callbacks have queued.
		a.scheduler.loop.Push()
	}
	return hasTurn
}

// requeue queues the actor's next run, if it has work left, and releases the reservation of a
// goroutine that lost the turn during the run. The actor is locked.
func (s *Scheduler) requeue(a *Actor, hasTurn bool) {
	switch {
	case !a.active:
	case hasTurn:
		s.woken.Push(a)
	case a.inline || a.reservedWorker:
		s.enqueue(a)
	default:
		// The caller is a worker that is about to look at the queue, so no other need be started.
		s.mu.Lock()
		s.forWorkers.Push(a)
		s.mu.Unlock()
	}
	if a.reservedWorker {
		a.reservedWorker = false
		s.releaseWorker()
	}
}
