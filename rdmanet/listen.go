package rdmanet

import (
	"cmp"
	"context"
	"net"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	defaultBacklog = 1024
	maxBacklog     = 1 << 16
	// backlogFull is the private data with which a full listener rejects a request. It is part of
	// the wire format.
	backlogFull = "rdmanet/1 backlog full"
)

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	// Loop runs the connections, or else Group does, on each of its loops in rotation. Set at most
	// one of them. The loop or group stays yours to shut down. With neither, the package's shared
	// loop is used.
	Loop  *loop.Loop
	Group *loop.Group
	// Config describes the connections that carry the streams. Raw is an error, and MaxMessageSize
	// and Inline are ignored. [Dialer] lists all that differs from qpactor, and why.
	Config qpactor.Config
	// Linger is how long [Conn.Close] waits without progress: 3 s by default. [Conn.Close] says
	// what else a negative or a positive value changes.
	Linger time.Duration
	// Backlog is the most connections that may wait for Accept: 1,024 by default, and at most
	// 65,536. While that many wait, a dial fails at once, with [qpactor.ErrOverloaded].
	Backlog int
	// Fallback, if set, makes the listener take plain TCP too. Accept returns such a client as a
	// [*net.TCPConn].
	Fallback *Fallback
	// TCPAddrs makes a listener on the network "rdma", and its connections, give their addresses as
	// [*net.TCPAddr], as those on "tcp" always do.
	TCPAddrs bool
}

// Listen listens at "host:port" on the shared loop. An empty host means every device, and port 0
// picks a free port. [DialContext] describes the networks.
//
// The listener's Accept returns a [*Conn]. In a callback of an Inline loop, Accept fails instead of
// waiting. Closing the listener resets the connections that Accept has not returned, and leaves the
// others alone.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen listens at "host:port" with lc's options. Once it has returned, ctx no longer matters. The
// function [Listen] describes the address and the listener.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	s, err := newSettings(network, lc.Config, lc.Linger, lc.TCPAddrs)
	if err != nil {
		return nil, setupFailed("listen", err)
	}
	if lc.Fallback != nil {
		return lc.listenWithFallback(ctx, s, address)
	}
	ln, err := lc.listenRDMA(s, address)
	if err != nil {
		return nil, setupFailed("listen", err)
	}
	return ln, nil
}

func (lc *ListenConfig) listenRDMA(s *settings, address string) (*listener, error) {
	backlog := cmp.Or(lc.Backlog, defaultBacklog)
	err := errs.WithinAs[verbs.LimitError]("ListenConfig.Backlog", backlog, 1, maxBacklog, "a listener")
	if err != nil {
		return nil, err
	}
	if lc.Loop != nil && lc.Group != nil {
		return nil, errLoopAndGroup
	}
	userLoop := lc.Loop
	if lc.Group != nil {
		userLoop = lc.Group.Loops()[0]
	}
	l, releaseLoop, err := useLoop(userLoop)
	if err != nil {
		return nil, err
	}
	ln := &listener{
		loop:        l,
		settings:    s,
		userLoop:    userLoop,
		releaseLoop: releaseLoop,
		backlog:     make(chan *Conn, backlog),
	}
	if lc.Group != nil {
		ln.inner, err = qpactor.ListenGroup(lc.Group, address, s.config, ln.handler())
	} else {
		ln.inner, err = qpactor.Listen(l, address, s.config, ln.handler())
	}
	if err != nil {
		releaseLoop()
		return nil, err
	}
	ln.addr = s.netAddr(ln.inner.Addr())
	return ln, nil
}

// listener is a net.Listener for RDMA alone.
type listener struct {
	inner    *qpactor.Listener
	loop     *loop.Loop
	addr     net.Addr
	settings *settings
	// userLoop is nil if the listener uses the shared loop.
	userLoop    *loop.Loop
	releaseLoop func()
	// backlog has the open connections that wait for Accept.
	backlog chan *Conn

	mu sync.Mutex
	// halfOpen counts the connections that have been accepted and have not opened. Room in backlog
	// is kept for each of them, so that adding one never blocks.
	halfOpen int
	closed   bool
}

// connState is what a listener keeps with each of its connections.
type connState struct {
	receiver *receiver
	opened   bool
}

func (ln *listener) handler() qpactor.Handler {
	stateOf := qpactor.State[connState]
	return qpactor.Handler{
		OnRequest: ln.onRequest,
		OnOpen: func(actor *qpactor.Conn) {
			state := stateOf(actor)
			state.opened = true
			ln.addToBacklog(newConn(ln.settings, actor, state.receiver))
		},
		OnMessage: func(actor *qpactor.Conn, m qpactor.Message) { stateOf(actor).receiver.onMessage(actor, m) },
		OnEOF:     func(actor *qpactor.Conn) { stateOf(actor).receiver.onEOF(actor) },
		OnClose: func(actor *qpactor.Conn, err error) {
			state := stateOf(actor)
			if !state.opened {
				ln.mu.Lock()
				ln.halfOpen--
				ln.mu.Unlock()
			}
			state.receiver.onClose(actor, err)
		},
	}
}

// onRequest accepts a connect request if the backlog has room. Wherever it returns without an
// answer, qpactor rejects the request.
func (ln *listener) onRequest(r *qpactor.Request) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.closed {
		return
	}
	if ln.halfOpen+len(ln.backlog) >= cap(ln.backlog) {
		_ = r.Reject([]byte(backlogFull)) // It fails only if the peer has given up.
		return
	}
	// The connection may outlive the listener, so it must count as a user of the shared loop in its
	// own right. While the listener is open, useLoop returns the loop that the listener has.
	_, releaseLoop, err := useLoop(ln.userLoop)
	if err != nil {
		return
	}
	actor, err := r.Accept(ln.settings.config.PrivateData)
	if err != nil {
		releaseLoop()
		return
	}
	qpactor.State[connState](actor).receiver = newReceiver(releaseLoop)
	ln.halfOpen++
}

func (ln *listener) addToBacklog(c *Conn) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.halfOpen--
	if ln.closed {
		c.abortUnaccepted()
	} else {
		ln.backlog <- c
	}
}

func (ln *listener) Accept() (net.Conn, error) {
	if err := ln.inner.Err(); err != nil {
		return nil, setupFailed("accept", err)
	}
	// Even a callback that must not wait may take a connection that is already there.
	select {
	case c := <-ln.backlog:
		return c, nil
	default:
	}
	if err := ln.loop.MayWait(); err != nil {
		return nil, setupFailed("accept", err)
	}
	select {
	case c := <-ln.backlog:
		return c, nil
	case <-ln.inner.Done():
		return nil, setupFailed("accept", ln.inner.Err())
	}
}

func (ln *listener) Close() error {
	ln.mu.Lock()
	alreadyClosed := ln.closed
	ln.closed = true
	ln.mu.Unlock()
	if alreadyClosed {
		return &net.OpError{Op: "close", Net: networkName, Addr: ln.Addr(), Err: net.ErrClosed}
	}
	defer ln.releaseLoop()
	err := ln.inner.Close()
	for {
		select {
		case c := <-ln.backlog:
			c.abortUnaccepted()
		default:
			return err
		}
	}
}

func (ln *listener) Addr() net.Addr { return ln.addr }
