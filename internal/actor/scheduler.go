package actor

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/panjf2000/ants/v2"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// Loop is the reactor, as its scheduler needs it. Any goroutine may call these.
type Loop interface {
	// Wake makes sure that the reactor makes another pass.
	Wake()
	// Push has the work that a run has queued posted. The caller holds no actor's lock.
	Push()
	// GoOnWithout passes on the turn, which has just been taken from that goroutine.
	GoOnWithout(goroutine.ID)
}

// Scheduler decides where a loop's callbacks run: on the goroutine that holds the loop's turn (pass.go), or else on a worker.
type Scheduler struct {
	pass
	loop     Loop
	born     time.Time
	watchdog watchdog

	// pool is nil if all callbacks run on the loop.
	pool  *ants.Pool
	work  func()
	limit int32

	// Workers hammer what follows; keep it off the reactor's cache line.
	_  [64]byte
	mu sync.Mutex
	// queue is the actors that wait for a worker, and forLoop those that wait for the reactor.
	queue, forLoop fifo.Queue[*Actor]
	// workers counts the goroutines that may be in a callback, the reactor among them.
	workers atomic.Int32
	// starting is set while a worker has been asked for and has not yet looked
	// at the queue. It will ask for the next, so one at a time is enough to
	// keep an actor from waiting behind a blocked one.
	starting atomic.Bool
	// waiting tells the reactor, without the lock, that forLoop has something.
	waiting atomic.Bool
	// excused is the time that callbacks have spent in posting for the loop, which is not held against them.
	excused atomic.Int64
	// strays counts the pool's goroutines that a Spawner's jobs have taken from the loop.
	strays atomic.Int32
	// spawned is set when a job gets a goroutine of its own.
	spawned atomic.Bool
}

// New makes a scheduler that runs up to workers callbacks at once. With none, all run on the loop, and those that block are logged.
func New(loop Loop, workers int, log *zap.Logger) (*Scheduler, error) {
	s := &Scheduler{loop: loop, born: time.Now(), limit: int32(workers)}
	s.work = s.drain
	if workers > 0 {
		// The limit is kept here. In ants it would refuse a Submit while a worker that has finished is still
		// on its way back. A callback's panic never reaches ants, so one that does is a fault of the library.
		pool, err := ants.NewPool(-1, ants.WithPanicHandler(func(value any) { panic(value) }))
		if err != nil {
			return nil, fmt.Errorf("start worker pool: %w", err)
		}
		s.pool = pool
	}
	s.watchdog.init(s, log)
	return s, nil
}

// now is the clock by which runs are timed. It is never 0.
func (s *Scheduler) now() time.Duration {
	return max(time.Since(s.born)-time.Duration(s.excused.Load()), 1)
}

// Excuse calls post, which does the loop's work on a goroutine that may be in a callback.
// A doorbell or a thread's wake-up can take far longer than the callback itself.
func (s *Scheduler) Excuse(post func()) {
	if s.pool == nil {
		post()
		return
	}
	began := time.Since(s.born)
	post()
	s.excused.Add(int64(time.Since(s.born) - began))
}

// judge ends the timing of a's run.
func (s *Scheduler) judge(a *Actor) {
	took := max(s.now()-a.began, 0)
	a.began = 0
	a.record.timed(took, a.debtThen-a.record.debt)
	if a.hasTurn {
		s.timed(took, a.record.fits(timeEvery))
	}
}

func (s *Scheduler) enqueue(a *Actor) {
	s.mu.Lock()
	if !a.inline {
		s.queue.Push(a)
		s.unlockAndHire()
		return
	}
	s.forLoop.Push(a)
	s.waiting.Store(true)
	s.mu.Unlock()
	s.loop.Wake()
}

// putBack follows a run that has left work over, or whose goroutine has lost the turn.
func (s *Scheduler) putBack(a *Actor, hasTurn bool) {
	switch {
	case !a.active:
	case hasTurn:
		s.woken.Push(a)
	case a.inline || a.hasPlace:
		s.enqueue(a)
	default:
		// The calling worker is about to look at the queue, so no other need be hired.
		s.mu.Lock()
		s.queue.Push(a)
		s.mu.Unlock()
	}
	if a.hasPlace {
		a.hasPlace = false
		s.leavePlace()
	}
}

// takePlace counts the caller as a worker, unless that would pass the limit.
func (s *Scheduler) takePlace() bool {
	for {
		busy := s.workers.Load()
		if busy >= s.limit {
			return false
		}
		if s.workers.CompareAndSwap(busy, busy+1) {
			return true
		}
	}
}

// leavePlace undoes takePlace, and hires a worker for the actors that the limit has held back.
func (s *Scheduler) leavePlace() {
	if s.workers.Add(-1) == s.limit-1 {
		s.mu.Lock()
		s.unlockAndHire()
	}
}

func (s *Scheduler) unlockAndHire() {
	hire := !s.starting.Load() && s.queue.Len() > 0 && s.takePlace()
	if hire {
		s.starting.Store(true)
	}
	s.mu.Unlock()
	if hire {
		s.Go(s.work)
	}
}

// Go runs f on a worker, without counting it against the limit, or with no pool on a new goroutine.
func (s *Scheduler) Go(f func()) {
	// Submit fails only after Close, for an actor that outlived its loop.
	if s.pool == nil || s.pool.Submit(f) != nil {
		go f()
	}
}

// drain is a worker's life. It ends when the queue is empty, or when a callback calls runtime.Goexit.
func (s *Scheduler) drain() {
	defer func() {
		s.mu.Lock()
		s.workers.Add(-1)
		s.unlockAndHire()
	}()
	s.mu.Lock()
	s.starting.Store(false)
	for s.queue.Len() > 0 {
		a := s.queue.Pop()
		s.unlockAndHire()
		a.runOnWorker()
		s.mu.Lock()
	}
	s.mu.Unlock()
}

// Starting reports whether a worker has been readied and has yet to run.
func (s *Scheduler) Starting() bool { return s.starting.Load() }

// Load returns how many actors wait to run, and how many workers are busy.
func (s *Scheduler) Load() (backlog, workers int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.queue.Len() + s.forLoop.Len(), int(s.workers.Load())
}

// Close ends the workers, which must have nothing left to run but a Spawner's jobs. It must not be called from one. Reactor only.
func (s *Scheduler) Close() {
	s.watchdog.stop()
	s.scatterLeftovers()
	if s.pool == nil {
		return
	}
	// The pool's own ways to wait for its goroutines spin.
	s.pool.Release()
	for running := true; running; running = s.pool.Running() > int(s.strays.Load()) {
		time.Sleep(50 * time.Microsecond)
	}
}
