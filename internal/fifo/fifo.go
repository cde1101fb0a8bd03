// Package fifo is a growable ring queue. It is not safe for concurrent use.
package fifo

// Queue is a first-in, first-out queue. The zero value is empty and holds no memory.
type Queue[T any] struct {
	// The length of ring is 0 or a power of two, so a mask turns a position into an index.
	ring []T
	// head is the position of the front item, and tail is one past the newest. Both wrap around.
	head, tail uint32
}

// Over returns an empty queue that keeps its items in ring until it outgrows it. The length of ring
// must be a power of two.
func Over[T any](ring []T) Queue[T] { return Queue[T]{ring: ring} }

// Len returns the number of queued items.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// Add appends a zero item, and returns it for the caller to fill in. The pointer is valid only
// until another item is added.
func (q *Queue[T]) Add() *T {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	q.tail++
	return &q.ring[(q.tail-1)&uint32(len(q.ring)-1)]
}

// Push appends item.
func (q *Queue[T]) Push(item T) { *q.Add() = item }

// AddFront adds a zero item before all others, and returns it as Add does.
func (q *Queue[T]) AddFront() *T {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	q.head--
	return q.At(0)
}

// At returns the item i places from the front, which must exist.
func (q *Queue[T]) At(i int) *T { return &q.ring[(q.head+uint32(i))&uint32(len(q.ring)-1)] }

// Drop removes the front item, which must exist.
func (q *Queue[T]) Drop() {
	var zero T
	*q.At(0) = zero
	q.head++
}

// DropLast removes the newest item, which must exist.
func (q *Queue[T]) DropLast() {
	var zero T
	*q.At(q.Len() - 1) = zero
	q.tail--
}

// Pop removes and returns the front item, which must exist.
func (q *Queue[T]) Pop() T {
	item := *q.At(0)
	q.Drop()
	return item
}

// DeleteFunc removes the items for which del returns true, and keeps the order of the rest.
func (q *Queue[T]) DeleteFunc(del func(*T) bool) {
	for range q.Len() {
		if del(q.At(0)) {
			q.Drop()
		} else {
			q.Push(q.Pop())
		}
	}
}

// Trim releases the queue's memory if the queue is empty.
func (q *Queue[T]) Trim() {
	if q.Len() == 0 {
		*q = Queue[T]{}
	}
}

// grow doubles the ring. It is kept out of line so that its callers stay small.
//
//go:noinline
func (q *Queue[T]) grow() {
	ring := make([]T, max(2, 2*len(q.ring)))
	n := q.Len()
	for i := range n {
		ring[i] = *q.At(i)
	}
	// A ring that was given to Over outlives its use here, and must not keep the items alive.
	clear(q.ring)
	q.ring = ring
	q.head = 0
	q.tail = uint32(n)
}
