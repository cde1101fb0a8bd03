package cmevents

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// Family restricts a name, or an empty host, to one version of IP, as the networks "tcp4" and
// "tcp6" do in package net.
type Family uint8

// The families.
const (
	AnyFamily Family = iota
	IPv4
	IPv6
)

// String names the family.
func (f Family) String() string {
	switch f {
	case AnyFamily:
		return "IPv4 or IPv6"
	case IPv4:
		return "IPv4"
	case IPv6:
		return "IPv6"
	default:
		return fmt.Sprintf("Family(%d)", uint8(f))
	}
}

// Includes reports whether addr is of the family. An IPv4-mapped address counts as IPv4.
func (f Family) Includes(addr netip.Addr) bool {
	switch f {
	case AnyFamily:
		return true
	case IPv4:
		return addr.Unmap().Is4()
	case IPv6:
		return addr.Unmap().Is6()
	default:
		return false
	}
}

// Resolve turns "host:port" into one address. The host may be an IP address or a name, whose IPv4
// address is preferred. An empty host gives the wildcard 0.0.0.0. The port may be a number or a
// service name.
//
// To read an address as package net does, use [ResolveAll] for a dial and [ResolveLocal] for a
// listener.
func Resolve(ctx context.Context, address string) (netip.AddrPort, error) {
	addrs, err := ResolveAll(ctx, AnyFamily, address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	return addrs[0], nil
}

// ResolveAll returns the addresses that a dial to "host:port" should try, in order. There is at
// least one. A name's IPv4 and IPv6 addresses alternate, starting with IPv4.
func ResolveAll(ctx context.Context, family Family, address string) ([]netip.AddrPort, error) {
	hosts, port, err := resolve(ctx, family, address)
	if err != nil {
		return nil, &Error{Op: fmt.Sprintf("resolve %q", address), Err: err}
	}
	if hosts[0] == netip.IPv6Unspecified() && family == AnyFamily {
		// A listener on both families reports :: as its address, even on a host that has no IPv6
		// address. So a dial to :: tries IPv4 too.
		hosts = append(hosts, netip.IPv4Unspecified())
	}
	addrs := make([]netip.AddrPort, len(hosts))
	for i, host := range hosts {
		addrs[i] = netip.AddrPortFrom(host, port)
	}
	return addrs, nil
}

// ResolveLocal returns the address that a listener at "host:port" should bind. What an empty host
// gives depends on the family:
//
//   - [AnyFamily] gives ::, on which [ID.Bind] takes both families. On a system without IPv6 it
//     gives 0.0.0.0.
//   - [IPv4] gives 0.0.0.0.
//   - [IPv6] gives ::. Call [ID.SetIPv6Only] too, or the listener will also take IPv4.
func ResolveLocal(ctx context.Context, family Family, address string) (netip.AddrPort, error) {
	addrs, err := ResolveAll(ctx, family, address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	if host, _, _ := net.SplitHostPort(address); host == "" && family == AnyFamily && systemHasIPv6() {
		return netip.AddrPortFrom(netip.IPv6Unspecified(), addrs[0].Port()), nil
	}
	return addrs[0], nil
}

func systemHasIPv6() bool {
	fd, err := syscall.Socket(syscall.AF_INET6, syscall.SOCK_DGRAM, 0)
	if err == nil {
		_ = syscall.Close(fd) // It was never used.
	}
	return !isAny(err, syscall.EAFNOSUPPORT, syscall.EPROTONOSUPPORT, syscall.EPERM, syscall.EACCES)
}

func resolve(ctx context.Context, family Family, address string) ([]netip.Addr, uint16, error) {
	if family > IPv6 {
		return nil, 0, errs.Invalid("unknown %s; use AnyFamily, IPv4 or IPv6", family)
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, 0, fmt.Errorf("%w; write host:port, [IPv6]:port or :port", err)
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "", service)
	if err != nil {
		return nil, 0, err
	}
	hosts, err := lookupHost(ctx, family, host)
	if err != nil {
		return nil, 0, err
	}
	hosts = slices.DeleteFunc(hosts, func(a netip.Addr) bool { return !family.Includes(a) })
	if len(hosts) == 0 {
		return nil, 0, &net.AddrError{Err: "no " + family.String() + " address", Addr: host}
	}
	return interleaveFamilies(hosts), uint16(port), nil
}

func lookupHost(ctx context.Context, family Family, host string) ([]netip.Addr, error) {
	literal, err := netip.ParseAddr(host)
	switch {
	case host == "" && family == IPv6:
		return []netip.Addr{netip.IPv6Unspecified()}, nil
	case host == "", literal.IsUnspecified() && family == IPv4:
		return []netip.Addr{netip.IPv4Unspecified()}, nil
	case err == nil:
		return []netip.Addr{literal.Unmap()}, nil
	}
	// LookupNetIP would drop the zones.
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	var hosts []netip.Addr
	for _, ip := range found {
		if addr, ok := netip.AddrFromSlice(ip.IP); ok {
			hosts = append(hosts, addr.Unmap().WithZone(ip.Zone))
		}
	}
	return hosts, err
}

// interleaveFamilies alternates IPv4 and IPv6 addresses, so that a family that leads nowhere cannot
// use up a dial's time. It also drops duplicates.
func interleaveFamilies(hosts []netip.Addr) []netip.Addr {
	var v4, v6, mixed []netip.Addr
	for i, host := range hosts {
		switch {
		case slices.Contains(hosts[:i], host):
		case host.Is4():
			v4 = append(v4, host)
		default:
			v6 = append(v6, host)
		}
	}
	for i := range max(len(v4), len(v6)) {
		if i < len(v4) {
			mixed = append(mixed, v4[i])
		}
		if i < len(v6) {
			mixed = append(mixed, v6[i])
		}
	}
	return mixed
}
