package qpactor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/iwarpprobe"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file is the dialler's side of a connection's handshake, in the order in which it happens.

const (
	// mostPortTries is how often the CM may pick a local port that turns out to be taken.
	mostPortTries = 8
	// On a device where the server can overlook the first frame, a second follows after this long.
	firstFrameTimeout = 250 * time.Millisecond
)

// Dial connects to "host:port". It gives up when ctx ends or Config.HandshakeTimeout has passed.
// Once it has returned, ctx no longer matters. A callback may call it, unless the loop is inline.
//
// A name's addresses are tried in turn, IPv4 first, until a server accepts, or refuses the dial for
// any reason except being full or shutting down. Each address gets an equal share of the time that
// is left, but at least 2 s. An empty host means the local host. The dial is made in the calling
// thread's network namespace.
//
// A failed dial runs no callback. Its [*Error] matches [cmevents.ErrNoListener],
// [cmevents.ErrUnreachable], [cmevents.ErrRejected], [ErrNotManaged], [ErrOverloaded] or ctx's
// error. After a rejection, a [*cmevents.RejectError] has the server's private data.
func Dial(ctx context.Context, l *loop.Loop, address string, config Config, handler Handler) (*Conn, error) {
	s, err := newSettings(config, handler)
	if err != nil {
		return nil, dialFailed(l, netip.AddrPort{}, err)
	}
	d := &dialer{
		loop:       l,
		space:      cmevents.SpaceTCP,
		family:     s.Family,
		from:       s.LocalAddr,
		tos:        s.TOS,
		ackTimeout: s.ACKTimeout,
		timeout:    s.HandshakeTimeout,
		lane:       reactorOf(l).Lanes.Setup,
	}
	return dial(ctx, d, address, func(ctx context.Context, remote netip.AddrPort) (*Conn, error) {
		for try := 1; ; try++ {
			c, err := s.dialOnce(ctx, d, remote)
			if !pickedPortIsTaken(err, try) && !metStaleConnection(err, try) {
				return c, err
			}
		}
	})
}

// pickedPortIsTaken reports whether to let the CM pick another local port. On kernel iWARP it picks
// one without looking at the host's TCP sockets, and then needs that same TCP port.
func pickedPortIsTaken(err error, try int) bool {
	return try < mostPortTries && errors.Is(err, syscall.EADDRINUSE)
}

// metStaleConnection reports whether to try once more because the peer still had an aborted
// connection with the same QP number, which a NIC hands out again. Rejecting the first try makes
// the peer let go of that connection.
func metStaleConnection(err error, try int) bool {
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	return try == 1 && rejected && rejection.Reason == cmevents.RejectStaleConnection
}

func (s *settings) dialOnce(ctx context.Context, d *dialer, remote netip.AddrPort) (c *Conn, err error) {
	// This context is for probePort, and outlasts ctx a little. If the probe used ctx itself, its
	// error could get in ahead of the dial's own, which says better that time has run out.
	dialling, stop := context.WithCancel(context.Background())
	defer stop()
	err = d.attempt(ctx, func(ctx context.Context, a *attempt) error {
		if err := a.findRoute(ctx, remote); err != nil {
			return err
		}
		c = newConn(d.loop, s, a.id, remote)
		c.dialling = dialling
		c.opening.expectWaiter()
		return a.handOver(ctx, c, (*connEvents)(c))
	})
	return c, err
}

// finishDial makes the QP, and then sends the request. From here on, the dial runs on the reactor.
func (c *Conn) finishDial() {
	c.runSetupStep(c.prepare, func() {
		if c.device.Has(provider.QuirkDialNeedsProbe) {
			c.runStep(c.reactor.Lanes.Blocking, c.probePort, c.sendRequest)
		} else {
			c.sendRequest()
		}
	})
}

func (c *Conn) awaitDial(ctx context.Context) error {
	return c.awaitOpen(ctx, func(ctx context.Context) error { return gaveUp(ctx, "connect", c.id) })
}

// probePort fails unless the dialled port speaks iWARP, or is closed. The driver that needs this
// crashes the kernel if another protocol answers, and its connect to a silent host cannot be
// interrupted. Every dial probes anew, since a port can change hands. It may block until the dial
// is given up.
func (c *Conn) probePort() error {
	from := net.TCPAddrFromAddrPort(netip.AddrPortFrom(c.local.Addr(), 0))
	_, err := iwarpprobe.Run(c.dialling, net.Dialer{LocalAddr: from}, "tcp", c.id.RemoteAddr().String())
	if err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	return nil
}

func (c *Conn) sendRequest() {
	if !c.startLink() {
		return
	}
	privateData := c.settings.PrivateData
	if c.managed {
		privateData = c.ownLimits().Offer(privateData)
	}
	param := c.connParam(privateData)
	c.handshake.cm.Advance(lifecycle.Connecting)
	c.runCMStep(c.laneFor(c.reactor.Lanes.Setup), func() error { return explainRejection(c.id.Connect(param)) }, nil)
}

// dialEstablished takes the server's acceptance, and opens the connection.
func (c *Conn) dialEstablished(event cmevents.Event) {
	agreement, err := c.settings.readHandshake(event.PrivateData)
	if err != nil {
		c.stop(err)
		return
	}
	c.handshake.agreement = agreement
	c.handshake.peerDepth = event.Conn.InitiatorDepth
	c.actor.Lock()
	c.local = c.id.LocalAddr()
	c.peerData = agreement.UserData
	c.agreeWithPeerLocked()
	// Of the stacks that run on the host's TCP, only siw overlooks a first frame, and a server that
	// is known to wait for receives is not siw.
	firstFrameIsSafe := c.device.Has(provider.QuirkHostTCP) && c.link.Can(provider.CapWaitsForReceive)
	// The server opens when the first frame arrives. On kernel iWARP it may not send before.
	switch {
	case !c.managed:
	case firstFrameIsSafe:
		c.session.Greet()
	default:
		c.session.Ping()
	}
	c.actor.Unlock()
	c.announce()

	// On most iWARP devices the CM sends a raw connection's first frame. Where it does not, that is
	// the user's first message, which can stall as a managed connection's first frame can.
	mayFollowUp := c.managed || c.device.Has(provider.QuirkSendsNoRTR)
	mayStall := c.device.Has(provider.QuirkFirstFrameCanStall) && !firstFrameIsSafe
	if mayFollowUp && mayStall && c.life.IsOpen() {
		c.handshake.alarm.set(c.reactor, firstFrameTimeout, c.followFirstFrame)
	}
}

// followFirstFrame sends more bytes to a server that has said nothing yet. They make it read a
// first frame that it has overlooked.
func (c *Conn) followFirstFrame() {
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.handshake.heardFromPeer {
		return
	}
	if c.managed {
		c.session.Ping()
		c.scheduleFlushLocked()
	} else if c.link.Sends() > 0 && c.link.HasRoom() {
		c.link.AddEmptyWrite()
	}
}
