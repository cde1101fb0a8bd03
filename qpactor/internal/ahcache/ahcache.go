// Package ahcache keeps a bounded set of address handles, and never gives up
// one that is in use. It makes and destroys none itself, since both are slow.
// It is not safe for concurrent use.
package ahcache

import "github.com/rdmaloop/rdmaloop/verbs"

// Entry is the place of one path's handle.
type Entry struct {
	// AH is nil until the entry's first user has made it.
	AH *verbs.AH

	path    verbs.AHAttr
	users   int
	expired bool
	// older and newer link the entries that have no user.
	older, newer *Entry
}

// Cache finds entries by path, and evicts the one that has been unused longest.
type Cache struct {
	limit   int
	entries map[verbs.AHAttr]*Entry
	// recent spares a run of sends to one peer the map.
	recent *Entry
	// idle is the head of a ring: its newer is the oldest entry.
	idle Entry
	// lingering is the expired entries that still have users, and unused the handles of those that have none.
	lingering map[*Entry]struct{}
	unused    []*verbs.AH
}

// New makes a cache of up to limit entries.
func New(limit int) *Cache {
	c := &Cache{limit: limit, entries: map[verbs.AHAttr]*Entry{}, lingering: map[*Entry]struct{}{}}
	c.idle.older, c.idle.newer = &c.idle, &c.idle
	return c
}

// Len returns the number of entries that have not expired.
func (c *Cache) Len() int { return len(c.entries) }

// Use adds a user to path's entry, and returns nil if there is none.
func (c *Cache) Use(path *verbs.AHAttr) *Entry {
	e := c.recent
	if e == nil || e.path != *path {
		if e = c.entries[*path]; e == nil {
			return nil
		}
		c.recent = e
	}
	if e.users++; e.users == 1 {
		e.unlink()
	}
	return e
}

// Add makes an entry with one user for a path that has none, or returns nil if
// all are in use. The caller must destroy evicted, if there is one.
func (c *Cache) Add(path verbs.AHAttr) (e *Entry, evicted *verbs.AH) {
	if len(c.entries) >= c.limit {
		oldest := c.idle.newer
		if oldest == &c.idle {
			return nil, nil
		}
		oldest.unlink()
		c.forget(oldest)
		evicted = oldest.AH
	}
	e = &Entry{path: path, users: 1}
	c.entries[path] = e
	return e, evicted
}

// Release takes a user away. An entry that never got its handle goes with its last user.
func (c *Cache) Release(e *Entry) {
	if e.users--; e.users > 0 {
		return
	}
	if e.expired {
		delete(c.lingering, e)
		c.discard(e)
		return
	}
	if e.AH == nil {
		c.forget(e)
		return
	}
	e.older, e.newer = c.idle.older, &c.idle
	e.older.newer, e.newer.older = e, e
}

// Expire takes every entry out of use. Those that have users last until their last Release.
func (c *Cache) Expire() {
	for _, e := range c.entries {
		if e.expired = true; e.users > 0 {
			c.lingering[e] = struct{}{}
		} else {
			e.unlink()
			c.discard(e)
		}
	}
	clear(c.entries)
	c.recent = nil
}

func (c *Cache) discard(e *Entry) {
	if e.AH != nil {
		c.unused = append(c.unused, e.AH)
	}
}

// TakeExpired returns the expired handles that have no user, to be destroyed, or nil.
func (c *Cache) TakeExpired() (unused []*verbs.AH) {
	unused, c.unused = c.unused, nil
	return unused
}

// TakeAll returns every handle, to be destroyed. Only Release may follow.
func (c *Cache) TakeAll() []*verbs.AH {
	c.Expire()
	for e := range c.lingering {
		c.discard(e)
	}
	return c.TakeExpired()
}

func (c *Cache) forget(e *Entry) {
	delete(c.entries, e.path)
	if c.recent == e {
		c.recent = nil
	}
}

func (e *Entry) unlink() {
	e.older.newer, e.newer.older = e.newer, e.older
	e.older, e.newer = nil, nil
}
