// Package ahcache keeps a bounded set of address handles, and never gives up
// one that is in use. It makes and destroys none itself, since both are slow.
// It is not safe for concurrent use.
package ahcache

import (
	"container/list"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Entry is the place of one path's handle.
type Entry struct {
	// AH is nil until the entry's first user has made it.
	AH *verbs.AH

	path    verbs.AHAttr
	users   int
	expired bool
	place   *list.Element
}

// Cache finds entries by path, and evicts the one that has been unused longest.
type Cache struct {
	limit   int
	entries map[verbs.AHAttr]*Entry
	// recent spares a run of sends to one peer the map.
	recent *Entry
	// order has every entry, expired or not, by the time of its last release.
	order list.List
	// unused is the handles that have expired and have no user.
	unused []*verbs.AH
}

// New makes a cache of up to limit entries.
func New(limit int) *Cache { return &Cache{limit: limit, entries: map[verbs.AHAttr]*Entry{}} }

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
	e.users++
	return e
}

// Add makes an entry with one user for a path that has none, or returns nil if
// all are in use. The caller must destroy evicted, if there is one.
func (c *Cache) Add(path verbs.AHAttr) (e *Entry, evicted *verbs.AH) {
	if len(c.entries) >= c.limit {
		oldest := c.longestUnused()
		if oldest == nil {
			return nil, nil
		}
		c.forget(oldest)
		evicted = oldest.AH
	}
	e = &Entry{path: path, users: 1}
	c.entries[path], e.place = e, c.order.PushBack(e)
	return e, evicted
}

func (c *Cache) longestUnused() *Entry {
	for place := c.order.Front(); place != nil; place = place.Next() {
		if e := place.Value.(*Entry); e.users == 0 {
			return e
		}
	}
	return nil
}

// Release takes a user away. An entry that has expired, or never got its handle, goes with its last user.
func (c *Cache) Release(e *Entry) {
	switch e.users--; {
	case e.users > 0:
	case e.expired || e.AH == nil:
		c.discard(e)
	default:
		c.order.MoveToBack(e.place)
	}
}

// Expire takes every entry out of use. Those that have users last until their last Release.
func (c *Cache) Expire() {
	for _, e := range c.entries {
		if e.expired = true; e.users == 0 {
			c.discard(e)
		}
	}
	clear(c.entries)
	c.recent = nil
}

// TakeExpired returns the expired handles that have no user, to be destroyed, or nil.
func (c *Cache) TakeExpired() (unused []*verbs.AH) {
	unused, c.unused = c.unused, nil
	return unused
}

// TakeAll returns every handle, to be destroyed. Only Release may follow.
func (c *Cache) TakeAll() []*verbs.AH {
	for c.order.Len() > 0 {
		c.discard(c.order.Front().Value.(*Entry))
	}
	return c.TakeExpired()
}

func (c *Cache) discard(e *Entry) {
	c.forget(e)
	if e.AH != nil {
		c.unused = append(c.unused, e.AH)
	}
}

func (c *Cache) forget(e *Entry) {
	c.order.Remove(e.place)
	if !e.expired {
		delete(c.entries, e.path)
		c.recent = nil
	}
}
