package qpactor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
)

// Dial connects to "host:port", until ctx ends or Config.HandshakeTimeout
// passes. Once it has returned, ctx no longer matters. A callback may call it,
// unless the loop is inline.
//
// A failed dial runs no callback. Its [*Error] matches [cmevents.ErrNoListener],
// [cmevents.ErrRejected] (and a [*cmevents.RejectError] has the server's private
// data), [cmevents.ErrUnreachable], [ErrNotManaged], [ErrOverloaded] or ctx's error.
func Dial(ctx context.Context, l *loop.Loop, address string, config Config, handler Handler) (*Conn, error) {
	remote, err := cmevents.Resolve(ctx, address)
	var c *Conn
	if err == nil {
		c, err = startDial(l, remote, config, handler)
	}
	if err == nil {
		err = c.awaitDial(ctx)
	}
	if err != nil {
		reactorOf(l).Counters.FailedDials.Add(1)
		return nil, &Error{"dial", remote, err}
	}
	return c, nil
}

func startDial(l *loop.Loop, remote netip.AddrPort, config Config, handler Handler) (*Conn, error) {
	set, err := newSettings(config, handler)
	if err != nil {
		return nil, err
	}
	if err := reactorOf(l).MayWait(); err != nil {
		return nil, err
	}
	id, err := reactorOf(l).NewID(cmevents.SpaceTCP)
	if err != nil {
		return nil, err
	}
	c, err := newConn(l, set, id, remote, func(c *Conn) {
		c.life.dialed, c.life.step = make(chan struct{}), "resolve address"
	})
	if err != nil {
		reactorOf(l).CloseID(id)
		return nil, err
	}
	var source netip.AddrPort
	if set.LocalAddr.IsValid() {
		source = netip.AddrPortFrom(set.LocalAddr, 0)
	}
	if err = set.setTOS(id); err == nil {
		err = id.ResolveAddr(source, remote, 0)
	}
	if err != nil {
		c.abort(err)
	}
	return c, nil
}

func (c *Conn) awaitDial(ctx context.Context) error {
	select {
	case <-c.life.dialed:
	case <-ctx.Done():
	}
	c.box.Lock()
	defer c.box.Unlock()
	if c.life.opened {
		return nil
	}
	if c.life.cause == nil && ctx.Err() != nil {
		cause := fmt.Errorf("%s: %w", c.life.step, context.Cause(ctx))
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			cause = c.dialTimeout(context.Cause(ctx))
		}
		c.abortLocked(cause)
	}
	return c.life.cause
}

// dialTimeout explains a dial that ran out of time. The lock must be held.
func (c *Conn) dialTimeout(limit error) error {
	where := ""
	if dev := c.id.Device(); dev != nil {
		where = " on " + dev.String()
	}
	text := fmt.Sprintf("%s: timed out: no answer%s (%v); is the peer up, and on an RDMA network that this host reaches?",
		c.life.step, where, limit)
	return &causes{text, []error{cmevents.ErrUnreachable, os.ErrDeadlineExceeded, limit}}
}

// causes is a message that matches several errors without repeating their words.
type causes struct {
	text string
	errs []error
}

func (e *causes) Error() string   { return e.text }
func (e *causes) Unwrap() []error { return e.errs }

func (c *Conn) addrResolved() {
	c.setStep("resolve route")
	c.slowly(c.r.Lanes.Setup, func() error { return c.id.ResolveRoute(0) }, nil)
}

func (c *Conn) routeResolved() {
	c.setStep("connect")
	c.slowly(c.r.Lanes.Setup, func() error {
		if err := c.takeDevice(); err != nil {
			return err
		}
		return c.makeLink()
	}, func() {
		if c.startLink() {
			param := c.connParam(c.set.PrivateData, wire.OldestVersion, wire.Version)
			c.life.asked = true
			c.slowly(c.connectLane(), func() error { return c.dialError(c.id.Connect(param)) }, nil)
		}
	})
}

// connectLane is for calls that wait for a dial's peer.
func (c *Conn) connectLane() *lane.Lane {
	if c.device.IsIWARP() && !c.device.Can(provider.CapWaitsForReceive) {
		return c.r.Lanes.Connect
	}
	return c.r.Lanes.Setup
}

func (c *Conn) setStep(step string) {
	c.box.Lock()
	defer c.box.Unlock()
	c.life.step = step
}

// answered takes the server's acceptance.
func (c *Conn) answered(e cmevents.Event) {
	c.box.Lock()
	c.local, c.peerData = c.id.LocalAddr(), e.PrivateData
	c.out.readDepth = uint8(min(c.shape.issues, e.Conn.InitiatorDepth))
	var err error
	if c.managed {
		var hello wire.Hello
		if hello, _, err = readHello(e.PrivateData); err == nil {
			c.meet(hello)
			// The server opens on this first frame, which also lets kernel iWARP send.
			c.flow.signals |= wire.Ping
		}
	}
	c.box.Unlock()
	if err != nil {
		c.stop(err)
		return
	}
	c.r.Lanes.Setup.Go(c.shortenRNRWait)
	c.open()
	c.repeatFirstFrame()
}

func readHello(privateData []byte) (hello wire.Hello, version uint8, err error) {
	if hello, err = wire.ParseHello(privateData); err == nil {
		version, err = hello.Agree()
	}
	if errors.Is(err, wire.ErrNoHello) {
		return hello, 0, ErrNotManaged
	} else if err != nil {
		return hello, 0, fmt.Errorf("%w: %w", ErrProtocol, err)
	}
	return hello, version, nil
}

// dialError reads a managed listener's reason out of a rejection.
func (c *Conn) dialError(err error) error {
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
