package actor

import (
	"fmt"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/panjf2000/ants/v2"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
)

// Scheduler is a loop's run queue. Workers drain it or, inline, the reactor does.
type Scheduler struct {
	// Batch is the actors that the reactor has woken since its last Dispatch. It and running belong to the reactor.
	Batch    fifo.Queue[*Actor]
	running  *Actor
	watchdog *watchdog
	wake     func()

	pool  *ants.Pool
	work  func()
	limit int

	// Workers hammer what follows; keep it off the reactor's cache line.
	_       [64]byte
	mu      sync.Mutex
	queue   fifo.Queue[*Actor]
	workers int
	// starting is set while a worker has been asked for and has not yet looked
	// at the queue. It will ask for the next, so one at a time is enough to
	// keep an actor from waiting behind a blocked one.
	starting atomic.Bool
	// waiting tells an inline reactor, without the lock, that queue has something.
	waiting atomic.Bool
}

// NewPooled makes a scheduler that runs up to workers callbacks at once.
func NewPooled(workers int) (*Scheduler, error) {
	// The limit is kept here. In ants it would refuse a Submit while a worker that has finished is still
	// on its way back. A callback's panic never reaches ants, so one that does is a fault of the library.
	pool, err := ants.NewPool(-1, ants.WithPanicHandler(func(value any) { panic(value) }))
	if err != nil {
		return nil, fmt.Errorf("start worker pool: %w", err)
	}
	s := &Scheduler{pool: pool, limit: workers}
	s.work = s.drain
	return s, nil
}

// NewInline makes a scheduler whose callbacks run inside Dispatch. It calls
// wake when another goroutine gives it work, and logs callbacks that block.
func NewInline(wake func(), log *zap.Logger) *Scheduler {
	return &Scheduler{wake: wake, watchdog: newWatchdog(log)}
}

func (s *Scheduler) enqueue(a *Actor) {
	s.mu.Lock()
	s.queue.Push(a)
	if s.pool != nil {
		s.unlockAndHire()
		return
	}
	s.waiting.Store(true)
	s.mu.Unlock()
	s.wake()
}

func (s *Scheduler) unlockAndHire() {
	hire := !s.starting.Load() && s.workers < s.limit && s.queue.Len() > 0
	if hire {
		s.starting.Store(true)
		s.workers++
	}
	s.mu.Unlock()
	if hire {
		s.Go(s.work)
	}
}

// Go runs f on a worker of a pooled scheduler, without counting it against the limit.
func (s *Scheduler) Go(f func()) {
	// Submit fails only after Close, for an actor that outlived its loop.
	if s.pool.Submit(f) != nil {
		go f()
	}
}

func (s *Scheduler) drain() {
	var current *Actor
	defer func() {
		if current != nil {
			current.behaviour.Crashed(recover(), debug.Stack())
			s.Retire(current)
		}
	}()

	s.mu.Lock()
	s.starting.Store(false)
	for s.queue.Len() > 0 {
		current = s.queue.Pop()
		s.unlockAndHire()
		more := current.turn()
		s.mu.Lock()
		if more {
			s.queue.Push(current)
		}
		current = nil
	}
	s.workers--
	s.mu.Unlock()
}

// Enlist counts the reactor of a pooled scheduler as a worker, so that it may Run what it has woken,
// until it calls Retire. It reports false if that would pass the limit, or overtake another actor.
func (s *Scheduler) Enlist() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.workers >= s.limit || s.queue.Len() > 0 {
		return false
	}
	s.workers++
	return true
}

// Run gives a one turn, and reports whether it needs another.
func (s *Scheduler) Run(a *Actor) (more bool) {
	crashed := true
	defer func() {
		if crashed {
			more = true
			a.behaviour.Crashed(recover(), debug.Stack())
		}
	}()
	more, crashed = a.turn(), false
	return more
}

// Retire gives up the caller's place among the workers. unfinished, unless it is nil, needs another turn.
func (s *Scheduler) Retire(unfinished *Actor) {
	s.mu.Lock()
	s.workers--
	if unfinished != nil {
		s.queue.Push(unfinished)
	}
	s.unlockAndHire()
}

// Dispatch starts the actors that were woken in a batch. Only the reactor calls
// it. Inline, a callback can end the calling goroutine, so the caller must defer Rescue.
func (s *Scheduler) Dispatch() {
	if s.pool == nil {
		s.runInline()
		return
	}
	if s.Batch.Len() == 0 {
		return
	}
	s.mu.Lock()
	for s.Batch.Len() > 0 {
		s.queue.Push(s.Batch.Pop())
	}
	s.unlockAndHire()
}

// Starting reports whether a worker has been readied and has yet to run.
func (s *Scheduler) Starting() bool { return s.starting.Load() }

// Pending reports whether Dispatch has work. Only the reactor calls it.
func (s *Scheduler) Pending() bool { return s.Batch.Len() > 0 || s.waiting.Load() }

func (s *Scheduler) runInline() {
	if s.waiting.Load() {
		s.mu.Lock()
		s.waiting.Store(false)
		for s.queue.Len() > 0 {
			s.Batch.Push(s.queue.Pop())
		}
		s.mu.Unlock()
	}
	n := s.Batch.Len()
	for range n {
		a := s.Batch.Pop()
		s.running = a
		s.watchdog.enter(a)
		if a.turn() {
			s.Batch.Push(a)
		}
	}
	if n > 0 {
		s.running = nil
		s.watchdog.leave()
	}
}

// InCallback reports whether an inline callback is, or was, on the reactor's stack.
func (s *Scheduler) InCallback() bool { return s.running != nil }

// Rescue tells the actor whose inline callback ended the reactor's goroutine.
func (s *Scheduler) Rescue(value any) {
	a := s.running
	s.running = nil
	s.watchdog.leave()
	a.behaviour.Crashed(value, debug.Stack())
	s.Batch.Push(a)
}

// Load returns how many actors wait for a worker, and how many workers are busy.
func (s *Scheduler) Load() (backlog, workers int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.queue.Len(), s.workers
}

// Close ends the workers, which must have nothing left to run. It must not be called from one.
func (s *Scheduler) Close() {
	if s.pool == nil {
		s.watchdog.stop()
		return
	}
	// The pool's own ways to wait for its goroutines spin.
	s.pool.Release()
	for running := true; running; running = s.pool.Running() > 0 {
		time.Sleep(50 * time.Microsecond)
	}
}
