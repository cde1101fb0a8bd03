package rpc

import (
	"math"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file tells a client with rails at which addresses the server listens.

// portsLifetime is how long a list of the ports is reused. Making one takes several system calls
// for each port, and every client that lacks a rail asks again and again.
const portsLifetime = 250 * time.Millisecond

// listener is a qpactor.Listener, with what it takes to list its addresses.
type listener struct {
	*qpactor.Listener
	provider *verbs.Provider
	// namespace is the network namespace in which it listens.
	namespace *netns.Namespace

	mu      sync.Mutex
	ports   []portAddress
	portsAt time.Time
}

// Close closes the listener, and lets go of its namespace.
func (ln *listener) Close() error {
	ln.namespace.Close()
	return ln.Listener.Close()
}

// addresses returns the addresses at which the listener can be reached now.
func (ln *listener) addresses() (found []portAddress) {
	if isClosed(ln.Done()) {
		return nil
	}
	bound := ln.Addr()
	for _, address := range ln.currentPorts() {
		ip := address.Addr()
		isCovered := bound.Addr() == netip.IPv6Unspecified() || (bound.Addr() == netip.IPv4Unspecified() && ip.Is4())
		if isCovered || ip == bound.Addr() {
			found = append(found, portAddress{AddrPort: netip.AddrPortFrom(ip, bound.Port()), port: address.port})
		}
	}
	if len(found) == 0 && bound.Addr().IsLoopback() {
		// No interface lists 127.0.0.2 and the like, so each gets a port's number from the top.
		last := bound.Addr().As16()[15]
		return []portAddress{{AddrPort: bound, port: math.MaxUint16 - portNumber(last)}}
	}
	return found
}

func (ln *listener) currentPorts() []portAddress {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if time.Since(ln.portsAt) > portsLifetime {
		// This fails only once the listener is closed, and then its list no longer matters.
		_ = ln.namespace.Do(func() error {
			ln.ports = findPorts(ln.provider).addresses
			return nil
		})
		ln.portsAt = time.Now()
	}
	return ln.ports
}

// addressesFor returns the addresses that a session's client may dial.
func (s *Server) addressesFor(session *Session) (found []portAddress) {
	s.mu.Lock()
	listeners := s.listeners
	s.mu.Unlock()
	for _, ln := range listeners {
		if ln.provider.Name() == session.peer.Provider {
			found = append(found, ln.addresses()...)
		}
	}
	found = slices.DeleteFunc(found, func(a portAddress) bool { return !isAlike(a.Addr(), session.peer.Addr.Addr()) })
	return found[:min(len(found), maxAddresses)]
}

// onAddresses sends the list, unless one is already being made. The client asks until it has its
// rails.
func (c *serverConn) onAddresses() {
	s := c.session
	s.mu.Lock()
	isAdmitted := s.admission == admitted
	s.mu.Unlock()
	if !isAdmitted || s.isListing.Swap(true) {
		return
	}
	go func() {
		defer s.isListing.Store(false)
		f := frame{kind: kindAddresses, body: encodeAddresses(s.server.addressesFor(s))}
		_ = waitingSender(c.actor).send(&f) // If the connection has ended, the client asks again.
	}()
}
