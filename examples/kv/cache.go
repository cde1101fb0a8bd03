package main

import (
	"sync"
	"time"
)

const (
	cacheCapacity = 16 << 20
	// maxSilence is how long after the last notice the cache is still trusted.
	maxSilence = 4 * heartbeatInterval
)

// cache holds a client's values until a notice says that they have changed. A notice is a datagram
// that the server multicasts after each change. Datagrams can be lost, so the server numbers its
// notices and repeats the latest notice at intervals, and a gap in the numbers empties the cache.
// The cache keeps nothing until its first notice, so it stays empty without multicast.
type cache struct {
	mu     sync.Mutex
	values map[string][]byte
	used   int64
	// lastChange is the highest change number in any notice so far.
	lastChange   uint64
	lastNoticeAt time.Time
}

// onNotice drops whatever the notice shows may be stale.
func (c *cache) onNotice(n notice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case n.change < c.lastChange:
		// A later notice overtook n, and the gap that n left has already emptied the cache.
		return
	case n.change == c.lastChange:
		// The server has repeated its last notice, which shows that nothing was missed.
	case n.change == c.lastChange+1:
		c.removeLocked(n.key)
	default:
		// A notice is missing, and it could have been about any key.
		c.clearLocked()
	}
	c.lastChange = n.change
	c.lastNoticeAt = time.Now()
}

func (c *cache) get(key string) ([]byte, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.lastNoticeAt) >= maxSilence {
		return nil, false
	}
	data, ok := c.values[key]
	return data, ok
}

// put keeps data, which is the value that key had after the given change. It keeps nothing if the
// notice of a later change has already come, because that change may have been to the same key.
func (c *cache) put(key string, data []byte, change uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.removeLocked(key)
	if c.lastNoticeAt.IsZero() || change < c.lastChange {
		return
	}
	cost := entryCost(key, data)
	if c.values == nil || c.used+cost > cacheCapacity {
		c.clearLocked()
	}
	c.values[key] = data
	c.used += cost
}

func (c *cache) remove(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.removeLocked(key)
}

func (c *cache) removeLocked(key string) {
	if data, ok := c.values[key]; ok {
		c.used -= entryCost(key, data)
		delete(c.values, key)
	}
}

func (c *cache) clearLocked() {
	c.values = map[string][]byte{}
	c.used = 0
}
