// Package ahcache is a bounded cache of address handles, keyed by their paths. It evicts the least
// recently used handle, but never one that is in use.
//
// Making and destroying a handle are both slow, so the cache leaves them to its caller. The caller
// fills in each entry that it adds, and destroys the handles that Add, TakeExpired and TakeAll
// return. A cache is not safe for concurrent use.
package ahcache

import (
	"container/list"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Entry holds the address handle for one path, and counts its users.
type Entry struct {
	// AH is nil until the caller that added the entry has made the handle.
	AH *verbs.AH

	path    verbs.AHAttr
	users   int
	expired bool
	// element is the entry's place in the cache's lru list. It is nil while the entry is pinned.
	element *list.Element
}

// Expired reports whether the entry has left the cache, and lasts only for its present users.
func (e *Entry) Expired() bool { return e.expired }

func (e *Entry) isPinned() bool { return e.element == nil }

// Cache finds entries by their paths. Use New to make one.
type Cache struct {
	limit int
	// entries has the entries that have not expired.
	entries map[verbs.AHAttr]*Entry
	// pins counts the calls of Pin for each path. A pinned path need not have an entry, and
	// pinnedEntries counts those that do.
	pins          map[verbs.AHAttr]int
	pinnedEntries int
	// latest is the entry that Use found last. It spares a run of sends to one peer the map
	// look-up.
	latest *Entry
	// lru has every entry that is not pinned, including expired ones that still have users. The one
	// that was released longest ago is at the front.
	lru list.List
	// toDestroy has the handles that have expired and have no user.
	toDestroy []*verbs.AH
}

// New makes a cache that holds up to limit entries, and any number of pinned ones besides.
func New(limit int) *Cache {
	return &Cache{limit: limit, entries: map[verbs.AHAttr]*Entry{}, pins: map[verbs.AHAttr]int{}}
}

// Len returns the number of entries that have not expired.
func (c *Cache) Len() int { return len(c.entries) }

// Use returns the entry for path with one more user, or nil if there is none. The caller must
// release the entry.
func (c *Cache) Use(path *verbs.AHAttr) *Entry {
	e := c.latest
	if e == nil || e.path != *path {
		e = c.entries[*path]
		if e == nil {
			return nil
		}
		c.latest = e
	}
	e.users++
	return e
}

// Add makes an entry for a path that has none. The caller is its first user, and must release it.
// If the cache is full, Add evicts another entry and returns its handle, for the caller to destroy.
// It returns a nil entry if the cache is full and every entry is in use.
func (c *Cache) Add(path verbs.AHAttr) (e *Entry, evicted *verbs.AH) {
	isPinned := c.pins[path] > 0
	if !isPinned && c.unpinnedEntries() >= c.limit {
		oldest := c.leastRecentlyUsed()
		if oldest == nil {
			return nil, nil
		}
		evicted = oldest.AH
		oldest.AH = nil
		c.Expire(oldest)
	}
	e = &Entry{path: path, users: 1}
	c.entries[path] = e
	if isPinned {
		c.pinnedEntries++
	} else {
		e.element = c.lru.PushBack(e)
	}
	return e, evicted
}

// Release ends one use of an entry. An entry that has expired, or never got its handle, is dropped
// with its last user.
func (c *Cache) Release(e *Entry) {
	e.users--
	if e.users > 0 {
		return
	}
	switch {
	case e.expired:
		c.discard(e)
	case e.AH == nil:
		c.Expire(e)
	case !e.isPinned():
		c.lru.MoveToBack(e.element)
	}
}

// Pin exempts the entry for path from the limit, from eviction and from ExpireUnpinned. That also
// holds for an entry that is added later. Each call needs its own Unpin.
func (c *Cache) Pin(path verbs.AHAttr) {
	c.pins[path]++
	e := c.entries[path]
	if e != nil && !e.isPinned() {
		c.lru.Remove(e.element)
		e.element = nil
		c.pinnedEntries++
	}
}

// Unpin undoes one Pin. After the last Unpin, the path's entry counts against the limit again, and
// expires if there is no room for it.
func (c *Cache) Unpin(path verbs.AHAttr) {
	c.pins[path]--
	if c.pins[path] > 0 {
		return
	}
	delete(c.pins, path)
	e := c.entries[path]
	if e == nil {
		return
	}
	c.unpinEntry(e)
	if c.unpinnedEntries() > c.limit {
		c.Expire(e)
	}
}

// Expire takes an entry out of the cache, so that Use no longer finds it. Once the entry has no
// user, TakeExpired returns its handle.
func (c *Cache) Expire(e *Entry) {
	if e.expired {
		return
	}
	c.unpinEntry(e)
	e.expired = true
	c.latest = nil
	delete(c.entries, e.path)
	if e.users == 0 {
		c.discard(e)
	}
}

// ExpireAll expires every entry. A pinned path stays pinned, so the entry that is next added for it
// is pinned too.
func (c *Cache) ExpireAll() {
	for _, e := range c.entries {
		c.Expire(e)
	}
}

// ExpireUnpinned expires every entry that is not pinned.
func (c *Cache) ExpireUnpinned() {
	for _, e := range c.entries {
		if !e.isPinned() {
			c.Expire(e)
		}
	}
}

// TakeExpired returns the expired handles that have no user, or nil. The caller must destroy them.
func (c *Cache) TakeExpired() []*verbs.AH {
	handles := c.toDestroy
	c.toDestroy = nil
	return handles
}

// TakeAll returns every handle, even those that are in use. The caller must destroy them, and may
// call only Release afterwards.
func (c *Cache) TakeAll() []*verbs.AH {
	c.ExpireAll()
	for c.lru.Len() > 0 {
		c.discard(c.lru.Front().Value.(*Entry))
	}
	return c.TakeExpired()
}

func (c *Cache) unpinnedEntries() int { return len(c.entries) - c.pinnedEntries }

// unpinEntry puts an entry into the lru list, unless it is there already.
func (c *Cache) unpinEntry(e *Entry) {
	if e.isPinned() {
		e.element = c.lru.PushBack(e)
		c.pinnedEntries--
	}
}

// leastRecentlyUsed returns the entry to evict, or nil if every entry is pinned or in use.
func (c *Cache) leastRecentlyUsed() *Entry {
	for element := c.lru.Front(); element != nil; element = element.Next() {
		e := element.Value.(*Entry)
		if e.users == 0 {
			return e
		}
	}
	return nil
}

// discard forgets an expired entry, and leaves its handle for TakeExpired.
func (c *Cache) discard(e *Entry) {
	c.lru.Remove(e.element)
	if e.AH != nil {
		c.toDestroy = append(c.toDestroy, e.AH)
	}
}
