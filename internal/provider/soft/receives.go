//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

var errQueueFull = fmt.Errorf("the queue is full, and only polling a completion frees a slot: %w", syscall.ENOMEM)

// receive is a posted receive, taken off its queue.
type receive struct {
	id uint64
	buffers
}

type postedReceive struct {
	id   uint64
	sges int
}

// receiveQueue is a QP's or an SRQ's, whose lock guards it.
type receiveQueue struct {
	depth, maxSGE int
	newestFirst   bool
	// slots counts the receives whose completions have not been polled.
	slots  *atomic.Int32
	posted fifo.Queue[postedReceive]
	sges   fifo.Queue[provider.SGE]
	// emptied is when the last receive was taken.
	emptied time.Time
}

func (r *receiveQueue) post(b *provider.Batch, list *provider.List) error {
	room := int32(r.depth) - r.slots.Load()
	defer func() { r.slots.Add(list.Posted) }()
	for _, wr := range b.Recvs[list.First:][:list.Count] {
		switch {
		case int(wr.Count) > r.maxSGE:
			return invalid("the receive has %d buffers, and its queue allows %d", wr.Count, r.maxSGE)
		case int(wr.First)+int(wr.Count) > len(b.SGEs):
			return invalid("the receive's buffers lie outside its batch")
		case list.Posted >= room:
			return errQueueFull
		}
		r.add(wr.ID, b.SGEs[wr.First:][:wr.Count])
		list.Posted++
	}
	return nil
}

func (r *receiveQueue) add(id uint64, sges []provider.SGE) {
	if r.newestFirst {
		r.posted.PushFront(postedReceive{id, len(sges)})
		for _, sge := range slices.Backward(sges) {
			r.sges.PushFront(sge)
		}
		return
	}
	r.posted.Push(postedReceive{id, len(sges)})
	for _, sge := range sges {
		r.sges.Push(sge)
	}
}

func (r *receiveQueue) take(into *receive) bool {
	if r.posted.Len() == 0 {
		return false
	}
	next := r.posted.Pop()
	into.id, into.count, into.size = next.id, 0, 0
	for range next.sges {
		into.add(r.sges.Pop())
	}
	if r.posted.Len() == 0 {
		r.emptied = time.Now()
	}
	return true
}

type srq struct {
	pd   *pd
	life lifetime

	mu     sync.Mutex
	queue  receiveQueue
	limit  int
	closed bool
	// waiting are the QPs that found the queue empty, in order.
	waiting []*qp
}

func (p *pd) NewSRQ(depth, sges int) (provider.SRQ, error) {
	if err := errors.Join(checkRange("the SRQ's depth", depth, 1, maxQueueDepth), checkRange("the SRQ's SGE count", sges, 0, maxSGE)); err != nil {
		return nil, err
	}
	if err := p.dev.use(&p.life); err != nil {
		return nil, err
	}
	return &srq{pd: p, queue: receiveQueue{depth: depth, maxSGE: max(sges, 1), slots: new(atomic.Int32)}}, nil
}

func (s *srq) Depth() int { return s.queue.depth }

func (s *srq) FillNewestFirst() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue.newestFirst = true
}

func (s *srq) SetLimit(receives int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return net.ErrClosed
	}
	if err := checkRange("the SRQ's limit", receives, 0, s.queue.depth); err != nil {
		return err
	}
	s.limit = receives
	return nil
}

func (s *srq) post(b *provider.Batch, list *provider.List) error {
	s.mu.Lock()
	err := net.ErrClosed
	if !s.closed {
		err = s.queue.post(b, list)
	}
	s.mu.Unlock()
	s.wake()
	return err
}

// wake gives the waiting QPs their turns. One that is left wanting goes to the back.
func (s *srq) wake() {
	for q := s.nextWaiting(); q != nil; q = s.nextWaiting() {
		q.mu.Lock()
		q.advance()
		q.mu.Unlock()
	}
}

func (s *srq) nextWaiting() *qp {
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

// available counts the receives. If there is none, q is advanced when there is.
func (s *srq) available(q *qp) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.enlistIfEmpty(q)
	return s.queue.posted.Len()
}

func (s *srq) enlistIfEmpty(q *qp) {
	if s.queue.posted.Len() == 0 && !q.awaitsSRQ {
		q.awaitsSRQ = true
		s.waiting = append(s.waiting, q)
	}
}

// take removes a receive. If there is none, q is advanced when there is.
func (s *srq) take(q *qp, into *receive) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.enlistIfEmpty(q)
	if !s.queue.take(into) {
		return false
	}
	if s.queue.posted.Len() < s.limit {
		s.limit = 0
		s.pd.dev.raise(provider.AsyncEvent{Type: provider.AsyncSRQLimitReached, SRQ: s})
	}
	return true
}

// putBack returns a receive that will get no completion.
func (s *srq) putBack(r *receive) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue.add(r.id, r.sges[:r.count])
}

func (s *srq) forget(q *qp) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if q.awaitsSRQ {
		q.awaitsSRQ = false
		s.waiting = slices.DeleteFunc(s.waiting, func(other *qp) bool { return other == q })
	}
}

func (s *srq) Close() error {
	d := s.pd.dev
	if first, err := d.retire(&s.life, "QPs"); !first {
		return err
	}
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	d.retract(provider.AsyncEvent{SRQ: s})
	d.unuse(&s.pd.life)
	return nil
}

func (q *qp) postRecvs(b *provider.Batch, list *provider.List) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return net.ErrClosed
	case q.srq != nil:
		return invalid("the QP takes its receives from an SRQ")
	case q.attr.State == provider.StateReset:
		return invalid("a QP in RESET takes no receives")
	}
	if q.ud != nil && q.receives.posted.Len() == 0 {
		q.ud.dropUnwanted()
	}
	err := q.receives.post(b, list)
	q.advance()
	return err
}

// takeReceive makes the next receive q.current, unless there is one already.
func (q *qp) takeReceive() bool {
	switch {
	case q.receiving:
	case q.srq != nil:
		q.receiving = q.srq.take(q, &q.current)
	default:
		q.receiving = q.receives.take(&q.current)
	}
	return q.receiving
}

// fill copies data to offset within the current receive.
func (q *qp) fill(offset uint64, data []byte) provider.Status {
	if q.srq != nil {
		return q.current.scatter(q.srq.pd, offset, data)
	}
	return q.current.scatter(q.pd, offset, data)
}

// completeReceive ends the current receive.
func (q *qp) completeReceive(c provider.Completion) {
	c.ID, c.QPNumber, q.receiving = q.current.id, q.number, false
	if !q.recvCQ.push(entry{c, q.receiveSlots(), 1}) {
		q.overrun = true
	}
}

func (q *qp) receiveSlots() *atomic.Int32 {
	if q.srq != nil {
		return q.srq.queue.slots
	}
	return q.receives.slots
}
