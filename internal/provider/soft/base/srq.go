//go:build linux

package base

import (
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// SRQ is a shared receive queue. Any goroutine may call its exported methods, as long as it holds
// no QP's lock.
type SRQ struct {
	domain *PD
	life   Lifetime

	// mu guards the fields below it, and each QP's awaitsSRQ.
	mu    sync.Mutex
	queue receiveQueue
	// limit is the number of receives below which an event is raised. It is 0 if no event is
	// wanted, and after the event.
	limit  int
	closed bool
	// waiting lists the QPs that found the queue empty, the earliest first.
	waiting []*QP
}

// NewSRQ makes a shared queue of depth receives, which may have that many buffers each.
func (p *PD) NewSRQ(depth, sges int) (provider.SRQ, error) {
	err := errors.Join(
		errs.Within("the SRQ's depth", depth, 1, MaxQueueDepth, DeviceName),
		errs.Within("the SRQ's SGE count", sges, 0, memory.MaxSGE, DeviceName),
	)
	if err != nil {
		return nil, err
	}
	if err := p.dev.Retain(&p.life); err != nil {
		return nil, err
	}
	queue := receiveQueue{depth: depth, maxSGE: max(sges, 1), usedSlots: new(atomic.Int32)}
	return &SRQ{domain: p, queue: queue}, nil
}

// Depth returns how many receives the queue can hold.
func (s *SRQ) Depth() int { return s.queue.depth }

// FillNewestFirst has each message take the receive that was posted last.
func (s *SRQ) FillNewestFirst() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue.newestFirst = true
}

// SetLimit asks for one event when fewer than that many receives are left.
func (s *SRQ) SetLimit(receives int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return net.ErrClosed
	}
	if err := errs.Within("the SRQ's limit", receives, 0, s.queue.depth, DeviceName); err != nil {
		return err
	}
	s.limit = receives
	return nil
}

// Post adds the receives of list, and gives them to any messages that were waiting.
func (s *SRQ) Post(b *provider.Batch, list *provider.List) error {
	s.mu.Lock()
	err := net.ErrClosed
	if !s.closed {
		err = s.queue.post(b, list)
	}
	hasWaiters := len(s.waiting) > 0
	s.mu.Unlock()
	if hasWaiters {
		s.wake()
	}
	return err
}

// wake lets the waiting QPs take receives, in order and for as long as there are receives. A QP
// that empties the queue and still needs more goes to the back of the line.
func (s *SRQ) wake() {
	for q := s.nextWaiting(); q != nil; q = s.nextWaiting() {
		q.Mutex.Lock()
		q.transport.Advance()
		q.Mutex.Unlock()
	}
}

// nextWaiting takes the first QP off the waiting list, or returns nil if there is no QP or receive.
func (s *SRQ) nextWaiting() *QP {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) == 0 || s.queue.posted.Len() == 0 {
		return nil
	}
	q := s.waiting[0]
	s.waiting = slices.Delete(s.waiting, 0, 1)
	q.awaitsSRQ = false
	return q
}

// available counts the receives. If there is none, q joins the waiting list.
func (s *SRQ) available(q *QP) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waitIfEmptyLocked(q)
	return s.queue.posted.Len()
}

func (s *SRQ) waitIfEmptyLocked(q *QP) {
	if s.queue.posted.Len() == 0 && !q.awaitsSRQ {
		q.awaitsSRQ = true
		s.waiting = append(s.waiting, q)
	}
}

// take moves the next receive to into. If there is none, it reports false and q joins the waiting
// list.
func (s *SRQ) take(q *QP, into *receive) bool {
	s.mu.Lock()
	taken := s.queue.take(into)
	if !taken {
		s.waitIfEmptyLocked(q)
	} else if s.queue.posted.Len() < s.limit {
		s.limit = 0
		s.domain.dev.raise(provider.AsyncEvent{Type: provider.AsyncSRQLimitReached, SRQ: s})
	}
	s.mu.Unlock()
	return taken
}

// putBack returns to the queue a receive that was taken and will get no completion.
func (s *SRQ) putBack(r *receive) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue.add(r.wrID, r.buffers.SGEs())
}

// stopWaiting takes q off the waiting list.
func (s *SRQ) stopWaiting(q *QP) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if q.awaitsSRQ {
		q.awaitsSRQ = false
		s.waiting = slices.DeleteFunc(s.waiting, func(other *QP) bool { return other == q })
	}
}

// Close retires the queue. It fails with EBUSY while a QP uses it.
func (s *SRQ) Close() error {
	d := s.domain.dev
	if first, err := d.Retire(&s.life, "QPs"); !first {
		return err
	}
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	d.retract(provider.AsyncEvent{SRQ: s})
	d.Release(&s.domain.life)
	return nil
}
