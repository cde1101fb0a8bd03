package sys

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// TCPPortIsFree reports whether it is certain that no socket listens at addr on the named interface, which may be
// empty for any. It finds out by binding, so nothing is sent. An IPv6 address leaves IPv4 out.
func TCPPortIsFree(addr netip.AddrPort, interfaceName string) bool {
	family, at := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())})
	if addr.Addr().Is4() {
		family, at = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd) //nolint:errcheck // It was never used.
	// If one of these fails, more sockets count as holding the port.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1)
	_ = unix.BindToDevice(fd, interfaceName)
	return unix.Bind(fd, at) == nil
}
