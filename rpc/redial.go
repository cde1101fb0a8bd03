package rpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const firstBackoff = 10 * time.Millisecond

// stayConnected goes round the addresses, and pauses after each round in which none served.
func (c *Client) stayConnected() {
	pause, failures := firstBackoff, 0
	for turn := 0; c.open.Err() == nil; turn++ {
		if c.visit(c.addresses[turn%len(c.addresses)]) {
			pause, failures = firstBackoff, 0
		} else if failures++; failures%len(c.addresses) == 0 {
			pause = min(pause, c.config.MaxBackoff)
			sleep(c.open, pause)
			pause *= 2
		}
	}
}

// dialled is the result of one way of dialling.
type dialled struct {
	loop    *loop.Loop
	session *clientSession
	err     error
}

// visit uses one address until its session retires, and reports whether that was of use.
func (c *Client) visit(address string) (served bool) {
	ctx, cancel := context.WithCancel(c.open)
	results, dialling := make(chan dialled), 0
	dial := func(l *loop.Loop) {
		dialling++
		go func() {
			s, err := c.openSession(ctx, l, address)
			results <- dialled{l, s, err}
		}()
	}
	defer func() {
		for cancel(); dialling > 0; dialling-- {
			c.retire((<-results).session)
		}
	}()

	dial(c.loop)
	var fallBack <-chan time.Time
	if differs(c.config.Fallback, c.loop) {
		fallBack = time.After(c.config.FallbackDelay)
	}
	var session *clientSession
	var retired <-chan struct{}
	var failures error
	for began := time.Now(); session != nil || dialling > 0; {
		select {
		case <-fallBack:
			fallBack = nil
			dial(c.config.Fallback)
		case r := <-results:
			switch dialling--; {
			case r.err != nil:
				failures = errors.Join(failures, c.suspectUnlikeHosts(r.err))
				if c.dialFailed(r, failures); fallBack != nil && !isRefusal(r.err) {
					fallBack = nil
					dial(c.config.Fallback)
				}
			case session != nil && r.loop != c.loop:
				c.retire(r.session)
			default:
				session, retired, fallBack, began = r.session, r.session.retired, nil, time.Now()
				c.adopt(session)
			}
		case <-retired:
			return c.hasServed(session) || time.Since(began) > c.config.MaxBackoff
		}
	}
	return false
}

// adopt makes s the session for new calls, in place of any other.
func (c *Client) adopt(s *clientSession) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatal != nil || s.isRetired() {
		s.retireLocked()
	}
	if c.current != nil {
		c.current.retireLocked()
	}
	if s.isRetired() {
		return
	}
	if c.counts.sessions.Add(1); s.loop != c.loop {
		c.counts.fallbacks.Add(1)
	}
	c.current, c.dialErr = s, nil
	c.placeWaitingLocked()
}

func (c *Client) retire(s *clientSession) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s != nil {
		s.retireLocked()
	}
}

func (c *Client) hasServed(s *clientSession) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return s.served
}

// dialFailed keeps the visit's failures for the calls that wait, and fails those if no later dial can do better.
func (c *Client) dialFailed(r dialled, failures error) {
	c.counts.failedDials.Add(1)
	c.mu.Lock()
	c.dialErr = failures
	c.mu.Unlock()
	select {
	case <-c.loop.Closing():
		c.fail(loop.ErrClosed)
	default:
		if _, misconfigured := errors.AsType[*verbs.LimitError](r.err); misconfigured && r.loop == c.loop {
			c.fail(r.err)
		}
	}
}

// isRefusal reports whether a server has answered, and said no. Another way would reach the same server.
func isRefusal(err error) bool {
	return errors.Is(err, qpactor.ErrOverloaded) || errors.Is(err, qpactor.ErrProtocol) || errors.Is(err, qpactor.ErrNotManaged)
}

// suspectUnlikeHosts adds to the errors that a dial gets when only one of the two hosts has a device.
func (c *Client) suspectUnlikeHosts(err error) error {
	switch noDevice := c.loop.Provider().Fallback(); {
	case noDevice && errors.Is(err, cmevents.ErrNoListener):
		return fmt.Errorf("%w (this host has no RDMA device; if the server has one, it needs ServerConfig.Fallback)", err)
	case !noDevice && c.config.Fallback == nil && errors.Is(err, cmevents.ErrUnreachable):
		return fmt.Errorf("%w (if the server has no RDMA device, set ClientConfig.Fallback)", err)
	}
	return err
}

// openSession dials a main connection.
func (c *Client) openSession(ctx context.Context, l *loop.Loop, address string) (*clientSession, error) {
	s := &clientSession{client: c, loop: l, retired: make(chan struct{}), links: 1, calls: map[uint32]*attempt{}}
	_, _ = rand.Read(s.token[:]) // It never fails.
	s.alive, s.stopDials = context.WithCancel(c.open)
	c.mu.Lock()
	c.sessions[s] = struct{}{}
	c.running.Add(1)
	c.mu.Unlock()

	q, err := s.dial(ctx, address, roleMain)
	if err != nil {
		return nil, err
	}
	limits, err := parseHello(q.PrivateData())
	if err == nil && (limits.calls == 0 || limits.token != s.token) {
		err = errNotRPC
	}
	if err != nil {
		q.Abort(err)
		return nil, &qpactor.Error{Op: "dial", Addr: q.RemoteAddr(), Err: err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	s.conns[roleMain], s.maxCalls, s.bytes.limit = q, int(limits.calls), int(limits.bytes)
	return s, nil
}

// dial needs one of links, which it gives back when it fails or its connection ends.
func (s *clientSession) dial(ctx context.Context, address string, as role) (*qpactor.Conn, error) {
	config := s.client.config.Conn
	config.PrivateData = hello{oldest: version, newest: version, role: as, token: s.token}.encode()
	q, err := qpactor.Dial(ctx, s.loop, address, config, qpactor.Handler{
		OnOpen: func(q *qpactor.Conn) { s.opened(q, as) },
		OnMessage: func(q *qpactor.Conn, m qpactor.Message) {
			if err := s.received(m.Data); err != nil {
				s.end(err)
				q.Abort(err)
			}
		},
		OnClose: func(_ *qpactor.Conn, err error) {
			s.end(err)
			s.dropLink()
		},
	})
	if err != nil {
		s.dropLink()
	}
	if rejection, ok := errors.AsType[*cmevents.RejectError](err); ok && len(rejection.PrivateData) > 0 {
		_, why := parseHello(rejection.PrivateData)
		err = fmt.Errorf("%w: %w", err, cmp.Or(why, qpactor.ErrOverloaded))
	}
	return q, err
}
