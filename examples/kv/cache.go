package main

import (
	"sync"
	"time"
)

const (
	cacheCapacity = 16 << 20
	// maxSilence is how long the cache is trusted without a notice.
	maxSilence = 4 * heartbeat
)

// cache holds values until a notice says that they changed. Datagrams can be
// lost, so notices are numbered and repeated, and a gap empties the cache.
// Until the first notice comes it holds nothing, so the zero value is no cache.
type cache struct {
	mu     sync.Mutex
	values map[string][]byte
	used   int
	change uint64
	heard  time.Time
}

func (c *cache) hear(n notice) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case n.change < c.change: // Overtaken, and dealt with as a gap.
		return
	case n.change == c.change+1:
		c.remove(n.key)
	case n.change > c.change:
		c.values, c.used = nil, 0
	}
	c.change, c.heard = n.change, time.Now()
}

func (c *cache) get(key string) ([]byte, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	data, ok := c.values[key]
	return data, ok && time.Since(c.heard) < maxSilence
}

// put keeps what key held after that change, unless a later notice, which may have been about it, has already passed.
func (c *cache) put(key string, data []byte, change uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(key)
	if c.heard.IsZero() || change < c.change {
		return
	}
	cost := entryCost + len(key) + len(data)
	if c.values == nil || c.used+cost > cacheCapacity {
		c.values, c.used = map[string][]byte{}, 0
	}
	c.values[key] = data
	c.used += cost
}

func (c *cache) forget(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(key)
}

func (c *cache) remove(key string) {
	if data, ok := c.values[key]; ok {
		c.used -= entryCost + len(key) + len(data)
		delete(c.values, key)
	}
}
