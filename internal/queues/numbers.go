package queues

import (
	"maps"
	"math/bits"
	"slices"
)

// numberTable finds a link by its QP's number, which is all that an SRQ's
// completions and async events carry. Numbers are recycled, so a link leaves
// the table only after its CQ has been polled past its last entry.
type numberTable struct {
	links map[uint32]*Link
	// recent spares the hot path a map lookup.
	recent []*Link
}

func (t *numberTable) add(k *Link) {
	if t.links == nil {
		t.links = map[uint32]*Link{}
	}
	t.links[k.number] = k
	if 2*len(t.links) > len(t.recent) {
		t.recent = make([]*Link, 4<<bits.Len(uint(len(t.links))))
	}
	*t.cached(k.number) = k
}

func (t *numberTable) cached(number uint32) **Link { return &t.recent[int(number)&(len(t.recent)-1)] }

func (t *numberTable) find(number uint32) *Link {
	if len(t.recent) == 0 {
		return nil
	}
	cached := t.cached(number)
	if k := *cached; k != nil && k.number == number {
		return k
	}
	*cached = t.links[number]
	return *cached
}

func (t *numberTable) remove(k *Link) {
	if t.links[k.number] == k {
		delete(t.links, k.number)
		*t.cached(k.number) = nil
	}
}

func (t *numberTable) all() []*Link { return slices.Collect(maps.Values(t.links)) }
