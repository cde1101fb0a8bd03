package reactor

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// blockers counts the reactors of this process that sleep by blocking. Each holds a P meanwhile.
// One that falls idle stays counted until something wakes it, at the latest its device's trim.
var blockers atomic.Int32

// admitBlocker counts one more blocker, unless they would hold over half of the Ps.
func admitBlocker() bool {
	if int(blockers.Add(1)) <= runtime.GOMAXPROCS(0)/2 {
		return true
	}
	blockers.Add(-1)
	return false
}

// sleeper waits for the epoll set in one of two ways. Parking, in Go's poller,
// frees the P for the goroutines that the reactor has readied. Blocking, in the
// kernel, spares each wake-up two system calls and the stirring of two other threads.
type sleeper struct {
	set *sys.Set

	// The reactor changes these under mu, and reads them without.
	mu sync.Mutex
	// parking is nil while the reactor blocks. Otherwise each event would wake Go's poller too.
	parking *sys.Epoll
	bell    sys.EventFD
	closed  bool
	// standsBy is set while the worker waits for call instead: see standby.go.
	standsBy bool
	call     chan struct{}
}

func (r *Reactor) openEpoll() (err error) {
	s := &r.sleeper
	if s.set, err = sys.NewSet(); err != nil {
		return err
	}
	if s.parking, err = s.set.InPoller(); err != nil {
		return errors.Join(err, s.set.Close())
	}
	if s.bell, err = sys.NewEventFD(); err != nil {
		return errors.Join(err, s.parking.Close(), s.set.Close())
	}
	if _, err = r.Watch(int(s.bell), sys.Readable, func(sys.Readiness) { s.bell.Clear() }); err != nil {
		return errors.Join(err, s.close())
	}
	s.call = make(chan struct{}, 1)
	standby.add(r)
	return nil
}

// parks reports whether the set is in Go's poller. Reactor only.
func (s *sleeper) parks() bool { return s.parking != nil }

// choose sets the way of later sleeps, as far as it can.
func (s *sleeper) choose(block bool) {
	if block != s.parks() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !block:
		// Out of descriptors, it goes on blocking.
		if s.parking, _ = s.set.InPoller(); s.parking != nil {
			blockers.Add(-1)
		}
	case admitBlocker():
		_ = s.parking.Close()
		s.parking = nil
	}
}

// setStandsBy sets whether a ring goes to call.
func (s *sleeper) setStandsBy(on bool) {
	if on != s.standsBy {
		s.mu.Lock()
		s.standsBy = on
		s.mu.Unlock()
	}
}

// sleep returns what is ready, which may be nothing after a ring.
func (s *sleeper) sleep() []sys.Ready {
	if s.parking == nil {
		return s.set.Block()
	}
	ready, err := s.parking.Wait()
	if err != nil {
		_ = s.parking.SetDeadline(time.Time{})
	}
	return ready
}

// ring ends a sleep, or else the next one. Any goroutine may call it.
func (s *sleeper) ring() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
	case s.standsBy:
		select {
		case s.call <- struct{}{}:
		default:
		}
	case s.parking == nil:
		s.bell.Raise()
	default:
		// This readies the reactor with no system call, even when every P is busy and none is in Go's poller.
		_ = s.parking.SetDeadline(time.Unix(1, 0))
	}
}

// raiseBell wakes whatever watches the bell. Any goroutine may call it.
func (s *sleeper) raiseBell() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.bell.Raise()
	}
}

func (s *sleeper) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	err := errors.Join(s.bell.Close(), s.set.Close())
	if s.parking == nil {
		blockers.Add(-1)
		return err
	}
	return errors.Join(err, s.parking.Close())
}
