package reactor

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// sleep frees the turn until a descriptor is ready or the worker is woken. It then takes the turn
// back, and serves the descriptors that are ready. It reports false if it served none, because
// other work came first. Only the worker calls it.
func (r *Reactor) sleep() bool {
	r.periodic.epolls = 0
	r.idle.spin.active = false
	began := r.now()
	if !starved() {
		r.yieldIfDue(began)
	}
	standsBy := starved()
	if !r.settle() {
		return false
	}
	// The next afterPass yields to a worker that is starting, except in a process that is starved
	// of CPU (standby.go).
	mustYield := r.Scheduler.Starting() && !standsBy
	if mustYield || r.stopping {
		return false
	}
	r.watchForStarvation()
	r.sleeper.setStandsBy(standsBy)
	r.chooseParkingOrBlocking(began)
	r.early.bySenders = 0

	r.turn.release()
	// Goroutines that queued work while the turn was held have woken nobody.
	if r.hasQueued() && r.turn.take() {
		return false
	}
	var ready []sys.Ready
	if standsBy {
		ready = r.standBy()
	} else {
		ready = r.sleeper.sleep()
	}
	r.turn.takeForWorker(r.wakeWaiter)

	// A waiter that lost the turn in a callback may have left CQs armed behind an unwatched
	// channel.
	r.Queues.WatchChannels()
	r.serve(ready)
	now := r.now()
	if r.sleeper.parks() || standsBy {
		// These two ways of sleeping give up the P, as a yield does.
		r.periodic.lastYield = now
	}
	if len(ready) == 0 {
		return false
	}
	r.periodic.lastEpoll = now
	r.periodic.sinceClock = 0
	r.idle.noteSleep(now - began)
	r.Scheduler.TimeNext()
	return true
}

// chooseParkingOrBlocking sets the way of sleeping that the idle policy wants. It tells the policy
// how long a return to parking took.
func (r *Reactor) chooseParkingOrBlocking(now time.Duration) {
	parks := r.sleeper.parks()
	wantsToBlock := r.idle.wantsToBlock(now)
	switch {
	case parks && wantsToBlock:
		r.sleeper.switchToBlocking()
	case !parks && !wantsToBlock:
		began := r.now()
		r.sleeper.switchToParking()
		r.idle.noteReturnToParking(began, r.now())
	}
}

// sleeper is the loop's epoll set, with the worker's two usual ways of waiting for it:
//
//   - Parking, in Go's poller, frees the P for the goroutines that the reactor has readied.
//   - Blocking, in epoll_wait, spares each wake-up two system calls, and wakes no other thread
//     where Go's poller wakes two.
//
// The fields set, wakeFD and standbyWake never change after open. Only the reactor changes the
// other fields, under mu, so it may read them without the lock. Other goroutines read them under
// mu.
type sleeper struct {
	set *sys.Set

	mu sync.Mutex
	// parking is the set's registration in Go's poller. It is nil while the worker sleeps by
	// blocking, because each event would otherwise wake that poller too.
	parking *sys.Epoll
	// wakeFD is in the set, and wakes a worker or a waiter that is blocked.
	wakeFD sys.EventFD
	closed bool
	// standsBy is set while the worker sleeps on standbyWake instead of the set: see standby.go.
	standsBy    bool
	standbyWake chan struct{}
}

// open makes the set, ready for parking. The caller must add wakeFD to it.
func (s *sleeper) open() (err error) {
	s.set, err = sys.NewSet()
	if err != nil {
		return err
	}
	s.parking, err = s.set.InPoller()
	if err != nil {
		return errors.Join(err, s.set.Close())
	}
	s.wakeFD, err = sys.NewEventFD()
	if err != nil {
		return errors.Join(err, s.parking.Close(), s.set.Close())
	}
	s.standbyWake = make(chan struct{}, 1)
	return nil
}

// sleep waits for the set, and returns the descriptors that are ready. After a call of wake there
// may be none.
func (s *sleeper) sleep() []sys.Ready {
	if s.parking == nil {
		return s.set.Block()
	}
	ready, err := s.parking.Wait()
	if err != nil {
		// wake has set a deadline in the past, which would end the next sleep too.
		_ = s.parking.SetDeadline(time.Time{})
	}
	return ready
}

// wake ends the worker's present sleep, or else its next one. Any goroutine may call it.
func (s *sleeper) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
	case s.standsBy:
		select {
		case s.standbyWake <- struct{}{}:
		default:
		}
	case s.parking == nil:
		s.wakeFD.Raise()
	default:
		// A deadline in the past readies the worker with no system call, even when every P is busy
		// and none is in Go's poller.
		_ = s.parking.SetDeadline(time.Unix(1, 0))
	}
}

// raiseWakeFD wakes whoever is waiting for wakeFD. Any goroutine may call it.
func (s *sleeper) raiseWakeFD() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.wakeFD.Raise()
	}
}

// parks reports whether the set is in Go's poller. Reactor only.
func (s *sleeper) parks() bool { return s.parking != nil }

// switchToBlocking takes the set out of Go's poller, unless the process has too many blockers.
func (s *sleeper) switchToBlocking() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if admitBlocker() {
		_ = s.parking.Close()
		s.parking = nil
	}
}

// switchToParking puts the set back in Go's poller. That fails if the process is out of
// descriptors, and the worker then goes on blocking.
func (s *sleeper) switchToParking() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parking, _ = s.set.InPoller()
	if s.parking != nil {
		blockers.Add(-1)
	}
}

func (s *sleeper) setStandsBy(standsBy bool) {
	if standsBy != s.standsBy {
		s.mu.Lock()
		s.standsBy = standsBy
		s.mu.Unlock()
	}
}

func (s *sleeper) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	err := errors.Join(s.wakeFD.Close(), s.set.Close())
	if s.parking == nil {
		blockers.Add(-1)
		return err
	}
	return errors.Join(err, s.parking.Close())
}

// blockers counts the workers and waiters of this process that sleep by blocking, each of which
// holds a P meanwhile. A worker that falls idle stays counted until something wakes it, which at
// the latest is the periodic trim of its device's pools.
var blockers atomic.Int32

// admitBlocker counts one more blocker. It reports false if the blockers would then hold more than
// half of the Ps.
func admitBlocker() bool {
	count := int(blockers.Add(1))
	if count <= runtime.GOMAXPROCS(0)/2 {
		return true
	}
	blockers.Add(-1)
	return false
}
