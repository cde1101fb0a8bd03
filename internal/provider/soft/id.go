//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type idState uint8

const (
	idle idState = iota
	bound
	listening
	addrResolved
	routeResolved
	connecting
	// requested is a listener's new id, before its answer.
	requested
	// connected lasts beyond the connection's end.
	connected
	// finished follows a rejection, a failed attempt or a datagram lookup.
	finished
)

const (
	// ipoibQKey is the customary qkey of an IPoIB broadcast group.
	ipoibQKey         = 0x0b1b
	defaultACKTimeout = 19
	defaultHopLimit   = 64
)

// id is guarded by the device's cm lock.
type id struct {
	dev   *device
	pump  *pump
	space provider.PortSpace
	state idState
	// fd is the socket until a listener or a stream takes it.
	fd int
	// peer is the resolved address, with its zone as the resolving thread's network namespace numbers it.
	peer unix.Sockaddr
	// qp is the QP that the id made, and carrier the one that it connects.
	qp, carrier *qp

	tos, ackTimeout uint8
	reuse, v6Only   bool

	listener  *listener
	handshake *handshake
	lookup    *lookup
	groups    map[netip.Addr]membership

	unfetched atomic.Int32

	// mu lets a QP report without the cm lock. Writing channel, closed or route takes both.
	mu       sync.Mutex
	channel  *eventChannel
	closed   bool
	route    provider.Route
	lingerer *lingerer
	// parting says that Disconnect was called.
	parting bool
}

func (c *eventChannel) NewID(space provider.PortSpace) (provider.ID, error) {
	if space != provider.SpaceTCP && space != provider.SpaceUDP && space != provider.SpaceIPoIB {
		return nil, invalid("unknown port space %#x", space)
	}
	if err := c.dev.use(&c.life); err != nil {
		return nil, err
	}
	return &id{dev: c.dev, pump: c.pump, channel: c, space: space, fd: noSocket, ackTimeout: defaultACKTimeout}, nil
}

func (i *id) reliable() bool { return i.space == provider.SpaceTCP }

func (i *id) qkey() uint32 {
	if i.space == provider.SpaceIPoIB {
		return ipoibQKey
	}
	return provider.DefaultQKey
}

func (i *id) path(to netip.Addr) provider.AHAttr {
	return provider.AHAttr{DestGID: to.As16(), HopLimit: defaultHopLimit, TrafficClass: i.tos, Global: true, Port: 1}
}

func (i *id) Route() provider.Route {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.route
}

// link is zero until i has a device. It may ask the kernel, so it is called without the cm lock.
func (i *id) link() localAddr {
	switch route := i.Route(); {
	case route.Device == nil:
		return localAddr{}
	case i.reliable():
		return localAddr{addr: route.Local.Addr()}
	default:
		return linkOf(route.Local.Addr())
	}
}

func (i *id) setRoute(local, remote netip.AddrPort) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.route = provider.Route{Local: local, Remote: remote}
	if !local.Addr().IsUnspecified() {
		i.route.Device, i.route.Port = i.dev, 1
	}
}

func (i *id) Bind(addr netip.AddrPort) error {
	return i.locked(func() error { return i.bind(unmap(addr)) })
}

func (i *id) bind(addr netip.AddrPort) error {
	switch {
	case i.state != idle:
		return invalid("the id is bound already")
	case !addr.IsValid():
		return invalid("no address to bind")
	case addr.Addr().IsMulticast():
		return fmt.Errorf("%v is a group, not an address of this host: %w", addr.Addr(), syscall.EADDRNOTAVAIL)
	}
	if err := i.openSocket(addr, portAtBind); err != nil {
		return err
	}
	if !i.reliable() {
		if err := i.refuseLookups(); err != nil {
			i.closeSocket()
			return err
		}
	} else if i.reuse {
		i.dev.sharers[i] = struct{}{}
	}
	i.state = bound
	i.setRoute(localAddrOf(i.fd), netip.AddrPort{})
	return nil
}

// sharedByOthers reports whether ids that allow reuse hold addr. The kernel cannot tell them from past connections.
func (d *device) sharedByOthers(addr netip.AddrPort) bool {
	for other := range d.sharers {
		held := other.route.Local
		if held.Port() == addr.Port() && (held == addr || held.Addr().IsUnspecified() || addr.Addr().IsUnspecified()) {
			return true
		}
	}
	return false
}

// portChoice is when the kernel picks a TCP port for a socket that is bound to port 0.
type portChoice uint8

const (
	portAtBind portChoice = iota
	// A port chosen at connect can serve many destinations.
	portAtConnect
)

