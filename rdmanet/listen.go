package rdmanet

import (
	"cmp"
	"context"
	"net"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	defaultBacklog = 1024
	largestBacklog = 1 << 16
	// backlogFull is the private data of a rejection. It is part of the wire format.
	backlogFull = "rdmanet/1 backlog full"
)

// ListenConfig holds the options for listening. The zero value works.
type ListenConfig struct {
	// Loop runs the connections, or Group does, each loop in turn. They stay
	// yours to shut down. With neither, the shared loop is used.
	Loop  *loop.Loop
	Group *loop.Group
	// Config is as in [Dialer].
	Config qpactor.Config
	// Linger is as in [Dialer].
	Linger time.Duration
	// Backlog is the most connections that wait for Accept: 1,024 by default,
	// at most 65,536. Past it a dial fails at once, with [qpactor.ErrOverloaded].
	Backlog int
	// Fallback, if set, makes the listener take plain TCP too. Accept returns such a client as a [*net.TCPConn].
	Fallback *Fallback
	// TCPAddrs is as in [Dialer], and holds for the listener's own address too.
	TCPAddrs bool
}

// Listen listens at "host:port" on the shared loop. An empty host means every
// device, and port 0 picks one. The network is as in [DialContext].
//
// Accept returns a [*Conn]. Closing the listener resets the connections that
// Accept has not returned, and leaves the others alone. In an inline callback, Accept fails instead of waiting.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen is the function [Listen] with lc's options. Once it has returned, ctx no longer matters.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	set, err := newSettings(network, lc.Config, lc.Linger, lc.TCPAddrs)
	if err != nil {
		return nil, setupFailed("listen", err)
	}
	if lc.Fallback != nil {
		return lc.listenMixed(ctx, set, address)
	}
	ln, err := lc.listen(set, address)
	if err != nil {
		return nil, setupFailed("listen", err)
	}
	return ln, nil
}

func (lc *ListenConfig) listen(set *settings, address string) (_ *listener, err error) {
	backlog := cmp.Or(lc.Backlog, defaultBacklog)
	if limit := min(max(backlog, 1), largestBacklog); limit != backlog {
		return nil, &verbs.LimitError{Field: "ListenConfig.Backlog", Value: int64(backlog), Limit: int64(limit), Of: "a listener"}
	}
	ln := &listener{set: set, own: lc.Loop, ready: make(chan *Conn, backlog)}
	if lc.Group != nil {
		if ln.own != nil {
			return nil, errLoopAndGroup
		}
		ln.own = lc.Group.Loops()[0]
	}
	var l *loop.Loop
	if l, ln.release, err = useLoop(ln.own); err != nil {
		return nil, err
	}
	ln.loop = l
	if lc.Group != nil {
		ln.below, err = qpactor.ListenGroup(lc.Group, address, set.config, ln.handler())
	} else {
		ln.below, err = qpactor.Listen(l, address, set.config, ln.handler())
	}
	if err != nil {
		ln.release()
		return nil, err
	}
	ln.addr = set.addr(ln.below.Addr())
	return ln, nil
}

type listener struct {
	below *qpactor.Listener
	loop  *loop.Loop
	addr  net.Addr
	set   *settings
	// own is nil on the shared loop.
	own     *loop.Loop
	release func()
	ready   chan *Conn

	mu sync.Mutex
	// opening counts the connections that have a place in ready and are not yet in it.
	opening int
	closed  bool
}

// admitted is what a listener keeps with each of its connections.
type admitted struct {
	in     *receiver
	opened bool
}

func (ln *listener) handler() qpactor.Handler {
	state := qpactor.State[admitted]
	return qpactor.Handler{
		OnRequest: ln.admit,
		OnOpen: func(q *qpactor.Conn) {
			state(q).opened = true
			ln.offer(newConn(ln.set, q, state(q).in))
		},
		OnMessage: func(q *qpactor.Conn, m qpactor.Message) { state(q).in.received(q, m) },
		OnEOF:     func(q *qpactor.Conn) { state(q).in.sawEOF(q) },
		OnClose: func(q *qpactor.Conn, err error) {
			if !state(q).opened {
				ln.mu.Lock()
				ln.opening--
				ln.mu.Unlock()
			}
			state(q).in.ended(q, err)
		},
	}
}

// admit rejects a request by leaving it unanswered.
func (ln *listener) admit(r *qpactor.Request) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.closed {
		return
	}
	if ln.opening+len(ln.ready) >= cap(ln.ready) {
		_ = r.Reject([]byte(backlogFull)) // It fails only if the peer has given up.
		return
	}
	// While the listener is open, this is the loop that it already holds.
	_, release, err := useLoop(ln.own)
	if err != nil {
		return
	}
	actor, err := r.Accept(ln.set.config.PrivateData)
	if err != nil {
		release()
		return
	}
	qpactor.State[admitted](actor).in = newReceiver(release)
	ln.opening++
}

func (ln *listener) offer(c *Conn) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.opening--
	if ln.closed {
		c.abandon()
	} else {
		ln.ready <- c
	}
}

func (ln *listener) Accept() (net.Conn, error) {
	if err := ln.below.Err(); err != nil {
		return nil, setupFailed("accept", err)
	}
	select {
	case c := <-ln.ready:
		return c, nil
	default:
	}
	if err := ln.loop.MayWait(); err != nil {
		return nil, setupFailed("accept", err)
	}
	select {
	case c := <-ln.ready:
		return c, nil
	case <-ln.below.Done():
		return nil, setupFailed("accept", ln.below.Err())
	}
}

func (ln *listener) Close() error {
	ln.mu.Lock()
	again := ln.closed
	ln.closed = true
	ln.mu.Unlock()
	if again {
		return &net.OpError{Op: "close", Net: networkName, Addr: ln.Addr(), Err: net.ErrClosed}
	}
	defer ln.release()
	err := ln.below.Close()
	for {
		select {
		case c := <-ln.ready:
			c.abandon()
		default:
			return err
		}
	}
}

func (ln *listener) Addr() net.Addr { return ln.addr }
