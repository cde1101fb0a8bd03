package verbs

import "sync"

// index is a map that is safe for concurrent use. Its zero value is empty, and get returns the zero
// V for a missing key.
type index[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]V
}

func (x *index[K, V]) put(key K, value V) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.entries == nil {
		x.entries = map[K]V{}
	}
	x.entries[key] = value
}

func (x *index[K, V]) get(key K) V {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.entries[key]
}

func (x *index[K, V]) remove(key K) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.entries, key)
}
