package sys

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// TCPPortIsFree reports true if it is certain that no socket listens at addr on the named
// interface. An empty name means any interface, and an IPv6 address does not cover IPv4. It finds
// out by binding a socket, so it sends nothing.
func TCPPortIsFree(addr netip.AddrPort, interfaceName string) bool {
	var family int
	var sockaddr unix.Sockaddr
	if addr.Addr().Is4() {
		family = unix.AF_INET
		sockaddr = &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	} else {
		family = unix.AF_INET6
		sockaddr = &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd) //nolint:errcheck // It was never used.

	// These options narrow what the bind conflicts with. If one fails, a free port may look taken,
	// but a taken one never looks free.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
	_ = unix.BindToDevice(fd, interfaceName)
	return unix.Bind(fd, sockaddr) == nil
}
