// Package fdqueue is an event queue with a descriptor that epoll can watch.
package fdqueue

import (
	"net"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Queue is a first-in, first-out queue whose descriptor is readable exactly while the queue holds
// an item. Any goroutine may use it.
type Queue[T any] struct {
	mu     sync.Mutex
	items  fifo.Queue[T]
	signal sys.EventFD
	closed bool
}

// New makes an empty queue.
func New[T any]() (*Queue[T], error) {
	signal, err := sys.NewEventFD()
	if err != nil {
		return nil, err
	}
	return &Queue[T]{signal: signal}, nil
}

// FD returns the descriptor, which the queue owns.
func (q *Queue[T]) FD() int { return int(q.signal) }

// Push appends item, and reports false if the queue is closed.
func (q *Queue[T]) Push(item T) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return false
	}
	q.items.Push(item)
	if q.items.Len() == 1 {
		q.signal.Raise()
	}
	return true
}

// Next removes the oldest item, or reports false if there is none. It never blocks, and fails with
// net.ErrClosed after Close.
func (q *Queue[T]) Next() (item T, ok bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return item, false, net.ErrClosed
	}
	if q.items.Len() == 0 {
		return item, false, nil
	}
	if q.items.Len() == 1 {
		q.signal.Clear()
	}
	return q.items.Pop(), true, nil
}

// Extract removes and returns, in order, the items that match. It calls match with the queue's lock
// held.
func (q *Queue[T]) Extract(match func(T) bool) (taken []T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for range q.items.Len() {
		item := q.items.Pop()
		if match(item) {
			taken = append(taken, item)
		} else {
			q.items.Push(item)
		}
	}
	if len(taken) > 0 && q.items.Len() == 0 && !q.closed {
		q.signal.Clear()
	}
	return taken
}

// Close releases the descriptor. Calling it again does nothing.
func (q *Queue[T]) Close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil
	}
	q.closed = true
	return q.signal.Close()
}
