// Package netif follows addresses of this host from one network interface to the next. Sockets and
// CM ids keep an interface by its index, and are not told when it is deleted and made again.
package netif

import (
	"net/netip"
	"slices"
	"strconv"
)

// Change is news of an address. With none of its fields set, the address has been removed.
type Change struct {
	// Left means that the address's interface has been deleted, or that another has the address now.
	Left bool
	// Arrived means that the address is on another interface than before.
	Arrived bool
	// Down means that the address's interface is down, and Usable that it is up and has the address.
	Down, Usable bool
}

// host is the interfaces at one moment, by index.
type host map[int]*link

type link struct {
	name  string
	up    bool
	mtu   int
	addrs []netip.Addr
}

// has reports whether the interface with that index has addr, whose zone may name it.
func (h host) has(index int, addr netip.Addr) bool {
	l, zone := h[index], addr.Zone()
	return l != nil && slices.Contains(l.addrs, addr.WithZone("")) && (zone == "" || zone == l.name || zone == strconv.Itoa(index))
}

// place is where an address stands. index is the interface that had it last, or 0 if that is gone.
type place struct {
	index, mtu  int
	present, up bool
}

// locate finds addr. Of several interfaces that have it, one that is up goes first, and then the one that had it before.
func (h host) locate(addr netip.Addr, before int) place {
	var found place
	if h[before] != nil {
		found = h.place(before, h.has(before, addr))
	}
	for index, l := range h {
		if found.usable() {
			break
		}
		if (l.up || !found.present) && h.has(index, addr) {
			found = h.place(index, true)
		}
	}
	return found
}

func (h host) place(index int, present bool) place {
	return place{index: index, mtu: h[index].mtu, present: present, up: h[index].up}
}

func (p place) usable() bool { return p.present && p.up }

func (p place) since(before place) Change {
	moved := p.index != before.index
	return Change{
		Left: moved && before.index != 0, Arrived: moved && p.index != 0,
		Down: p.index != 0 && !p.up, Usable: p.usable(),
	}
}
