package qpactor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
)

// firstFramePatience is how long a first frame may go unanswered where it can stall.
const firstFramePatience = 250 * time.Millisecond

// Dial connects to "host:port", until ctx ends or Config.HandshakeTimeout
// passes. Once it has returned, ctx no longer matters. A callback may call it,
// unless the loop is inline.
//
// A name's addresses are tried in turn, IPv4 first, until one accepts, or refuses for another reason
// than being full. Each gets an equal share of the time that the look-up has left, but at least 2 s.
// An empty host is this one. The dial is made in the calling thread's network namespace.
//
// A failed dial runs no callback. Its [*Error] matches [cmevents.ErrNoListener],
// [cmevents.ErrRejected] (and a [*cmevents.RejectError] has the server's private
// data), [cmevents.ErrUnreachable], [ErrNotManaged], [ErrOverloaded] or ctx's error.
func Dial(ctx context.Context, l *loop.Loop, address string, config Config, handler Handler) (*Conn, error) {
	set, err := newSettings(config, handler)
	if err != nil {
		return nil, dialFailed(l, netip.AddrPort{}, err)
	}
	return dial(ctx, l, address, search{set.Family, set.LocalAddr, set.HandshakeTimeout}, set.dialAddr)
}

// dial makes a connection or an endpoint by try, at the first of a name's addresses that answers.
func dial[Actor any](ctx context.Context, l *loop.Loop, address string, s search,
	try func(context.Context, *loop.Loop, netip.AddrPort) (*Actor, error),
) (*Actor, error) {
	var dialled *Actor
	remote, err := s.run(ctx, l, address, func(ctx context.Context, to netip.AddrPort) (err error) {
		dialled, err = try(ctx, l, to)
		return err
	})
	if err != nil {
		return nil, dialFailed(l, remote, err)
	}
	return dialled, nil
}

func dialFailed(l *loop.Loop, remote netip.AddrPort, cause error) error {
	reactorOf(l).Counters.FailedDials.Add(1)
	return &Error{"dial", remote, cause}
}

// dialAddr tries once more after a stale rejection. The peer then still had an aborted connection
// whose QP number the NIC has handed out again, and the rejection makes it let go of that one.
func (s *settings) dialAddr(ctx context.Context, l *loop.Loop, remote netip.AddrPort) (*Conn, error) {
	// This outlasts ctx a little, so that it is gaveUp which explains a dial that has run out of time.
	dialling, stop := context.WithCancel(context.Background())
	defer stop()
	for try := 1; ; try++ {
		c, err := startDial(dialling, l, remote, s)
		if err == nil {
			err = c.awaitOpen(ctx, func() error { return gaveUp(ctx, c.dialStepLocked(), c.id) })
		}
		rejection, rejected := errors.AsType[*cmevents.RejectError](err)
		if stale := rejected && rejection.Reason == cmevents.RejectStaleConnection; (!stale || try > 1) && !pickedPortIsTaken(err, try) {
			return c, err
		}
	}
}

// pickedPortIsTaken reports whether to let the CM pick another port. On kernel
// iWARP it picks without a look at TCP's sockets, whose ports it then needs.
func pickedPortIsTaken(err error, try int) bool {
	const mostTries = 8
	return try < mostTries && errors.Is(err, syscall.EADDRINUSE)
}

func startDial(dialling context.Context, l *loop.Loop, remote netip.AddrPort, set *settings) (*Conn, error) {
	id, err := reactorOf(l).NewID(cmevents.SpaceTCP)
	if err != nil {
		return nil, err
	}
	c := newConn(l, set, id, remote)
	c.dialling = dialling
	c.opening.expectWaiter()
	if err := c.join(); err != nil {
		reactorOf(l).CloseID(id)
		return nil, err
	}
	if err := resolveAddr(id, set.TOS, set.LocalAddr, remote); err != nil {
		c.abort(err)
	}
	return c, nil
}

// resolveAddr is a dial's first step. from may be the zero value.
func resolveAddr(id *cmevents.ID, tos uint8, from netip.Addr, remote netip.AddrPort) error {
	if err := setTOS(id, tos); err != nil {
		return err
	}
	return id.ResolveAddr(netip.AddrPortFrom(from, 0), remote, 0)
}