func (i *id) openSocket(addr netip.AddrPort, choice portChoice) error {
	kind := unix.SOCK_DGRAM
	if i.reliable() {
		kind = unix.SOCK_STREAM
	}
	fd, err := newSocket(addr.Addr(), kind)
	if err != nil {
		return err
	}
	if addr.Addr().Is6() {
		tune(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, flag(i.v6Only))
	}
	if i.reliable() {
		tune(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, flag(i.reuse))
		tune(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
		tune(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, flag(choice == portAtConnect))
	}
	if err = unix.Bind(fd, sockaddr(addr)); errors.Is(err, unix.EADDRINUSE) && i.reliable() && !i.dev.sharedByOthers(addr) {
		// An earlier listener's connections must not keep the port, but another id must.
		tune(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		err = unix.Bind(fd, sockaddr(addr))
		tune(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, flag(i.reuse))
	}
	if err != nil {
		closeSocket(fd)
		return err
	}
	i.fd = fd
	return nil
}

func (i *id) closeSocket() {
	if i.fd != noSocket {
		i.pump.forget(i.fd)
		closeSocket(i.fd)
		i.fd = noSocket
	}
}

func (i *id) ResolveAddr(src, dst netip.AddrPort, _ time.Duration) error {
	return i.locked(func() error { return i.resolve(unmap(src), unmap(dst)) })
}

func (i *id) resolve(src, dst netip.AddrPort) error {
	if !dst.IsValid() {
		return invalid("no address to resolve")
	}
	if i.state == idle && src.IsValid() {
		if err := i.bind(src); err != nil {
			return err
		}
	}
	local := i.route.Local
	switch {
	case i.state != idle && i.state != bound:
		return invalid("the id is listening, or has resolved an address already")
	case local.IsValid() && local.Addr().Is4() != dst.Addr().Is4():
		return invalid("the source %v and the destination %v are of different families", local.Addr(), dst.Addr())
	}
	source, err := sourceFor(local.Addr(), dst.Addr())
	if err != nil {
		i.report(provider.Event{Type: provider.EventAddrError, Status: status(err), Cause: err})
		return nil
	}
	// The socket is made now, so that it is in the network namespace where the route was found.
	if i.fd == noSocket && !dst.Addr().IsMulticast() {
		if err := i.openSocket(netip.AddrPortFrom(source, 0), portAtConnect); err != nil {
			return err
		}
	}
	i.state, i.peer = addrResolved, sockaddr(dst)
	i.setRoute(netip.AddrPortFrom(source, local.Port()), dst)
	i.report(provider.Event{Type: provider.EventAddrResolved})
	return nil
}

func (i *id) ResolveRoute(time.Duration) error {
	return i.locked(func() error {
		if i.state != addrResolved {
			return invalid("a route is resolved once, after the address")
		}
		i.state = routeResolved
		i.report(provider.Event{Type: provider.EventRouteResolved})
		return nil
	})
}

func (i *id) NewQP(domain provider.PD, config provider.QPConfig) (made provider.QP, err error) {
	link := i.link()
	err = i.locked(func() error {
		p, ok := domain.(*pd)
		switch {
		case !ok || p.dev != i.dev:
			return invalid("the PD is another device's")
		case !link.addr.IsValid():
			return invalid("the id has no device until it has an address other than the wildcard")
		case i.qp != nil:
			return invalid("the id has a QP already")
		case i.reliable() != (config.Type == provider.RC):
			return invalid("the QP's type does not suit the id's port space")
		}
		q, err := p.newQP(config, link)
		if err != nil {
			return err
		}
		q.owner, i.qp, made = i, q, q
		q.mu.Lock()
		defer q.mu.Unlock()
		q.attr.State, q.attr.Port = provider.StateInit, 1
		if q.ud != nil {
			q.attr.State, q.attr.QKey = provider.StateRTS, i.qkey()
			q.advance()
		}
		return nil
	})
	return made, err
}

func (i *id) QPAttr(state provider.QPState) (attr provider.QPAttr, mask provider.QPAttrMask, err error) {
	err = i.locked(func() error {
		attr, mask = provider.QPAttr{State: state, Port: 1}, provider.AttrState
		switch {
		case i.route.Device == nil || state < provider.StateInit || state > provider.StateRTS:
			return invalid("an id that has a device gives attributes for INIT, RTR and RTS")
		case state == provider.StateInit && i.reliable():
			attr.Access, mask = remoteAccess, mask|provider.AttrPKeyIndex|provider.AttrPort|provider.AttrAccess
		case state == provider.StateInit:
			attr.QKey, mask = i.qkey(), mask|provider.AttrPKeyIndex|provider.AttrPort|provider.AttrQKey
		case state == provider.StateRTS:
			mask |= provider.AttrSendPSN
		}
		return nil
	})
	return attr, mask, err
}

func (i *id) Establish() error {
	return i.locked(func() error { return invalid("iWARP connections are established without a connect response") })
}

func (i *id) NotifyEstablished() error { return i.locked(func() error { return nil }) }

func (i *id) SetTOS(tos uint8) error {
	return i.locked(func() error {
		i.tos = tos
		return nil
	})
}

func (i *id) SetACKTimeout(exponent uint8) error {
	return i.locked(func() error {
		if !i.reliable() || exponent > 31 {
			return invalid("an ACK timeout is for an RC id, and at most 31")
		}
		i.ackTimeout = exponent
		return nil
	})
}

func (i *id) SetReuseAddr(on bool) error { return i.setBeforeBind(&i.reuse, on) }
func (i *id) SetIPv6Only(on bool) error  { return i.setBeforeBind(&i.v6Only, on) }

func (i *id) setBeforeBind(option *bool, on bool) error {
	return i.locked(func() error {
		if i.state != idle {
			return invalid("the option must be set before the id is bound")
		}
		*option = on
		return nil
	})
}

func (i *id) Close() error {
	i.dev.cm.Lock()
	if i.closed || i.qp != nil {
		defer i.dev.cm.Unlock()
		if i.closed {
			return nil
		}
		return fmt.Errorf("close its QP first: %w", syscall.EBUSY)
	}
	l := i.destroy()
	i.dev.cm.Unlock()
	if l != nil {
		l.disown()
	}
	i.dev.unuse(&i.channel.life)
	return nil
}

// destroy releases all that i holds but its lingerer, which it returns.
func (i *id) destroy() *lingerer {
	if i.state == requested {
		i.refuse(nil)
	}
	delete(i.dev.sharers, i)
	i.abandonDial()
	i.stopAttempt()
	i.hangUp()
	for group := range i.groups {
		i.leave(group)
	}
	i.mu.Lock()
	i.closed = true
	events, l := i.withdraw(), i.lingerer
	i.mu.Unlock()
	for _, event := range events {
		if child, _ := event.ID.(*id); child != i {
			child.destroy()
		}
	}
	if i.listener != nil {
		i.listener.close()
	}
	return l
}
