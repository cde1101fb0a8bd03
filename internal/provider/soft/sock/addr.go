//go:build linux

package sock

import (
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// Loopback4 returns 127.0.0.1.
func Loopback4() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

// AddrPort converts an address that a system call returned. It unmaps IPv4 addresses, and returns
// zero for an address that is not IP.
func AddrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		addr := netip.AddrFrom16(sa.Addr).Unmap()
		if sa.ZoneId != 0 {
			addr = addr.WithZone(ZoneName(sa.ZoneId))
		}
		return netip.AddrPortFrom(addr, uint16(sa.Port))
	}
	return netip.AddrPort{}
}

// NeedsZone reports whether addr has meaning only together with an interface.
func NeedsZone(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }

// zoneIndex returns the index of the interface that zone names or numbers. It returns 0 for an
// unknown zone, which the kernel then refuses.
func zoneIndex(zone string) uint32 {
	if zone == "" {
		return 0
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index)
	}
	if iface, err := net.InterfaceByName(zone); err == nil {
		return uint32(iface.Index)
	}
	return 0
}

// ZoneName returns the name of the interface with that index, or failing that the index in
// decimal. It asks the kernel about the one interface, whereas package net would list them all.
func ZoneName(index uint32) string {
	request, _ := unix.NewIfreq("") // It refuses only a long name.
	request.SetUint32(index)
	if fd, err := New(netip.IPv6Unspecified(), unix.SOCK_DGRAM); err == nil {
		defer Close(fd)
		if unix.IoctlIfreq(fd, unix.SIOCGIFNAME, request) == nil {
			return request.Name()
		}
	}
	return strconv.FormatUint(uint64(index), 10)
}
