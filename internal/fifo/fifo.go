// Package fifo is a growable ring queue. It is not safe for concurrent use.
package fifo

// Queue is a first-in, first-out queue. The zero value is empty and holds no memory.
type Queue[T any] struct {
	ring       []T
	head, tail uint32
}

// Over returns an empty queue that starts in ring, whose length is a power of two.
func Over[T any](ring []T) Queue[T] { return Queue[T]{ring: ring} }

// Len returns the number of queued items.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// Add appends a zero item, and returns it to be filled in before the next Add.
func (q *Queue[T]) Add() *T {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	q.tail++
	return &q.ring[(q.tail-1)&uint32(len(q.ring)-1)]
}

// Push appends item.
func (q *Queue[T]) Push(item T) { *q.Add() = item }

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

// Trim lets go of an empty queue's memory.
func (q *Queue[T]) Trim() {
	if q.Len() == 0 {
		*q = Queue[T]{}
	}
}

//go:noinline
func (q *Queue[T]) grow() {
	ring := make([]T, max(2, 2*len(q.ring)))
	n := q.Len()
	for i := range n {
		ring[i] = *q.At(i)
	}
	clear(q.ring) // one given to Over lives on
	q.ring, q.head, q.tail = ring, 0, uint32(n)
}

// PushFront adds item before all others.
func (q *Queue[T]) PushFront(item T) {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	q.head--
	*q.At(0) = item
}