func (c *Conn) dialStepLocked() string {
	switch c.handshake.state {
	case cmResolvingAddr:
		return "resolve address"
	case cmResolvingRoute:
		return "resolve route"
	default:
		return "connect"
	}
}

// gaveUp explains a dial whose context has ended.
func gaveUp(ctx context.Context, step string, id *cmevents.ID) error {
	limit := context.Cause(ctx)
	if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("%s: %w", step, limit)
	}
	where := ""
	if dev := id.Device(); dev != nil {
		where = " on " + dev.String()
	}
	text := fmt.Sprintf("%s: timed out: no answer%s (%v); is the peer up, and on an RDMA network that this host reaches?", step, where, limit)
	return errs.Worded(errors.Join(cmevents.ErrUnreachable, os.ErrDeadlineExceeded, limit), "%s", text)
}

// connect goes on from a QP that is ready.
func (c *Conn) connect() {
	if c.device.Has(provider.QuirkDialNeedsProbe) {
		c.runStep(c.reactor.Lanes.Blocking, c.probePort, c.sendRequest)
	} else {
		c.sendRequest()
	}
}

func (c *Conn) sendRequest() {
	if !c.startLink() {
		return
	}
	param := c.connParam(c.settings.PrivateData)
	if c.managed {
		param.PrivateData = c.ownLimits().Offer(c.settings.PrivateData)
	}
	c.enterCM(cmConnecting)
	c.runStep(c.laneFor(c.reactor.Lanes.Setup), func() error { return dialError(c.id.Connect(param)) }, nil)
}

// accepted takes the server's acceptance.
func (c *Conn) accepted(e cmevents.Event) {
	agreement, err := c.settings.readHandshake(e.PrivateData)
	if err != nil {
		c.stop(err)
		return
	}
	c.handshake.agreement, c.handshake.peerDepth = agreement, e.Conn.InitiatorDepth
	c.actor.Lock()
	c.local, c.peerData = c.id.LocalAddr(), agreement.UserData
	c.meetPeerLocked()
	if c.managed {
		// The server opens on this first frame, which also lets kernel iWARP send.
		c.session.Ping()
	}
	c.actor.Unlock()
	c.announce()
	mayFollowUp := c.managed || c.device.Has(provider.QuirkSendsNoRTR)
	if mayFollowUp && c.stage == stageOpen && c.device.Has(provider.QuirkFirstFrameCanStall) {
		c.handshake.alarm.set(c.reactor, firstFramePatience, c.followFirstFrame)
	}
}

// followFirstFrame sends more bytes, which make a server read a first frame that it has overlooked.
func (c *Conn) followFirstFrame() {
	c.actor.Lock()
	defer c.actor.Unlock()
	switch {
	case c.signs.heardOnce:
	case c.managed:
		c.session.Ping()
		c.scheduleFlushLocked()
	case c.link.Sends() > 0 && c.link.Room():
		c.link.PostEmptyWrite()
	}
}

// dialError reads a managed listener's reason out of a rejection.
func dialError(err error) error {
	rejection, ok := errors.AsType[*cmevents.RejectError](err)
	if !ok {
		return err
	}
	refusal, ok := wire.ParseRefusal(rejection.PrivateData)
	switch {
	case !ok:
		return err
	case refusal.Reason == wire.ByApplication:
		return &cmevents.RejectError{Reason: rejection.Reason, PrivateData: refusal.Data}
	case refusal.Reason == wire.NotManaged:
		return fmt.Errorf("%w: %w", cmevents.ErrRejected, ErrNotManaged)
	case refusal.Reason == wire.BadHello:
		return fmt.Errorf("%w: %w: it says %q", cmevents.ErrRejected, ErrProtocol, refusal.Data)
	case refusal.Reason == wire.Overloaded || refusal.Reason == wire.ShuttingDown:
		return fmt.Errorf("%w: it says %q", ErrOverloaded, refusal.Data)
	default:
		return fmt.Errorf("%w: it says %q", cmevents.ErrRejected, refusal.Data)
	}
}
