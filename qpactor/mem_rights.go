package qpactor

import "github.com/rdmaloop/rdmaloop/verbs"

// Rights is what peers may do to a region.
type Rights uint8

const (
	// AllowRead lets peers READ.
	AllowRead Rights = 1 << iota
	// AllowWrite lets peers WRITE.
	AllowWrite
	// AllowAtomic lets peers use fetch-add and compare-swap.
	AllowAtomic

	// AllowRelaxedOrdering lets the device's writes reach the region's memory in any order, which
	// is faster on some hosts. The arrival of a WRITE's last byte then says nothing about its other
	// bytes. Of two WRITEs to the same bytes either can win, unless the peer awaits an answer from
	// this side between them. Peers are not told of this flag, and a device may ignore it.
	AllowRelaxedOrdering Rights = 1 << 7

	// remoteRights are the rights that go into a descriptor.
	remoteRights = AllowRead | AllowWrite | AllowAtomic
)

// access returns what a registration needs for these rights. Verbs allows remote writes and atomics
// only together with local writes.
func (r Rights) access() (access verbs.Access) {
	if r&AllowRead != 0 {
		access |= verbs.AccessRemoteRead
	}
	if r&AllowWrite != 0 {
		access |= verbs.AccessRemoteWrite | verbs.AccessLocalWrite
	}
	if r&AllowAtomic != 0 {
		access |= verbs.AccessRemoteAtomic | verbs.AccessLocalWrite
	}
	if r&AllowRelaxedOrdering != 0 {
		access |= verbs.AccessRelaxedOrdering
	}
	return access
}
