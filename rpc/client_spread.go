package rpc

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// This file is ClientConfig.Spread. It keeps a dialer for each IP address behind the client's
// names, and picks one of their sessions for each call.

// refreshFactor multiplies MaxBackoff for the time between look-ups while every server is up.
const refreshFactor = 30

// spread is the dialers of a client that spreads its calls.
type spread struct {
	client *Client
	// running counts the goroutines of the names and of the dialers.
	running sync.WaitGroup

	mu      sync.Mutex
	members map[netip.AddrPort]*member
}

// member is the dialer of one IP address.
type member struct {
	// names counts the names that give the address.
	names int
	stop  context.CancelFunc
}

// spreadOverAll follows all the client's names until the client is closed.
func (c *Client) spreadOverAll() {
	s := &spread{client: c, members: map[netip.AddrPort]*member{}}
	// Until a name has been looked up, a dialer stands in for its servers, which are yet to be
	// tried.
	standIns := make([]*dialer, len(c.addresses))
	for i := range standIns {
		standIns[i] = c.newDialer(c.lifetime)
	}
	for i, address := range c.addresses {
		s.running.Go(func() { s.follow(&serverName{address: address}, sync.OnceFunc(standIns[i].leave)) })
	}
	s.running.Wait()
}

// follow keeps the members in step with one name. It looks the name up more often while a server is
// missing, since that may have come back at another address. afterLookup runs after each.
func (s *spread) follow(name *serverName, afterLookup func()) {
	c := s.client
	defer name.awaitLookup()
	var current []netip.AddrPort
	var lookedUp time.Time
	for c.lifetime.Err() == nil {
		if len(current) == 0 || s.lacksServer() || time.Since(lookedUp) > refreshFactor*c.config.MaxBackoff {
			addrs, err := name.resolve(c.lifetime, &c.config.Conn)
			if err != nil {
				c.dialFailed(c.loop, err, err)
			}
			lookedUp = time.Now()
			s.replace(current, addrs)
			current = addrs
			afterLookup()
		}
		sleepWithJitter(c.lifetime, c.config.MaxBackoff)
	}
}

func (s *spread) lacksServer() bool {
	s.mu.Lock()
	wanted := len(s.members)
	s.mu.Unlock()
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return len(s.client.active) < wanted
}

// replace changes the addresses that one name gives. The session to an address that no name gives
// any more finishes its calls, and ends.
func (s *spread) replace(old, current []netip.AddrPort) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, addr := range current {
		if s.members[addr] == nil {
			ctx, stop := context.WithCancel(s.client.lifetime)
			s.members[addr] = &member{stop: stop}
			d := s.client.newDialer(ctx)
			s.running.Go(func() { d.stayConnected(addr.String()) })
		}
		s.members[addr].names++
	}
	for _, addr := range old {
		m := s.members[addr]
		m.names--
		if m.names == 0 {
			m.stop()
			delete(s.members, addr)
		}
	}
}

// takeSlotLocked gives the attempt a slot in one of the active sessions, if any has room.
func (c *Client) takeSlotLocked(a *attempt) bool {
	first := c.lightSessionLocked()
	for i := range c.active {
		if c.active[(first+i)%len(c.active)].takeSlotLocked(a) {
			return true
		}
	}
	return false
}

// lightSessionLocked draws two sessions, and returns the index of the one with fewer unanswered
// calls. That is nearly as even as a search of all, and keeps clients from moving as a herd.
func (c *Client) lightSessionLocked() int {
	count := len(c.active)
	if count < 2 {
		return 0
	}
	one := rand.N(count)
	other := (one + 1 + rand.N(count-1)) % count
	if len(c.active[other].calls) < len(c.active[one].calls) {
		return other
	}
	return one
}

// activateLocked lets a session take calls.
func (c *Client) activateLocked(s *clientSession) {
	s.isActive = true
	c.active = append(c.active, s)
	c.dialErr = nil
	c.admitWaitingLocked()
}

func (c *Client) deactivateLocked(s *clientSession) {
	s.isActive = false
	s.stopWatching()
	c.active = slices.DeleteFunc(c.active, func(other *clientSession) bool { return other == s })
	c.dismissWaitingLocked()
}
