//go:build linux

package cm

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// discardPort is the destination port of a socket that only asks for a route. Any port would do.
const discardPort = 9

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

func (i *id) Route() provider.Route {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.route
}

// setRoute records the id's addresses. Any local address but a wildcard ties the id to the device.
func (i *id) setRoute(local, remote netip.AddrPort) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.route = provider.Route{Local: local, Remote: remote}
	if !local.Addr().IsUnspecified() {
		i.route.Device = i.manager.device
		i.route.Port = base.Port
	}
}

// localAddr returns the id's address, and for a UD id its interface. It is zero until the id has a
// device. It may ask the kernel, so it must be called without the manager's lock.
func (i *id) localAddr() sock.LocalAddr {
	route := i.Route()
	switch {
	case route.Device == nil:
		return sock.LocalAddr{}
	case i.reliable():
		return sock.LocalAddr{Addr: route.Local.Addr()}
	}
	return sock.FindLocal(route.Local.Addr())
}

func (i *id) Bind(addr netip.AddrPort) error {
	return i.whileOpen(func() error { return i.bind(unmap(addr)) })
}

func (i *id) bind(addr netip.AddrPort) error {
	switch {
	case i.state != idle:
		return errs.Invalid("the id is bound already")
	case !addr.IsValid():
		return errs.Invalid("no address to bind")
	case addr.Addr().IsMulticast():
		return fmt.Errorf("%v is a group, not an address of this host: %w", addr.Addr(), unix.EADDRNOTAVAIL)
	}
	if err := i.openSocket(addr, portAtBind); err != nil {
		return err
	}
	if !i.reliable() {
		if err := i.refuseLookups(); err != nil {
			i.closeSocket()
			return err
		}
	} else if i.reuseAddr {
		i.manager.reusers[i] = struct{}{}
	}
	i.state = bound
	i.setRoute(sock.BoundAddr(i.fd), netip.AddrPort{})
	return nil
}

// portChoice says when the kernel picks the port of a TCP socket that is bound to port 0.
type portChoice uint8

const (
	portAtBind portChoice = iota
	// portAtConnect lets one port serve many destinations.
	portAtConnect
)

// openSocket gives the id a socket that is bound to addr.
func (i *id) openSocket(addr netip.AddrPort, choice portChoice) error {
	kind := unix.SOCK_DGRAM
	if i.reliable() {
		kind = unix.SOCK_STREAM
	}
	fd, err := sock.New(addr.Addr(), kind)
	if err != nil {
		return err
	}
	if addr.Addr().Is6() {
		sock.SetFlag(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, i.ipv6Only)
	}
	if i.reliable() {
		err = i.bindTCP(fd, addr, choice)
	} else {
		err = sock.Bind(fd, sock.NewAddress(addr))
	}
	if err != nil {
		sock.Close(fd)
		return err
	}
	i.fd = fd
	return nil
}

// bindTCP binds fd by the rule of the RDMA CM: another id keeps its port, but the connections that
// an earlier listener left behind do not.
func (i *id) bindTCP(fd int, addr netip.AddrPort, choice portChoice) error {
	if i.reuseAddr {
		sock.SetFlag(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, true)
	}
	sock.SetFlag(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, true)
	sock.SetFlag(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, choice == portAtConnect)
	err := sock.Bind(fd, sock.NewAddress(addr))
	if !errors.Is(err, unix.EADDRINUSE) || i.manager.heldByReuser(addr) {
		return err
	}
	// Past connections may be all that holds the port. SO_REUSEADDR gets past them, and is then
	// restored, so that it does not let other ids share the port.
	sock.SetFlag(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, true)
	err = sock.Bind(fd, sock.NewAddress(addr))
	sock.SetFlag(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, i.reuseAddr)
	return err
}

// heldByReuser reports whether an id that allows reuse is bound to addr. The kernel cannot tell
// such an id from a past connection, because both have SO_REUSEADDR.
func (m *Manager) heldByReuser(addr netip.AddrPort) bool {
	for other := range m.reusers {
		held := other.route.Local
		overlaps := held == addr || held.Addr().IsUnspecified() || addr.Addr().IsUnspecified()
		if held.Port() == addr.Port() && overlaps {
			return true
		}
	}
	return false
}

