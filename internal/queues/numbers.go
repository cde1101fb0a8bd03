package queues

import (
	"maps"
	"math/bits"
	"slices"
)

// numberTable finds a link by its QP's number, which is all that an SRQ's completions and
// asynchronous events carry. Numbers are recycled, so a link leaves the table only after its CQ has
// been polled past its last entry. The table belongs to the reactor.
type numberTable struct {
	links map[uint32]*Link
	// cache spares a message the map lookup. It is indexed by the low bits of the number, so its
	// length is a power of two. It has at least twice as many entries as there are links.
	cache []*Link
}

// find returns the link whose QP has that number, or nil.
func (t *numberTable) find(number uint32) *Link {
	if len(t.cache) == 0 {
		return nil
	}
	entry := t.cacheEntry(number)
	if link := *entry; link != nil && link.number == number {
		return link
	}
	*entry = t.links[number]
	return *entry
}

func (t *numberTable) cacheEntry(number uint32) **Link {
	return &t.cache[int(number)&(len(t.cache)-1)]
}

func (t *numberTable) add(link *Link) {
	if t.links == nil {
		t.links = map[uint32]*Link{}
	}
	t.links[link.number] = link
	if 2*len(t.links) > len(t.cache) {
		// The new cache starts empty, and find fills it again.
		nextPowerOfTwo := 1 << bits.Len(uint(len(t.links)))
		t.cache = make([]*Link, 4*nextPowerOfTwo)
	}
	*t.cacheEntry(link.number) = link
}

func (t *numberTable) remove(link *Link) {
	if t.links[link.number] == link {
		delete(t.links, link.number)
		*t.cacheEntry(link.number) = nil
	}
}

// all returns a copy of the list of links, so that the table may change while the caller visits
// them.
func (t *numberTable) all() []*Link { return slices.Collect(maps.Values(t.links)) }
