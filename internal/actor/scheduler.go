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

const (
	// unlimitedPool is the size of an ants pool that never refuses a task.
	unlimitedPool = -1
	// closePollEvery is how often Close looks whether the pool's goroutines have ended.
	closePollEvery = 50 * time.Microsecond
)

// Loop is what a scheduler needs of its reactor. Any goroutine may call these methods.
type Loop interface {
	// Wake makes sure that the reactor makes another pass.
	Wake()
	// Push has the work that a run has queued posted. The caller holds no actor's lock.
	Push()
	// GoOnWithout passes on the turn, which has just been taken from the given goroutine.
	GoOnWithout(goroutine.ID)
}

// Scheduler decides where a loop's callbacks run: on the reactor, or else on a worker.
//
// The fields of pass belong to the reactor. New sets the fields from loop to maxWorkers, which any
// goroutine may then read. The two queues are guarded by mu, and any goroutine may use the atomics.
type Scheduler struct {
	pass

	loop Loop
	// epoch is the zero of the clock by which runs are timed.
	epoch    time.Time
	watchdog watchdog
	// pool is nil if the loop has no workers, so that all callbacks run on the reactor.
	pool *ants.Pool
	// workerFunc is the method value of work. It is kept so that starting a worker allocates
	// nothing.
	workerFunc func()
	maxWorkers int32

	// Workers write the rest all the time, so the padding keeps it off the reactor's cache line.
	_  [64]byte
	mu sync.Mutex
	// forWorkers holds the actors that wait for a worker.
	forWorkers fifo.Queue[*Actor]
	// forReactor holds the inline actors that goroutines other than the reactor have woken.
	forReactor fifo.Queue[*Actor]
	// workers counts the goroutines that may be in a callback, including the reactor.
	workers atomic.Int32
	// starting is set while a worker has been started and has not yet looked at the queue. That
	// worker starts another before it runs an actor, so starting one worker at a time is enough to
	// keep an actor from waiting behind a blocked one.
	starting atomic.Bool
	// hasForReactor tells the reactor, without the lock, that forReactor is not empty.
	hasForReactor atomic.Bool
	// untimedNanos is the total time spent in Untimed, which the clock of runs leaves out.
	untimedNanos atomic.Int64
	// detachedJobs counts the Spawner jobs that have lost the turn and are still running. Each may
	// hold one of the pool's goroutines, for which Close does not wait.
	detachedJobs atomic.Int32
	// spawned is set when a Spawner gives a job a goroutine, and cleared by HasSpawned.
	spawned atomic.Bool
}

// New makes a scheduler that runs up to workers callbacks at once. If workers is 0, all callbacks
// run on the reactor, and those that block it are logged.
func New(loop Loop, workers int, log *zap.Logger) (*Scheduler, error) {
	s := &Scheduler{loop: loop, epoch: time.Now(), maxWorkers: int32(workers)}
	s.workerFunc = s.work
	if workers > 0 {
		// A callback's panic never reaches ants, so a panic that does is a fault of the library.
		repanic := ants.WithPanicHandler(func(value any) { panic(value) })
		// The scheduler keeps the limit itself. A limited pool would refuse a Submit while a worker
		// that has finished is still on its way back.
		pool, err := ants.NewPool(unlimitedPool, repanic)
		if err != nil {
			return nil, fmt.Errorf("start worker pool: %w", err)
		}
		s.pool = pool
	}
	s.watchdog.init(s, log)
	return s, nil
}

// Load returns how many actors wait to run, and how many workers are busy. Any goroutine may call
// it.
func (s *Scheduler) Load() (backlog, workers int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.forWorkers.Len() + s.forReactor.Len(), int(s.workers.Load())
}

// Close ends the workers and waits for them, so it must not be called from one. Nothing may be left
// to run except a Spawner's jobs. Reactor only.
func (s *Scheduler) Close() {
	s.watchdog.stop()
	s.spawnLeftoverJobs()
	if s.pool == nil {
		return
	}
	// The pool's own ways of waiting for its goroutines spin, so this sleeps instead.
	s.pool.Release()
	for {
		time.Sleep(closePollEvery)
		if s.pool.Running() <= int(s.detachedJobs.Load()) {
			return
		}
	}
}
