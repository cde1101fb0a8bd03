package rpc

import (
	"net/netip"
	"slices"
	"time"
)

// This file is the goroutine that keeps a session's rails dialled, and its main connection too.
// client_failover.go has what becomes of the calls when one of those is lost.

// spareRailsFactor multiplies MaxBackoff for the dials of rails that the session has never had.
const spareRailsFactor = 10

// railState is what a session with rails knows beyond its connections. The client's lock guards it.
type railState struct {
	// addresses is the server's latest list.
	addresses []portAddress
	// reached has the addresses at which a later connection has opened. Only those are known to
	// lead to this server: another, such as that of a container bridge, may lead elsewhere from
	// here.
	reached []netip.AddrPort
	// changed is signalled when that list has changed, or a connection has been lost.
	changed chan struct{}
	// devices has every device that a connection has been on.
	devices []device
}

// keepRails runs until the session retires.
func (s *clientSession) keepRails() {
	config := &s.client.config
	pause := minBackoff
	mostConns := 0
	s.askForAddresses()
	for {
		s.dialMain()
		s.dialRails()
		conns := len(s.routesOf(roleMain)) + len(s.routesOf(roleBulk))
		mostConns = max(mostConns, conns)
		longestPause := config.MaxBackoff
		if conns == mostConns {
			longestPause *= spareRailsFactor
		}
		var retry <-chan time.Time
		if conns <= config.Rails {
			pause = min(2*pause, longestPause)
			retry = time.After(pause)
		}
		select {
		case <-s.retired:
			return
		case <-retry:
			s.askForAddresses()
		case <-s.rails.changed:
			// A connection that opens and fails at once must not make this goroutine spin.
			pause = minBackoff
			sleepWithJitter(s.dialCtx, min(pause, config.MaxBackoff))
		}
	}
}

// dialMain replaces a lost main connection, by the route of a rail that works.
func (s *clientSession) dialMain() {
	for _, r := range s.routesOf(roleBulk) {
		if len(s.routesOf(roleMain)) == 0 {
			s.dialRoute(roleMain, r)
		}
	}
}

// dialRails tries each route once that shares no port with a rail, until there are enough.
func (s *clientSession) dialRails() {
	wanted := s.client.config.Rails
	if len(s.routesOf(roleBulk)) == wanted {
		return
	}
	f := fabric{remote: s.serverAddresses()}
	// This fails only if the namespace cannot be entered, which the dials then report.
	_ = s.client.namespace.Do(func() error {
		f.local = findPorts(s.loop.Provider())
		return nil
	})
	// The main connection's route is known to work, even if the server does not list it.
	for _, r := range append(s.routesOf(roleMain), f.routes()...) {
		taken := s.routesOf(roleBulk)
		isFree := !slices.ContainsFunc(taken, func(other railRoute) bool { return f.overlap(r, other) })
		if isFree && len(taken) < wanted {
			s.dialRoute(roleBulk, r)
		}
	}
}

// routesOf returns the routes of the usable connections that have a role.
func (s *clientSession) routesOf(as role) (routes []railRoute) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	for _, conn := range s.usableLocked(as) {
		routes = append(routes, railRoute{local: conn.actor.LocalAddr().Addr(), remote: conn.actor.RemoteAddr()})
	}
	return routes
}

func (s *clientSession) dialRoute(as role, r railRoute) {
	c := s.client
	c.mu.Lock()
	if s.isRetired() || len(s.conns) == maxSessionConns {
		c.mu.Unlock()
		return
	}
	conn := s.addConnLocked(as)
	c.mu.Unlock()

	config := c.config.Conn
	config.LocalAddr = r.local
	if err := s.dial(s.dialCtx, conn, r.remote.String(), config); err != nil {
		c.counts.failedDials.Add(1)
	}
}

// askForAddresses may be lost with its connection, in which case keepRails asks again.
func (s *clientSession) askForAddresses() { s.sendOnMain(&frame{kind: kindAddresses}) }

func (s *clientSession) onAddresses(f *frame) error {
	addresses, err := parseAddresses(f.body)
	if err != nil {
		return err
	}
	addresses = slices.DeleteFunc(addresses, func(a portAddress) bool { return !isAlike(a.Addr(), s.peer.Addr.Addr()) })
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if !slices.Equal(addresses, s.rails.addresses) {
		s.rails.addresses = addresses
		nudge(s.rails.changed)
	}
	return nil
}

// serverAddresses returns the server's latest list, which the caller must not change.
func (s *clientSession) serverAddresses() []portAddress {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return s.rails.addresses
}

// otherAddresses returns where else a later session may find the server.
func (s *clientSession) otherAddresses() []netip.AddrPort {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return slices.Clone(s.rails.reached)
}
