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
	// Loop runs the connections, or Group does, each loop in turn. They stay
	// yours to shut down. With neither, the shared loop is used.
	Loop  *loop.Loop
	Group *loop.Group
	// Config describes the connections below the streams. Raw is refused,
	// MaxMessageSize and Inline are ignored, and CloseTimeout is 2 minutes by default.
	Config qpactor.Config
	// Linger is how long [Conn.Close] waits without progress: 3 s by default. If negative, it
	// does not wait. If positive, it waits for the peer's word even where by default it would not.
	Linger time.Duration
	// Fallback, if set, lets a dial end in plain TCP. It then returns a [*net.TCPConn].
	Fallback *Fallback
	// TCPAddrs makes connections give their addresses as [*net.TCPAddr] on the network "rdma" too, as they do on "tcp".
	TCPAddrs bool
}

var errLoopAndGroup = errors.New("both Loop and Group are set; set at most one")

// Dial is [DialContext] with no limit but the handshake's 30 seconds.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext connects to "host:port" on the shared loop, and returns a
// [*Conn]. Once it has returned, ctx no longer matters.
//
// The network is "tcp" or "rdma". Both use RDMA, so the function fits http.Transport.DialContext.
// With "tcp" addresses are [*net.TCPAddr], and with "rdma" they are [Addr]. A suffix of 4 or 6 picks the IP version.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial is [Dialer.DialContext] with no limit but Config.HandshakeTimeout.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is the function [DialContext] with d's options.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	set, err := newSettings(network, d.Config, d.Linger, d.TCPAddrs)
	if err == nil && d.Loop != nil && d.Group != nil {
		err = errLoopAndGroup
	}
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	to := route{set: set, own: d.Loop, address: address}
	if d.Group != nil {
		to.own = d.Group.Next()
	}
	if d.Fallback != nil {
		return d.Fallback.dial(ctx, to)
	}
	c, err := to.dialRDMA(ctx)
	if err != nil {
		return nil, setupFailed("dial", to.suggestFallback(err))
	}
	return c, nil
}

// route is what one dial connects from and to.
type route struct {
	set *settings
	// own is nil on the shared loop.
	own     *loop.Loop
	address string
}

func (r route) provider() (*verbs.Provider, error) {
	if r.own != nil {
		return r.own.Provider(), nil
	}
	return verbs.Open(verbs.Auto)
}

func (r route) dialRDMA(ctx context.Context) (*Conn, error) {
	l, release, err := useLoop(r.own)
	if err != nil {
		return nil, err
	}
	in := newReceiver(release)
	actor, err := qpactor.Dial(ctx, l, r.address, r.set.config, qpactor.Handler{OnMessage: in.received, OnEOF: in.sawEOF, OnClose: in.ended})
	if err != nil {
		release()
		return nil, explainRejection(err)
	}
	return newConn(r.set, actor, in), nil
}

func (r route) suggestFallback(err error) error {
	p, _ := r.provider() // If it cannot be opened, err already says so.
	if p == nil {
		return err
	}
	const remedy = "set Fallback at both ends"
	return fallback.Remedies{ClientLacksDevice: remedy, ServerLacksDevice: remedy}.Suggest(p, err)
}

// explainRejection tells a full backlog from a server that does not want this client.
func explainRejection(err error) error {
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	failure, ok := errors.AsType[*qpactor.Error](err)
	if !ok || !rejected || string(rejection.PrivateData) != backlogFull {
		return err
	}
	return &qpactor.Error{Op: failure.Op, Addr: failure.Addr, Err: fmt.Errorf(
		"%w: its accept backlog is full; try again, or have it call Accept sooner or raise ListenConfig.Backlog", qpactor.ErrOverloaded)}
}