func (i *id) closeSocket() {
	if i.fd != sock.None {
		i.pump.Forget(i.fd)
		sock.Close(i.fd)
		i.fd = sock.None
	}
}

func (i *id) ResolveAddr(src, dst netip.AddrPort, _ time.Duration) error {
	return i.whileOpen(func() error { return i.resolve(unmap(src), unmap(dst)) })
}

func (i *id) resolve(src, dst netip.AddrPort) error {
	if !dst.IsValid() {
		return errs.Invalid("no address to resolve")
	}
	if i.state == idle && src.IsValid() {
		if err := i.bind(src); err != nil {
			return err
		}
	}
	local := i.route.Local
	switch {
	case i.state != idle && i.state != bound:
		return errs.Invalid("the id is listening, or has resolved an address already")
	case local.IsValid() && local.Addr().Is4() != dst.Addr().Is4():
		return errs.Invalid("the source %v and the destination %v are of different families", local.Addr(), dst.Addr())
	}
	source := dst.Addr()
	if opened := i.openOnLoopback(dst.Addr()); !opened {
		var err error
		source, err = findSource(local.Addr(), dst.Addr())
		if err != nil {
			i.report(provider.Event{Type: provider.EventAddrError, Status: eventStatus(err), Cause: err})
			return nil
		}
	}
	// The socket is made now, so that it is in the network namespace where the route was found.
	if i.fd == sock.None && !dst.Addr().IsMulticast() {
		if err := i.openSocket(netip.AddrPortFrom(source, 0), portAtConnect); err != nil {
			return err
		}
	}
	i.state = addrResolved
	i.peer = sock.NewAddress(dst)
	i.setRoute(netip.AddrPortFrom(source, local.Port()), dst)
	i.report(provider.Event{Type: provider.EventAddrResolved})
	return nil
}

// openOnLoopback gives an unbound id a socket on dest, if that is the loopback interface's own
// address and the interface is up. Such an address is its own source, so the dial does without the
// extra socket of findSource. It reports whether it opened the socket.
func (i *id) openOnLoopback(dest netip.Addr) (opened bool) {
	if i.fd != sock.None || (dest != sock.Loopback4() && dest != netip.IPv6Loopback()) {
		return false
	}
	if err := i.openSocket(netip.AddrPortFrom(dest, 0), portAtConnect); err != nil {
		return false
	}
	if !sock.LoopbackIsUp(i.fd) {
		i.closeSocket()
	}
	return i.fd != sock.None
}

// findSource asks the routing table which local address reaches dest, and sends nothing. from is
// the address to which the id is bound, and may be zero or a wildcard.
func findSource(from, dest netip.Addr) (netip.Addr, error) {
	if from.IsLoopback() && !dest.IsLoopback() && !dest.IsMulticast() {
		return netip.Addr{}, fmt.Errorf("%v cannot be reached from loopback: %w", dest, unix.ENETUNREACH)
	}
	fd, err := sock.New(dest, unix.SOCK_DGRAM)
	if err != nil {
		return netip.Addr{}, err
	}
	defer sock.CloseUnicast(fd)
	if from.IsValid() && !from.IsUnspecified() {
		if dest.IsMulticast() {
			return from, nil
		}
		if err := sock.Bind(fd, sock.NewAddress(netip.AddrPortFrom(from, 0))); err != nil {
			return netip.Addr{}, err
		}
	}
	err = sock.Connect(fd, sock.NewAddress(netip.AddrPortFrom(dest, discardPort)))
	if err == nil {
		return sock.BoundAddr(fd).Addr(), nil
	}
	if !dest.IsMulticast() {
		return netip.Addr{}, err
	}
	// With no route to a group, its members can only be on this host.
	if dest.Is4() {
		return sock.Loopback4(), nil
	}
	return netip.IPv6Loopback(), nil
}

func (i *id) ResolveRoute(time.Duration) error {
	return i.whileOpen(func() error {
		if i.state != addrResolved {
			return errs.Invalid("a route is resolved once, after the address")
		}
		i.state = routeResolved
		i.report(provider.Event{Type: provider.EventRouteResolved})
		return nil
	})
}
