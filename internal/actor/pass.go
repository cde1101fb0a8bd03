package actor

import "github.com/rdmaloop/rdmaloop/internal/fifo"

// pass is the part of a Scheduler that belongs to the reactor. While the reactor is in a callback,
// another goroutine may touch it only under the lock of that callback's actor: see turn.go.
type pass struct {
	// woken holds the actors that the reactor has woken, and has yet to run or hand on.
	woken fifo.Queue[*Actor]
	// inPass is set between BeginPass and EndPass.
	inPass bool
	// reservedWorker is set while the reactor counts against the limit on workers. It reserves at
	// most once in a pass.
	reservedWorker bool
	// completions is the size of the pass, and so an estimate of how many callbacks it will run.
	completions int
	// routine is set once admit has let an actor into this pass, and has found that nothing but
	// their own histories could keep further actors out. isRoutine can then decide alone.
	routine bool
	// untimedRuns is how many more runs may go by before one is timed.
	untimedRuns int
	// hasTimed is set when a run has been timed, and cleared by HasTimed.
	hasTimed bool
	// loopDebt grows with the slow runs of all the loop's actors. It is counted in callbacks.
	loopDebt int

	// holder is the goroutine that makes the passes. Once the turn has been taken from it, holder
	// is nil until the next goroutine begins a pass.
	holder *Holder
}

// BeginPass lets the calling goroutine run callbacks until EndPass. The caller must hold the turn
// and be inside holder.MakePasses. completions is how many completions it is about to route.
func (s *Scheduler) BeginPass(holder *Holder, completions int) {
	s.inPass = true
	s.completions = max(completions, 1)
	if s.holder != holder {
		s.holder = holder
	}
}

// EndPass runs the actors that have been woken, or hands them to workers. It reports whether the
// caller still holds the turn.
func (s *Scheduler) EndPass() (hasTurn bool) {
	if s.Pending() && !s.runWoken() {
		return false
	}
	s.closePass()
	return true
}

func (s *Scheduler) closePass() {
	s.inPass = false
	s.routine = false
	s.holder.running = nil
	if s.reservedWorker {
		s.reservedWorker = false
		s.releaseWorker()
	}
}

// InPass reports whether a pass is under way, so that EndPass will follow. Reactor only.
func (s *Scheduler) InPass() bool { return s.inPass }

// Pending reports whether EndPass has actors to run. Reactor only.
func (s *Scheduler) Pending() bool { return s.woken.Len() > 0 || s.hasForReactor.Load() }

// Woken returns how many actors the reactor has woken and has yet to run. Reactor only.
func (s *Scheduler) Woken() int { return s.woken.Len() }

// Waiting reports whether another goroutine has woken an inline actor, whose run only the reactor
// can start. Any goroutine may call it.
func (s *Scheduler) Waiting() bool { return s.hasForReactor.Load() }

// runWoken gives each woken actor one run, or hands it on. An actor that is woken meanwhile waits
// for the next pass.
func (s *Scheduler) runWoken() (hasTurn bool) {
	if s.hasForReactor.Load() {
		s.takeWokenByOthers()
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
		case s.holder.IsWaiter:
			// A waiter leaves other inline actors to the loop's own worker.
			s.woken.Push(a)
		default:
			a.startOffLoop()
		}
	}
	return true
}

// takeWokenByOthers moves the inline actors that other goroutines have woken to the reactor's list.
func (s *Scheduler) takeWokenByOthers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasForReactor.Store(false)
	for s.forReactor.Len() > 0 {
		s.woken.Push(s.forReactor.Pop())
	}
}

// startOffLoop runs an inline actor that is too slow for the reactor on another goroutine, which
// does not count against the limit on workers. Reactor only.
func (a *Actor) startOffLoop() {
	if a.offLoopRun == nil {
		a.offLoopRun = a.runOnWorker
	}
	a.scheduler.Go(a.offLoopRun)
}
