package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Dialer holds the options for dialling. The zero value works.
type Dialer struct {
	// Loop runs the connections, or else Group does, on each of its loops in rotation. Set at most
	// one of them. The loop or group stays yours to shut down. With neither, the package's shared
	// loop is used.
	Loop  *loop.Loop
	Group *loop.Group
	// Config describes the connections that carry the streams. These fields have another meaning or
	// default than in package qpactor:
	//
	//   - Raw is an error, because a stream needs the managed protocol.
	//   - MaxMessageSize is ignored, because a stream has no messages. A Write may have any size.
	//   - Inline is always on, so that a stream needs no worker. It puts no limit on your code.
	//   - Family is ignored if the network's name ends in 4 or 6.
	//   - CloseTimeout is 2 minutes by default.
	Config qpactor.Config
	// Linger is how long [Conn.Close] waits without progress: 3 s by default. If Linger is
	// negative, Close does not wait. If you set any positive value, Close also waits for the peer
	// to confirm the end of the stream, which by default it need not do.
	Linger time.Duration
	// Fallback, if set, lets a dial use plain TCP. Such a dial returns a [*net.TCPConn].
	Fallback *Fallback
	// TCPAddrs makes connections on the network "rdma" give their addresses as [*net.TCPAddr], as
	// those on "tcp" always do.
	TCPAddrs bool
}

// Dial connects to "host:port" on the package's shared loop, and returns a [*Conn]. It gives up
// when the handshake has taken 30 seconds. [DialContext] describes the networks.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext connects to "host:port" on the shared loop, and returns a [*Conn]. Once it has
// returned, ctx no longer matters.
//
// The network is "tcp" or "rdma". Both use RDMA, so the function fits http.Transport.DialContext.
// With "tcp" addresses are [*net.TCPAddr], and with "rdma" they are [Addr]. A suffix of 4 or 6
// picks the IP version.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial connects to "host:port" with d's options. It gives up after Config.HandshakeTimeout.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext connects to "host:port" with d's options. It returns a [*Conn], unless it has fallen
// back to TCP. Once it has returned, ctx no longer matters. The function [DialContext] describes
// the networks.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	s, err := newSettings(network, d.Config, d.Linger, d.TCPAddrs)
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	if d.Loop != nil && d.Group != nil {
		return nil, setupFailed("dial", errLoopAndGroup)
	}
	target := dialTarget{settings: s, userLoop: d.Loop, address: address}
	if d.Group != nil {
		target.userLoop = d.Group.Next()
	}
	if d.Fallback != nil {
		return d.Fallback.dial(ctx, target)
	}
	c, err := target.dialRDMA(ctx)
	if err != nil {
		return nil, setupFailed("dial", target.suggestFallback(err))
	}
	return c, nil
}

// dialTarget is the address of one dial, with the loop and the settings to use for it.
type dialTarget struct {
	settings *settings
	// userLoop is nil if the dial uses the shared loop.
	userLoop *loop.Loop
	address  string
}

// provider returns the provider of the dial's loop, without starting the shared loop.
func (t dialTarget) provider() (*verbs.Provider, error) {
	if t.userLoop != nil {
		return t.userLoop.Provider(), nil
	}
	return verbs.Open(verbs.Auto)
}

func (t dialTarget) dialRDMA(ctx context.Context) (*Conn, error) {
	l, releaseLoop, err := useLoop(t.userLoop)
	if err != nil {
		return nil, err
	}
	r := newReceiver(releaseLoop)
	handler := qpactor.Handler{OnMessage: r.onMessage, OnEOF: r.onEOF, OnClose: r.onClose}
	actor, err := qpactor.Dial(ctx, l, t.address, t.settings.config, handler)
	if err != nil {
		releaseLoop()
		return nil, explainFullBacklog(err)
	}
	return newConn(t.settings, actor, r), nil
}

// suggestFallback adds advice to a dial's error, if its cause may be that one host has no device.
func (t dialTarget) suggestFallback(err error) error {
	p, _ := t.provider() // If the provider cannot be opened, err already says so.
	if p == nil {
		return err
	}
	const remedy = "set Fallback at both ends"
	return fallback.Remedies{ClientLacksDevice: remedy, ServerLacksDevice: remedy}.Suggest(p, err)
}

// explainFullBacklog turns a rejection by a listener whose backlog is full into ErrOverloaded, so
// that it differs from a rejection by a server that does not want this client.
func explainFullBacklog(err error) error {
	rejection, ok := errors.AsType[*cmevents.RejectError](err)
	if !ok || string(rejection.PrivateData) != backlogFull {
		return err
	}
	failure, ok := errors.AsType[*qpactor.Error](err)
	if !ok {
		return err
	}
	cause := fmt.Errorf("%w: its accept backlog is full; try again, "+
		"or have the server call Accept sooner or raise ListenConfig.Backlog", qpactor.ErrOverloaded)
	return &qpactor.Error{Op: failure.Op, Addr: failure.Addr, Err: cause}
}
