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
	// place is nil while the entry is pinned.
	place *list.Element
}

// Expired reports whether the entry has been taken out of use.
func (e *Entry) Expired() bool { return e.expired }

// Cache finds entries by path, and evicts the one that has been unused longest.
type Cache struct {
	limit   int
	entries map[verbs.AHAttr]*Entry
	// pins counts the calls of Pin for each path, and pinned the entries of those paths.
	pins   map[verbs.AHAttr]int
	pinned int
	// recent spares a run of sends to one peer the map.
	recent *Entry
	// order has every entry that is not pinned, expired or not, by the time of its last release.
	order list.List
	// unused is the handles that have expired and have no user.
	unused []*verbs.AH
}

// New makes a cache of up to limit entries, and any number of pinned ones.
func New(limit int) *Cache {
	return &Cache{limit: limit, entries: map[verbs.AHAttr]*Entry{}, pins: map[verbs.AHAttr]int{}}
}

// Len returns the number of entries that have not expired.
func (c *Cache) Len() int { return len(c.entries) }

// Pin keeps path's entry, now or once it is added, out of the limit and from being evicted. Pins nest.
func (c *Cache) Pin(path verbs.AHAttr) {
	c.pins[path]++
	if e := c.entries[path]; e != nil && e.place != nil {
		c.order.Remove(e.place)
		e.place = nil
		c.pinned++
	}
}

// Unpin undoes Pin. An entry for which the limit has no room expires.
func (c *Cache) Unpin(path verbs.AHAttr) {
	c.pins[path]--
	if c.pins[path] > 0 {
		return
	}
	delete(c.pins, path)
	if e := c.entries[path]; e != nil {
		c.enlist(e)
		if len(c.entries)-c.pinned > c.limit {
			c.Expire(e)
		}
	}
}

// enlist gives a pinned entry a place in the order.
func (c *Cache) enlist(e *Entry) {
	if e.place == nil {
		e.place = c.order.PushBack(e)
		c.pinned--
	}
}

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
	if c.pins[path] > 0 {
		e = &Entry{path: path, users: 1}
		c.entries[path] = e
		c.pinned++
		return e, nil
	}
	if len(c.entries)-c.pinned >= c.limit {
		oldest := c.longestUnused()
		if oldest == nil {
			return nil, nil
		}
		evicted, oldest.AH = oldest.AH, nil
		c.Expire(oldest)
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
	case e.expired:
		c.discard(e)
	case e.AH == nil:
		c.Expire(e)
	case e.place != nil:
		c.order.MoveToBack(e.place)
	}
}

// Expire takes an entry out of use. If it has users, it lasts until its last Release.
func (c *Cache) Expire(e *Entry) {
	if e.expired {
		return
	}
	c.enlist(e)
	e.expired, c.recent = true, nil
	delete(c.entries, e.path)
	if e.users == 0 {
		c.discard(e)
	}
}

// ExpireAll is Expire for every entry.
func (c *Cache) ExpireAll() {
	for _, e := range c.entries {
		c.Expire(e)
	}
}

// ExpireUnpinned is Expire for every entry that is not pinned.
func (c *Cache) ExpireUnpinned() {
	for _, e := range c.entries {
		if e.place != nil {
			c.Expire(e)
		}
	}
}

// TakeExpired returns the expired handles that have no user, to be destroyed, or nil.
func (c *Cache) TakeExpired() (unused []*verbs.AH) {
	unused, c.unused = c.unused, nil
	return unused
}

// TakeAll returns every handle, to be destroyed. Only Release may follow.
func (c *Cache) TakeAll() []*verbs.AH {
	c.ExpireAll()
	for c.order.Len() > 0 {
		c.discard(c.order.Front().Value.(*Entry))
	}
	return c.TakeExpired()
}

func (c *Cache) discard(e *Entry) {
	c.order.Remove(e.place)
	if e.AH != nil {
		c.unused = append(c.unused, e.AH)
	}
}
