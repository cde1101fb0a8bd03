package actor

import (
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
)

// Job is work that a Spawner starts.
type Job interface{ Run() }

// waitedBy returns the time that a loop.WaitingJob has spent waiting for its loop, or else 0.
func waitedBy(job Job) time.Duration {
	if waiting, ok := job.(interface{ Waited() time.Duration }); ok {
		return waiting.Waited()
	}
	return 0
}

// Spawner starts jobs that may block, and that must not wait for one another. While the jobs have
// been quick, the reactor runs them as the callbacks of one actor. As soon as that is in doubt,
// each job gets a goroutine of its own.
//
// The actor's lock guards jobs and detached.
type Spawner struct {
	actor Actor
	// jobs holds the jobs that wait for the reactor.
	jobs fifo.Queue[Job]
	// detached is set from when a job has cost its goroutine the turn until that job has ended.
	detached bool
}

// NewSpawner returns a spawner that has no history yet. It needs no closing.
func NewSpawner(scheduler *Scheduler) *Spawner {
	spawner := new(Spawner)
	const inline = true
	spawner.actor.Init(scheduler, spawner, inline)
	return spawner
}

// Go starts job. Any goroutine may call it, but must hold no actor's lock.
func (sp *Spawner) Go(job Job) {
	s := sp.actor.scheduler
	queued := false
	// On a loop with no workers, nothing would take the turn from a job that blocked.
	if s.pool != nil {
		s.WithTurn(func() { queued = sp.tryQueue(job) })
	}
	if !queued {
		sp.spawn(job)
	}
}

// tryQueue queues job for the end of the pass, and reports false if the reactor cannot afford to
// run it. Reactor only.
func (sp *Spawner) tryQueue(job Job) bool {
	a := &sp.actor
	s := a.scheduler
	a.Lock()
	defer a.Unlock()
	if a.inCallback {
		// Another job is running, and the new job must not wait for it.
		return false
	}
	if !s.payLoopDebt() {
		return false
	}
	if !a.history.fits(max(s.completions, sp.jobs.Len()+1)) {
		return false
	}
	sp.jobs.Push(job)
	a.WakeInPass()
	return true
}

// Deliver runs the queued jobs for as long as the caller holds the turn, and gives goroutines to
// any that are left. It implements Behaviour.
func (sp *Spawner) Deliver() (more bool) {
	a := &sp.actor
	for a.hasTurn && sp.jobs.Len() > 0 {
		job := sp.jobs.Pop()
		a.BeginCallback()
		job.Run()
		a.EndCallback()
		if !a.hasTurn && a.timedFrom != 0 {
			// The job has given the turn up, or lost it, and its waits have held up nobody since.
			a.timedFrom += waitedBy(job)
		}
	}
	sp.spawnQueuedLocked()
	if sp.detached {
		sp.detached = false
		a.scheduler.detachedJobs.Add(-1)
	}
	return false
}

// BetweenPasses calls f as the reactor, outside any pass, if the caller is a job that the reactor
// runs and nothing else is due in its pass. f may then make passes of its own, as a waiter that
// runs no callbacks. Any goroutine may call it, but must hold no actor's lock.
//
// Only a job qualifies, because it runs once its pass has routed all completions.
func (s *Scheduler) BetweenPasses(f func()) {
	a := s.lockCallersActor()
	if a == nil {
		return
	}
	defer a.Unlock()
	spawner, isJob := a.behaviour.(*Spawner)
	if !isJob || spawner.jobs.Len() > 0 || s.Pending() {
		return
	}
	a.WithTurnLocked(func() {
		holder := s.holder
		completions := s.completions
		s.closePass()
		f()
		s.BeginPass(holder, completions)
		holder.running = a
		// The watchdog may have stopped meanwhile, since it found no callback running.
		s.watchdog.watch()
	})
}

// lostTurnLocked is called when the turn is taken from a job. It keeps that job from holding up the
// jobs behind it, or the end of the loop.
func (sp *Spawner) lostTurnLocked() {
	sp.spawnQueuedLocked()
	if !sp.detached {
		sp.detached = true
		sp.actor.scheduler.detachedJobs.Add(1)
	}
}

// spawnLeftoverJobs starts the jobs that the loop's last pass has not reached. Reactor only.
func (s *Scheduler) spawnLeftoverJobs() {
	s.takeWokenByOthers()
	for s.woken.Len() > 0 {
		a := s.woken.Pop()
		if spawner, ok := a.behaviour.(*Spawner); ok {
			a.Lock()
			spawner.spawnQueuedLocked()
			a.Unlock()
		}
	}
}

func (sp *Spawner) spawnQueuedLocked() {
	for sp.jobs.Len() > 0 {
		sp.spawn(sp.jobs.Pop())
	}
}

// spawn gives job a goroutine of its own.
func (sp *Spawner) spawn(job Job) {
	sp.actor.scheduler.spawned.Store(true)
	go sp.runSpawned(job)
}

// HasSpawned reports whether a job has been given a goroutine since the last call. The reactor then
// yields to that goroutine, as it does to a new worker. Reactor only.
func (s *Scheduler) HasSpawned() bool { return s.spawned.Load() && s.spawned.Swap(false) }

// runSpawned runs job on its own goroutine. It adds the job to the history, so that quick jobs come
// back to the reactor.
func (sp *Spawner) runSpawned(job Job) {
	a := &sp.actor
	s := a.scheduler
	began := s.now()
	job.Run()
	took := max(s.now()-began-waitedBy(job), 0)
	a.Lock()
	defer a.Unlock()
	a.history.debt--
	a.history.noteRun(took, 1)
}

// Crashed ends the program after a job's panic, as a goroutine of the job's own would have. It
// implements Behaviour.
func (sp *Spawner) Crashed(value any, stack []byte) {
	if value != nil {
		panic(fmt.Sprintf("%v\n\n%s", value, stack))
	}
}

// String names the spawner's jobs in logs.
func (sp *Spawner) String() string { return "a job given to a Spawner" }
