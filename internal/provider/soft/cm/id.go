//go:build linux

package cm

import (
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/ud"
)

// idState is how far an id has come. It only rises.
type idState uint8

const (
	idle idState = iota
	bound
	listening
	addrResolved
	routeResolved
	// connecting is the state of a client that awaits the server's answer.
	connecting
	// requested is the state of a listener's new id, until it is accepted or rejected.
	requested
	// connected lasts beyond the end of the connection.
	connected
	// finished follows a rejection, a failed attempt or a datagram lookup.
	finished
)

const (
	// ipoibQKey is the customary qkey of an IPoIB broadcast group.
	ipoibQKey         = 0x0b1b
	defaultACKTimeout = 19
	maxACKTimeout     = 31
	defaultHopLimit   = 64
)

// id implements provider.ID and provider.QuickID. The manager's lock guards it.
type id struct {
	manager *Manager
	pump    *engine.Pump
	space   provider.PortSpace
	state   idState
	// fd is the id's socket, until a listener or a stream takes it.
	fd int
	// peer is the resolved address. Its zone is numbered as in the network namespace of the thread
	// that resolved it.
	peer sock.Address
	// madeQP is the QP that NewQP made, which may have been closed since. Use ownQP to read it.
	madeQP base.Transport
	// streamQP is the QP that the id connects. It is madeQP, or else the QP whose number Connect or
	// Accept was given.
	streamQP *rc.QP
	// rings is the policy that was in force when the handshake began.
	rings rc.RingPolicy

	tos, ackTimeout     uint8
	reuseAddr, ipv6Only bool

	listener *listener
	// While an attempt to connect is under way, an RC id has a handshake, a UD client has a lookup,
	// and a UD listener's new id has a lookupRequest.
	handshake     *handshake
	lookup        *lookup
	lookupRequest *lookupRequest

	groups map[netip.Addr]*ud.Membership

	// unfetched counts the id's events that are still on its channel.
	unfetched atomic.Int32

	// mu guards the fields below it, so that a QP can report its stream's end without the manager's
	// lock. Writing channel, closed or route takes both locks, so either lock is enough for reading
	// those three.
	mu      sync.Mutex
	channel *eventChannel
	closed  bool
	route   provider.Route
	// lingerer delivers the last bytes of a connection that has ended. It is nil if there
	// are none.
	lingerer *lingerer
	// disconnecting means that Disconnect has been called.
	disconnecting bool
	// catching is set while the next event is to go to caught, and not to the channel.
	catching bool
	caught   *provider.Event
}

func (c *eventChannel) NewID(space provider.PortSpace) (provider.ID, error) {
	if space != provider.SpaceTCP && space != provider.SpaceUDP && space != provider.SpaceIPoIB {
		return nil, errs.Invalid("unknown port space %#x", space)
	}
	if err := c.manager.base.Retain(&c.life); err != nil {
		return nil, err
	}
	return &id{
		manager:    c.manager,
		pump:       c.pump,
		channel:    c,
		space:      space,
		fd:         sock.None,
		ackTimeout: defaultACKTimeout,
	}, nil
}

// whileOpen takes the manager's lock and runs method, unless the id is closed.
func (i *id) whileOpen(method func() error) error {
	i.manager.mu.Lock()
	defer i.manager.mu.Unlock()
	if i.closed {
		return net.ErrClosed
	}
	return method()
}

// reliable reports whether the id is for RC, and not for UD.
func (i *id) reliable() bool { return i.space == provider.SpaceTCP }

func (i *id) qkey() uint32 {
	if i.space == provider.SpaceIPoIB {
		return ipoibQKey
	}
	return provider.DefaultQKey
}

// pathTo returns the attributes of an address handle that leads to dest.
func (i *id) pathTo(dest netip.Addr) provider.AHAttr {
	return provider.AHAttr{
		DestGID:      dest.As16(),
		HopLimit:     defaultHopLimit,
		TrafficClass: i.tos,
		Global:       true,
		Port:         base.Port,
	}
}

func (i *id) SetTOS(tos uint8) error {
	return i.whileOpen(func() error {
		i.tos = tos
		return nil
	})
}

func (i *id) applyTOS() {
	if i.tos != 0 {
		sock.SetTOS(i.fd, i.tos)
	}
}

func (i *id) SetACKTimeout(exponent uint8) error {
	return i.whileOpen(func() error {
		if !i.reliable() || exponent > maxACKTimeout {
			return errs.Invalid("an ACK timeout is for an RC id, and at most %d", maxACKTimeout)
		}
		i.ackTimeout = exponent
		return nil
	})
}

func (i *id) SetReuseAddr(on bool) error { return i.setBeforeBind(&i.reuseAddr, on) }
func (i *id) SetIPv6Only(on bool) error  { return i.setBeforeBind(&i.ipv6Only, on) }

func (i *id) setBeforeBind(option *bool, on bool) error {
	return i.whileOpen(func() error {
		if i.state != idle {
			return errs.Invalid("the option must be set before the id is bound")
		}
		*option = on
		return nil
	})
}

func (i *id) Close() error {
	if first, err := i.markClosed(); !first {
		return err
	}
	if l := i.currentLingerer(); l != nil {
		l.idClosed()
	}
	i.manager.base.Release(&i.channel.life)
	return nil
}

// markClosed is the part of Close that takes the manager's lock. It reports true if this call
// closed the id.
func (i *id) markClosed() (first bool, err error) {
	i.manager.mu.Lock()
	defer i.manager.mu.Unlock()
	if i.closed {
		return false, nil
	}
	if i.ownQP() != nil {
		return false, fmt.Errorf("close its QP first: %w", syscall.EBUSY)
	}
	i.destroy()
	return true, nil
}

// destroy ends whatever the id is doing, and frees all that it holds but its lingerer and channel.
func (i *id) destroy() {
	if i.state == requested {
		i.reject(nil)
	}
	delete(i.manager.reusers, i)
	i.abandonDial()
	i.stopAttempt()
	i.endStream()
	for group := range i.groups {
		i.leave(group)
	}
	i.mu.Lock()
	i.closed = true
	events := i.takeUnfetched()
	i.mu.Unlock()
	// Nobody else can close the ids of the requests that were never fetched.
	for _, event := range events {
		if request, _ := event.ID.(*id); request != i {
			request.destroy()
		}
	}
	if i.listener != nil {
		i.listener.close()
	}
}
