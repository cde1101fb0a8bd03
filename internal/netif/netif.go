// Package netif follows an address of this host from one network interface to the next.
//
// Sockets and CM ids remember an interface by its index, and nothing tells them when it is deleted
// and made again. Their owners learn of that from [Follow].
package netif

import (
	"net/netip"
	"slices"
	"strconv"
)

// Change says what has happened to an address. If none of its fields is set, the address has been
// removed.
type Change struct {
	// Left means that the address's interface has been deleted, or that another interface has the
	// address now.
	Left bool
	// Arrived means that the address is on another interface than before.
	Arrived bool
	// Down means that the address's interface is down.
	Down bool
	// Usable means that the interface is up and has the address.
	Usable bool
}

// snapshot is a namespace's interfaces at one moment, by index.
type snapshot map[int]*iface

type iface struct {
	name  string
	up    bool
	mtu   int
	addrs []netip.Addr
}

// has reports whether the interface with that index has addr. If addr has a zone, the zone must be
// the interface's name or index.
func (s snapshot) has(index int, addr netip.Addr) bool {
	candidate := s[index]
	if candidate == nil || !slices.Contains(candidate.addrs, addr.WithZone("")) {
		return false
	}
	zone := addr.Zone()
	return zone == "" || zone == candidate.name || zone == strconv.Itoa(index)
}

// location is where an address is, and the state of its interface.
type location struct {
	// index is the interface that had the address last, or 0 if that interface is gone.
	index int
	mtu   int
	// present means that the interface still has the address.
	present bool
	up      bool
}

// locate finds addr, which was last on the interface with the index before. If several interfaces
// have it, locate prefers one that is up, and among equals the one that had it before.
func (s snapshot) locate(addr netip.Addr, before int) location {
	var found location
	if s[before] != nil {
		found = s.locationOn(before, s.has(before, addr))
	}
	for index, candidate := range s {
		if found.usable() {
			break
		}
		wouldBeBetter := candidate.up || !found.present
		if wouldBeBetter && s.has(index, addr) {
			found = s.locationOn(index, true)
		}
	}
	return found
}

func (s snapshot) locationOn(index int, present bool) location {
	return location{index: index, mtu: s[index].mtu, present: present, up: s[index].up}
}

func (l location) usable() bool { return l.present && l.up }

// since describes how l differs from the same address's earlier location.
func (l location) since(before location) Change {
	moved := l.index != before.index
	return Change{
		Left:    moved && before.index != 0,
		Arrived: moved && l.index != 0,
		Down:    l.index != 0 && !l.up,
		Usable:  l.usable(),
	}
}
