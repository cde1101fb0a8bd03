package actor

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
)

// Job is what a Spawner starts.
type Job interface{ Run() }

// Spawner starts jobs that may block, and must not wait for one another. While their record is quick, the reactor runs
// them as one actor's callbacks. As soon as that is in doubt, each gets a goroutine of its own.
type Spawner struct {
	box Actor
	// The lock guards these. stray is set from when a job has cost its goroutine the turn until that job has ended.
	jobs  fifo.Queue[Job]
	stray bool
}

// NewSpawner returns a spawner that has no record yet. It needs no closing.
func NewSpawner(s *Scheduler) *Spawner {
	p := new(Spawner)
	p.box.Init(s, p, true)
	return p
}

// Go starts job. The caller must hold no actor's lock.
func (p *Spawner) Go(job Job) {
	s, queued := p.box.scheduler, false
	// With no workers, nothing would take the turn from a job that blocked.
	if s.pool != nil {
		s.Borrow(func() { queued = p.queue(job) })
	}
	if !queued {
		p.goAside(job)
	}
}

// queue reports whether the reactor will run job. Reactor only.
func (p *Spawner) queue(job Job) bool {
	a, s := &p.box, p.box.scheduler
	a.Lock()
	defer a.Unlock()
	if a.inCallback || s.isWary() || !a.record.fits(max(s.completions, p.jobs.Len()+1)) {
		return false
	}
	p.jobs.Push(job)
	a.WakeInPass()
	return true
}

// goAside gives job a goroutine, to which the reactor yields as it does to a worker.
func (p *Spawner) goAside(job Job) {
	p.box.scheduler.spawned.Store(true)
	go p.runAside(job)
}

// HasSpawned reports whether a job has been given a goroutine since the last call. Reactor only.
func (s *Scheduler) HasSpawned() bool { return s.spawned.Load() && s.spawned.Swap(false) }

// runAside runs job on its own goroutine, and adds to the record.
func (p *Spawner) runAside(job Job) {
	a, s := &p.box, p.box.scheduler
	began := s.now()
	job.Run()
	took := max(s.now()-began, 0)
	a.Lock()
	defer a.Unlock()
	a.record.debt--
	a.record.timed(took, 1)
}

// Deliver runs the jobs for as long as the caller holds the turn.
func (p *Spawner) Deliver() (more bool) {
	a := &p.box
	for a.hasTurn && p.jobs.Len() > 0 {
		job := p.jobs.Pop()
		a.BeginCallback()
		job.Run()
		a.EndCallback()
	}
	p.scatterLocked()
	if p.stray {
		p.stray = false
		a.scheduler.strays.Add(-1)
	}
	return false
}

// scatterLocked gives each job that waits a goroutine.
func (p *Spawner) scatterLocked() {
	for p.jobs.Len() > 0 {
		p.goAside(p.jobs.Pop())
	}
}

// lostTurnLocked keeps a job that has blocked from holding up those behind it, or the loop's end.
func (p *Spawner) lostTurnLocked() {
	p.scatterLocked()
	if !p.stray {
		p.stray = true
		p.box.scheduler.strays.Add(1)
	}
}

// scatterLeftovers starts the jobs that the loop's last pass has not reached.
func (s *Scheduler) scatterLeftovers() {
	s.takeWaiting()
	for s.woken.Len() > 0 {
		if p, ok := s.woken.Pop().behaviour.(*Spawner); ok {
			p.box.Lock()
			p.scatterLocked()
			p.box.Unlock()
		}
	}
}

// Crashed ends the program after a panic, as the job's own goroutine would have.
func (p *Spawner) Crashed(value any, stack []byte) {
	if value != nil {
		panic(fmt.Sprintf("%v\n\n%s", value, stack))
	}
}

func (p *Spawner) String() string { return "a job given to a Spawner" }
