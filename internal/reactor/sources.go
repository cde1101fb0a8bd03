package reactor

import (
	"errors"
	"net"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// sources is the table of the descriptors that the loop watches. An epoll event carries a key into
// it, so an event for a source that has since been removed leads nowhere. Any goroutine may use the
// table under mu.
type sources struct {
	mu     sync.Mutex
	table  slots.Table[*source]
	closed bool
}

// source is one watched descriptor. The lock of the reactor's sources guards key and outOfSet, and
// the other fields never change.
type source struct {
	reactor *Reactor
	fd      int
	key     slots.Key
	ready   func(sys.Readiness)
	// outOfSet is set while the descriptor is watched for nothing, and so is not in the epoll set.
	outOfSet bool
}

// openEpoll makes the loop's epoll set, with the descriptor that wakes the worker.
func (r *Reactor) openEpoll() error {
	s := &r.sleeper
	if err := s.open(); err != nil {
		return err
	}
	clearWakeFD := func(sys.Readiness) { s.wakeFD.Clear() }
	if _, err := r.Watch(int(s.wakeFD), sys.Readable, clearWakeFD); err != nil {
		return errors.Join(err, s.close())
	}
	standby.add(r)
	return nil
}

// Watch adds fd to the epoll set, and has ready run on the reactor while fd is in a wanted
// condition. The descriptor stays the caller's. Any goroutine may call Watch.
func (r *Reactor) Watch(fd int, want sys.Readiness, ready func(sys.Readiness)) (queues.Source, error) {
	s := &source{reactor: r, fd: fd, ready: ready}
	if err := s.add(want); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *source) add(want sys.Readiness) error {
	r := s.reactor
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	if r.sources.closed {
		return ErrClosed
	}
	var ok bool
	s.key, ok = r.sources.table.Add(s)
	if !ok {
		return errors.New("too many descriptors in one loop")
	}
	if err := r.sleeper.set.Add(s.fd, want, uint64(s.key)); err != nil {
		r.sources.table.Remove(s.key)
		return err
	}
	return nil
}

// serve calls the func of each source that is ready. Reactor only.
func (r *Reactor) serve(ready []sys.Ready) {
	for _, event := range ready {
		r.sources.mu.Lock()
		s, ok := r.sources.table.Get(slots.Key(event.Token))
		r.sources.mu.Unlock()
		if ok {
			s.ready(event.Events)
		}
	}
}

// Want changes what the descriptor is watched for. It implements queues.Source.
func (s *source) Want(want sys.Readiness) error {
	r := s.reactor
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	if !s.isWatchedLocked() {
		return net.ErrClosed
	}
	var err error
	switch {
	case want == 0:
		err = r.sleeper.set.Remove(s.fd)
	case s.outOfSet:
		err = r.sleeper.set.Add(s.fd, want, uint64(s.key))
	default:
		err = r.sleeper.set.Modify(s.fd, want, uint64(s.key))
	}
	if err == nil {
		s.outOfSet = want == 0
	}
	return err
}

// Remove ends the watch, and must be called before the descriptor is closed. It implements
// queues.Source.
func (s *source) Remove() {
	r := s.reactor
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	if s.isWatchedLocked() {
		r.sources.table.Remove(s.key)
		_ = r.sleeper.set.Remove(s.fd)
	}
}

// forget ends the watch of a descriptor that has already been closed. It leaves the epoll set
// alone, because the descriptor's number may be in use again.
func (s *source) forget() {
	r := s.reactor
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	r.sources.table.Remove(s.key)
}

func (s *source) isWatchedLocked() bool {
	_, ok := s.reactor.sources.table.Get(s.key)
	return ok && !s.reactor.sources.closed
}

func (r *Reactor) closeEpoll() error {
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	r.sources.closed = true
	standby.remove(r)
	return r.sleeper.close()
}
