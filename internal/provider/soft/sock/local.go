//go:build linux

package sock

import (
	"net"
	"net/netip"
	"slices"
)

const (
	// loopbackIndex is the index that Linux gives the loopback interface in every namespace.
	loopbackIndex = 1
	// maxGIDs is how many rows of the GID table an 8-bit index can name.
	maxGIDs = 256
)

// LocalAddr is an address of this host, with the interface that has it.
type LocalAddr struct {
	Addr netip.Addr
	// Interface is the interface's index, or 0 if that is not known.
	Interface int
	// GIDIndex is the address's row in the GID table. It is 0 if the address has no row.
	GIDIndex uint8
}

// LocalAddrs returns the addresses of the interfaces that are up, in the order of the device's GID
// table. If a sandbox hides the interfaces, it returns 127.0.0.1 alone.
func LocalAddrs() []LocalAddr {
	var found []LocalAddr
	interfaces, _ := net.Interfaces()
	for _, iface := range interfaces {
		if iface.Flags&net.FlagUp != 0 {
			found = appendAddrs(found, iface)
		}
	}
	if len(found) == 0 {
		return []LocalAddr{FindLocal(Loopback4())}
	}
	slices.SortStableFunc(found, func(a, b LocalAddr) int { return gidRank(a.Addr) - gidRank(b.Addr) })
	for i := range min(len(found), maxGIDs) {
		found[i].GIDIndex = uint8(i)
	}
	return found
}

func appendAddrs(found []LocalAddr, iface net.Interface) []LocalAddr {
	addrs, _ := iface.Addrs()
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.String())
		if err != nil {
			continue
		}
		addr := prefix.Addr()
		if NeedsZone(addr) {
			addr = addr.WithZone(iface.Name)
		}
		found = append(found, LocalAddr{Addr: addr, Interface: iface.Index})
	}
	return found
}

// gidRank orders the GID table: loopback first, IPv4 before IPv6, and link-local addresses last.
func gidRank(addr netip.Addr) int {
	switch {
	case addr.IsLoopback() && addr.Is4():
		return 0
	case addr.IsLoopback():
		return 1
	case addr.Is4():
		return 2
	case !NeedsZone(addr):
		return 3
	}
	return 4
}

// FindLocal finds the interface that has addr. If none has, the result's Interface is the one that
// addr's zone names, or 0 if there is no zone.
func FindLocal(addr netip.Addr) LocalAddr {
	if addr.IsLoopback() {
		return LocalAddr{Addr: addr, Interface: loopbackIndex}
	}
	for _, local := range LocalAddrs() {
		if local.Addr == addr {
			return local
		}
	}
	return LocalAddr{Addr: addr, Interface: int(zoneIndex(addr.Zone()))}
}
