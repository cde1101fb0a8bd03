// Package slots is a routing table whose keys go stale. A device or a kernel
// may hand back a key long after its entry has gone, and must then find nothing.
package slots

import "github.com/rdmaloop/rdmaloop/internal/fifo"

// Key names an entry. Its low bits are the index of a slot. The bits above them are a generation,
// which rises each time that the slot is reused.
type Key uint64

const (
	indexBits      = 22
	generationBits = 16

	// KeyBits is how many low bits of a Key are used.
	KeyBits = indexBits + generationBits
	// Capacity is the most entries that a Table holds.
	Capacity = 1 << indexBits

	keyMask = 1<<KeyBits - 1
	// oneGeneration, added to a key, gives the next key for the same slot.
	oneGeneration = 1 << indexBits
)

// Table maps keys to values. It is not safe for concurrent use. The zero value is empty.
type Table[T any] struct {
	entries []entry[T]
	// free holds the last key of each vacant slot. The oldest is reused first, so that generations
	// wrap around as slowly as possible.
	free fifo.Queue[Key]
}

type entry[T any] struct {
	key   Key
	value T
}

// vacant is the key of an empty slot. It is wider than KeyBits, so no real key equals it.
const vacant = ^Key(0)

// Add stores value and returns its key. It reports false if the table is full.
func (t *Table[T]) Add(value T) (Key, bool) {
	if t.free.Len() > 0 {
		key := (t.free.Pop() + oneGeneration) & keyMask
		t.entries[key%Capacity] = entry[T]{key: key, value: value}
		return key, true
	}
	if len(t.entries) == Capacity {
		return 0, false
	}
	key := Key(len(t.entries))
	t.entries = append(t.entries, entry[T]{key: key, value: value})
	return key, true
}

// Get returns the value that key names. It reports false if the key is stale or was never given.
func (t *Table[T]) Get(key Key) (value T, ok bool) {
	i := uint(key % Capacity)
	entries := t.entries
	if i < uint(len(entries)) && entries[i].key == key {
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
