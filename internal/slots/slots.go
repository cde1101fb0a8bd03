// Package slots is a routing table whose keys go stale. A device or a kernel
// may hand back a key long after its entry has gone, and must then find nothing.
package slots

import "github.com/rdmaloop/rdmaloop/internal/fifo"

// Key is a slot index with a generation, in KeyBits bits.
type Key uint64

const (
	indexBits      = 22
	generationBits = 16

	// KeyBits is how many low bits of a Key are used.
	KeyBits = indexBits + generationBits
	// Capacity is the most entries that a Table holds.
	Capacity = 1 << indexBits
)

// Table is not safe for concurrent use. The zero value is empty.
type Table[T any] struct {
	entries []entry[T]
	// Freed slots are reused oldest first, so that generations wrap slowly.
	free fifo.Queue[Key]
}

type entry[T any] struct {
	key   Key
	value T
}

const vacant = ^Key(0)

// Add stores value, and reports false if the table is full.
func (t *Table[T]) Add(value T) (Key, bool) {
	if t.free.Len() > 0 {
		key := (t.free.Pop() + Capacity) & (1<<KeyBits - 1)
		t.entries[key%Capacity] = entry[T]{key, value}
		return key, true
	}
	if len(t.entries) == Capacity {
		return 0, false
	}
	key := Key(len(t.entries))
	t.entries = append(t.entries, entry[T]{key, value})
	return key, true
}

// Get finds a live entry.
func (t *Table[T]) Get(key Key) (value T, ok bool) {
	if i, entries := uint(key%Capacity), t.entries; i < uint(len(entries)) && entries[i].key == key {
		return entries[i].value, true
	}
	return value, false
}

// Remove deletes an entry. A stale key is ignored.
func (t *Table[T]) Remove(key Key) {
	if _, ok := t.Get(key); ok {
		t.entries[key%Capacity] = entry[T]{key: vacant}
		t.free.Push(key)
	}
}
