package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Dialer holds the options for dialling. The zero value works.
type Dialer struct {
	// Loop runs the connections, or Group does, each loop in turn. They stay
	// yours to shut down. With neither, the shared loop is used.
	Loop  *loop.Loop
	Group *loop.Group
	// Config describes the connections below the streams. Raw is refused,
	// MaxMessageSize is ignored, and CloseTimeout is 2 minutes by default.
	Config qpactor.Config
	// Linger is how long [Conn.Close] waits without progress: 3 s by default. If negative, it does not wait.
	Linger time.Duration
}

var errLoopAndGroup = errors.New("both Loop and Group are set; set at most one")

// Dial is [DialContext] with no limit but the handshake's 30 seconds.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext connects to "host:port" on the shared loop, and returns a
// [*Conn]. Once it has returned, ctx no longer matters.
//
// The network is "rdma" or "tcp", which mean the same so that the function fits
// http.Transport.DialContext. A suffix of 4 or 6 picks the IP version.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial is [Dialer.DialContext] with no limit but Config.HandshakeTimeout.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is the function [DialContext] with d's options.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := d.dial(ctx, network, address)
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	return c, nil
}

func (d *Dialer) dial(ctx context.Context, network, address string) (*Conn, error) {
	set, err := newSettings(d.Config, d.Linger)
	if err != nil {
		return nil, err
	}
	if address, err = withinNetwork(ctx, network, address); err != nil {
		return nil, err
	}
	own := d.Loop
	if d.Group != nil {
		if own != nil {
			return nil, errLoopAndGroup
		}
		own = d.Group.Next()
	}
	l, release, err := useLoop(own)
	if err != nil {
		return nil, err
	}
	c := newConn(set, release)
	c.actor, err = qpactor.Dial(ctx, l, address, set.config, qpactor.Handler{OnMessage: c.received, OnEOF: c.sawEOF, OnClose: c.ended})
	if err != nil {
		release()
		return nil, explainRejection(err)
	}
	return c, nil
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
