package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	firstBackoff = 10 * time.Millisecond
	// nextAddressDelay is how long one of a name's IP addresses is dialled alone.
	nextAddressDelay = time.Second
	// A client that has a session on its fallback loop is in less of a hurry, by this factor of MaxBackoff.
	returnBackoffFactor = 10
)

type (
	sessionRace = fallback.Race[*clientSession]
	sessionWay  = fallback.Way[*clientSession]
)

// stayConnected goes round the addresses, and pauses after each round in which none served.
func (c *Client) stayConnected() {
	defer c.namespace.Close()
	names := make([]serverName, len(c.addresses))
	for i, address := range c.addresses {
		names[i].address = address
		defer names[i].awaitLookup()
	}
	pause, failures := firstBackoff, 0
	for turn := 0; c.open.Err() == nil; turn++ {
		if c.visit(&names[turn%len(names)]) {
			pause, failures = firstBackoff, 0
			continue
		}
		failures++
		if failures%len(names) == 0 {
			pause = min(pause, c.config.MaxBackoff)
			sleep(c.open, pause)
			pause *= 2
		}
	}
}

// dialRoute is a way to one IP address.
type dialRoute struct {
	loop *loop.Loop
	addr netip.AddrPort
}

// visit uses one server of a name until its session retires, and reports whether that was of use.
func (c *Client) visit(name *serverName) (served bool) {
	addrs, err := name.resolve(c.open, &c.config.Conn)
	if err != nil {
		c.dialFailed(c.loop, err, err)
		return false
	}
	race, routes := c.startRace(addrs)
	defer race.End()
	session, addr := c.firstSession(race, routes)
	if session == nil {
		return false
	}
	began := time.Now()
	c.adopt(session)
	if session.loop != c.loop {
		session = c.returnToRDMA(session, race, addr)
	}
	race.End()
	<-session.retired
	served = c.hasServed(session) || time.Since(began) > c.config.MaxBackoff
	name.tried(addr, served)
	return served
}

// startRace dials each address in turn, first by RDMA and then on the fallback loop. It returns the route of each way.
func (c *Client) startRace(addrs []netip.AddrPort) (*sessionRace, []dialRoute) {
	var ways []sessionWay
	var routes []dialRoute
	add := func(to dialRoute, delay time.Duration) {
		ways, routes = append(ways, c.wayBy(to, delay)), append(routes, to)
	}
	for _, addr := range addrs {
		add(dialRoute{c.loop, addr}, nextAddressDelay)
		if differs(c.config.Fallback, c.loop) {
			add(dialRoute{c.config.Fallback, addr}, c.config.FallbackDelay)
		}
	}
	return fallback.Start(c.open, c.retire, ways...), routes
}

func (c *Client) wayBy(to dialRoute, delay time.Duration) sessionWay {
	address := to.addr.String()
	return sessionWay{Server: address, Delay: delay, Dial: func(ctx context.Context) (*clientSession, error) {
		return c.openSession(ctx, to.loop, address)
	}}
}

// firstSession returns the race's winner and its address, or nil if every dial fails.
func (c *Client) firstSession(race *sessionRace, routes []dialRoute) (*clientSession, netip.AddrPort) {
	remedies := fallback.Remedies{ClientLacksDevice: "it needs ServerConfig.Fallback"}
	if c.config.Fallback == nil {
		remedies.ServerLacksDevice = "set ClientConfig.Fallback"
	}
	var failures error
	for {
		outcome, ok := race.Next(nil)
		if !ok {
			return nil, netip.AddrPort{}
		}
		to := routes[outcome.Way]
		if outcome.Err == nil {
			return outcome.Conn, to.addr
		}
		failures = errors.Join(failures, remedies.Suggest(c.loop.Provider(), outcome.Err))
		c.dialFailed(to.loop, outcome.Err, failures)
	}
}

// returnToRDMA dials addr by RDMA for as long as current, which is on the fallback loop, takes calls. It begins
// with the dials that race still has under way. It returns the session that took over, or current once that has retired.
func (c *Client) returnToRDMA(current *clientSession, race *sessionRace, addr netip.AddrPort) *clientSession {
	for pause := firstBackoff; ; pause *= 2 {
		if next := c.awaitRDMA(race, current.retired); next != nil {
			c.adopt(next)
			return next
		}
		pause = min(pause, returnBackoffFactor*c.config.MaxBackoff)
		select {
		case <-current.retired:
			return current
		case <-time.After(pause):
		}
		race = fallback.Start(c.open, c.retire, c.wayBy(dialRoute{c.loop, addr}, 0))
	}
}

// awaitRDMA sees a race out, and returns its first session on the client's own loop. It gives up when stop is closed.
func (c *Client) awaitRDMA(race *sessionRace, stop <-chan struct{}) *clientSession {
	defer race.End()
	for {
		switch outcome, ok := race.Next(stop); {
		case !ok:
			return nil
		case outcome.Err != nil:
			// The client has a session, so no call is waiting to hear of this.
			c.counts.failedDials.Add(1)
		case outcome.Conn.loop == c.loop:
			return outcome.Conn
		default:
			c.retire(outcome.Conn)
		}
	}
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
	c.counts.sessions.Add(1)
	if s.loop != c.loop {
		c.counts.fallbacks.Add(1)
	}
	c.current, c.dialErr = s, nil
	c.placeWaitingLocked()
}

func (c *Client) retire(s *clientSession) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.retireLocked()
}

func (c *Client) hasServed(s *clientSession) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return s.served
}

// dialFailed keeps the visit's failures for the calls that wait, and fails those if no later dial can do better.
func (c *Client) dialFailed(on *loop.Loop, err, failures error) {
	c.counts.failedDials.Add(1)
	c.mu.Lock()
	c.dialErr = failures
	c.mu.Unlock()
	select {
	case <-c.loop.Closing():
		c.fail(loop.ErrClosed)
	default:
		if _, misconfigured := errors.AsType[*verbs.LimitError](err); misconfigured && on == c.loop {
			c.fail(err)
		}
	}
}

// openSession dials a main connection.
func (c *Client) openSession(ctx context.Context, l *loop.Loop, address string) (*clientSession, error) {
	s := newClientSession(c, l)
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
	s.greetedLocked(q, limits)
	return s, nil
}

// dial needs one of links, which it gives back when it fails or its connection ends.
func (s *clientSession) dial(ctx context.Context, address string, as role) (*qpactor.Conn, error) {
	config := s.client.config.Conn
	config.PrivateData = hello{oldest: version, newest: version, role: as, token: s.token}.encode()
	handler := qpactor.Handler{
		OnOpen: func(q *qpactor.Conn) { s.opened(q, as) },
		OnMessage: func(q *qpactor.Conn, m qpactor.Message) {
			if err := s.received(m); err != nil {
				s.end(err)
				q.Abort(err)
			}
		},
		OnClose: func(_ *qpactor.Conn, err error) {
			s.end(err)
			s.dropLink()
		},
	}
	var q *qpactor.Conn
	err := s.client.namespace.Do(func() (err error) {
		q, err = qpactor.Dial(ctx, s.loop, address, config, handler)
		return err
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
