package reactor

import (
	"errors"
	"net"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

type sources struct {
	mu     sync.Mutex
	table  slots.Table[*source]
	closed bool
}

// source is a descriptor in the epoll set.
type source struct {
	r     *Reactor
	fd    int
	key   slots.Key
	ready func(sys.Readiness)
	// absent is set while it is watched for nothing, and so is not in the set.
	absent bool
}

// Watch adds fd to the epoll set. ready runs on the reactor.
func (r *Reactor) Watch(fd int, want sys.Readiness, ready func(sys.Readiness)) (queues.Source, error) {
	s := &source{r: r, fd: fd, ready: ready}
	if err := s.add(want); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *source) add(want sys.Readiness) error {
	r := s.r
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	if r.sources.closed {
		return ErrClosed
	}
	var ok bool
	if s.key, ok = r.sources.table.Add(s); !ok {
		return errors.New("too many descriptors in one loop")
	}
	if err := r.sleeper.set.Add(s.fd, want, uint64(s.key)); err != nil {
		r.sources.table.Remove(s.key)
		return err
	}
	return nil
}

// Want changes what the descriptor is watched for.
func (s *source) Want(want sys.Readiness) error {
	s.r.sources.mu.Lock()
	defer s.r.sources.mu.Unlock()
	if !s.live() {
		return net.ErrClosed
	}
	var err error
	switch set := s.r.sleeper.set; {
	case want == 0:
		err = set.Remove(s.fd)
	case s.absent:
		err = set.Add(s.fd, want, uint64(s.key))
	default:
		err = set.Modify(s.fd, want, uint64(s.key))
	}
	if err == nil {
		s.absent = want == 0
	}
	return err
}

// Remove takes the descriptor out of the set. Call it before closing the descriptor.
func (s *source) Remove() {
	s.r.sources.mu.Lock()
	defer s.r.sources.mu.Unlock()
	if s.live() {
		s.r.sources.table.Remove(s.key)
		_ = s.r.sleeper.set.Remove(s.fd)
	}
}

// forget is Remove for a descriptor that is already closed, and whose number may be in use again.
func (s *source) forget() {
	s.r.sources.mu.Lock()
	defer s.r.sources.mu.Unlock()
	s.r.sources.table.Remove(s.key)
}

func (s *source) live() bool {
	_, ok := s.r.sources.table.Get(s.key)
	return ok && !s.r.sources.closed
}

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

func (r *Reactor) closeEpoll() error {
	r.sources.mu.Lock()
	defer r.sources.mu.Unlock()
	r.sources.closed = true
	standby.remove(r)
	return r.sleeper.close()
}
