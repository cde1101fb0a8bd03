package actor

import "github.com/rdmaloop/rdmaloop/internal/goroutine"

// This file has the runs that the reactor does not make itself. Any goroutine may call its
// functions.

// enqueue queues a run of the actor: for a worker or, if the actor is inline, for the reactor.
func (s *Scheduler) enqueue(a *Actor) {
	s.mu.Lock()
	if !a.inline {
		s.forWorkers.Push(a)
		s.unlockAndStartWorker()
		return
	}
	s.forReactor.Push(a)
	s.hasForReactor.Store(true)
	s.mu.Unlock()
	s.loop.Wake()
}

// unlockAndStartWorker unlocks s.mu. It then starts a worker if an actor waits for one, no worker
// is already starting, and the limit allows another.
func (s *Scheduler) unlockAndStartWorker() {
	needed := !s.starting.Load() && s.forWorkers.Len() > 0
	if !needed || !s.reserveWorker() {
		s.mu.Unlock()
		return
	}
	s.starting.Store(true)
	s.mu.Unlock()
	s.Go(s.workerFunc)
}

// Starting reports whether a worker has been started and has yet to run. Any goroutine may call it.
func (s *Scheduler) Starting() bool { return s.starting.Load() }

// reserveWorker counts one more worker, and reports false if that would pass the limit.
func (s *Scheduler) reserveWorker() bool {
	for {
		busy := s.workers.Load()
		if busy >= s.maxWorkers {
			return false
		}
		if s.workers.CompareAndSwap(busy, busy+1) {
			return true
		}
	}
}

// releaseWorker undoes reserveWorker, and starts a worker for any actors that the limit held back.
func (s *Scheduler) releaseWorker() {
	busy := s.workers.Add(-1)
	wasAtLimit := busy == s.maxWorkers-1
	if wasAtLimit {
		s.mu.Lock()
		s.unlockAndStartWorker()
	}
}

// Go runs f on a goroutine of the pool, or on a new one if there is no pool. That goroutine does
// not count against the limit on workers. Any goroutine may call it.
func (s *Scheduler) Go(f func()) {
	// Submit fails only after Close, for an actor that has outlived its loop.
	if s.pool == nil || s.pool.Submit(f) != nil {
		go f()
	}
}

// work is the body of a worker. It ends when the queue is empty, or when a callback calls
// runtime.Goexit.
func (s *Scheduler) work() {
	defer func() {
		s.mu.Lock()
		s.workers.Add(-1)
		s.unlockAndStartWorker()
	}()
	s.mu.Lock()
	s.starting.Store(false)
	for s.forWorkers.Len() > 0 {
		a := s.forWorkers.Pop()
		s.unlockAndStartWorker()
		a.runOnWorker()
		s.mu.Lock()
	}
	s.mu.Unlock()
}

// runOnWorker locks the actor and makes one timed run, on a goroutine that does not hold the turn.
func (a *Actor) runOnWorker() {
	returned := false
	defer func() {
		if !returned {
			endCrashedRun(a, recover())
		}
	}()
	a.Lock()
	a.runner = goroutine.Current()
	a.startTiming()
	a.Run()
	returned = true
}
