//go:build cgo && linux

package rdmacore

/*
#include <net/if.h>
#include "abi.h"
*/
import "C"

import (
	"encoding/binary"
	"net"
	"net/netip"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// networkOrder converts a port from host to network byte order, or back.
func networkOrder(port uint16) uint16 {
	var bytes [2]byte
	binary.BigEndian.PutUint16(bytes[:], port)
	return binary.NativeEndian.Uint16(bytes[:])
}

func toSockaddr(addr netip.AddrPort) (*C.struct_sockaddr_storage, error) {
	to := new(C.struct_sockaddr_storage)
	ip := addr.Addr().Unmap()
	port := networkOrder(addr.Port())
	switch {
	case ip.Is4():
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(to)) = unix.RawSockaddrInet4{
			Family: unix.AF_INET, Port: port, Addr: ip.As4(),
		}
	case ip.Is6():
		scope, err := zoneIndex(ip.Zone())
		if err != nil {
			return nil, err
		}
		*(*unix.RawSockaddrInet6)(unsafe.Pointer(to)) = unix.RawSockaddrInet6{
			Family: unix.AF_INET6, Port: port, Addr: ip.As16(), Scope_id: scope,
		}
	default:
		return nil, errs.Invalid("no IP address given")
	}
	return to, nil
}

func zoneIndex(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	if ifc, err := net.InterfaceByName(zone); err == nil {
		return uint32(ifc.Index), nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	return 0, errs.Invalid("there is no interface %q", zone)
}

func fromSockaddr(from *C.struct_sockaddr_storage) netip.AddrPort {
	switch from.ss_family {
	case unix.AF_INET:
		in := (*unix.RawSockaddrInet4)(unsafe.Pointer(from))
		return netip.AddrPortFrom(netip.AddrFrom4(in.Addr), networkOrder(in.Port))
	case unix.AF_INET6:
		in := (*unix.RawSockaddrInet6)(unsafe.Pointer(from))
		ip := netip.AddrFrom16(in.Addr).Unmap()
		if in.Scope_id != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(zoneName(in.Scope_id))
		}
		return netip.AddrPortFrom(ip, networkOrder(in.Port))
	default:
		return netip.AddrPort{}
	}
}

// zoneName returns the name of the interface with the given index. It runs inside Next, which must
// be fast, so it asks about that one interface, where package net would list them all.
func zoneName(index uint32) string {
	var name [C.IF_NAMESIZE]C.char
	if C.if_indextoname(C.uint(index), &name[0]) == nil {
		return strconv.FormatUint(uint64(index), 10)
	}
	return C.GoString(&name[0])
}
