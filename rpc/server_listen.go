package rpc

import (
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Listen serves clients at "host:port" on l, and returns at once. The address has the meaning that
// [qpactor.Listen] gives it. The listener tells the address that was bound, and whether its device
// has gone. The server closes the listener.
func (s *Server) Listen(l *loop.Loop, address string) (*qpactor.Listener, error) {
	return s.listen(address, l)
}

// ListenGroup serves clients at "host:port", and gives them to the group's loops in rotation. All
// connections of one client run on the same loop. The address and the listener are as for
// [Server.Listen].
func (s *Server) ListenGroup(g *loop.Group, address string) (*qpactor.Listener, error) {
	return s.listen(address, g.Loops()...)
}

func (s *Server) listen(address string, loops ...*loop.Loop) (*qpactor.Listener, error) {
	listeners, err := s.listenWithFallback(address, loops)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isShuttingDown() {
		for _, ln := range listeners {
			_ = ln.Close() // It cannot fail.
		}
		return nil, &qpactor.Error{Op: "listen", Addr: listeners[0].Addr(), Err: ErrClosed}
	}
	s.listeners = append(s.listeners, listeners...)
	return listeners[0].Listener, nil
}

// listenWithFallback listens on the given loops and, if need be, on the fallback loop. It returns
// one or two listeners, with the RDMA listener first.
func (s *Server) listenWithFallback(address string, loops []*loop.Loop) ([]*listener, error) {
	listenRDMA := func() (*listener, error) { return s.listenOn(address, loops...) }
	if !usesFallback(loops[0], s.config.Fallback) {
		ln, err := listenRDMA()
		return []*listener{ln}, err
	}
	var embedded *listener
	listenEmbedded := func(rdma *listener) (err error) {
		switch {
		case rdma == nil:
			// No device has the address, so the fallback loop serves it alone.
			embedded, err = s.listenOn(address, s.config.Fallback)
		case fallback.OwnsTCPPort(loops[0].Provider(), rdma.Listener):
			// An iWARP listener serves the embedded provider's clients itself.
		default:
			embedded, err = s.listenOn(rdma.Addr().String(), s.config.Fallback)
		}
		if err != nil {
			return fmt.Errorf("on ServerConfig.Fallback: %w", err)
		}
		return nil
	}
	rdma, err := fallback.Listen(address, listenRDMA, listenEmbedded)
	isAbsent := func(ln *listener) bool { return ln == nil }
	return slices.DeleteFunc([]*listener{rdma, embedded}, isAbsent), err
}

func (s *Server) listenOn(address string, loops ...*loop.Loop) (*listener, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, &qpactor.Error{Op: "listen", Err: err}
	}
	ln, err := qpactor.Listen(loops[0], address, s.config.Conn, s.connHandler(&roundRobin{loops: loops}))
	if err != nil {
		namespace.Close()
		return nil, err
	}
	return &listener{Listener: ln, provider: loops[0].Provider(), namespace: namespace}, nil
}

// roundRobin spreads a listener's clients over its loops. qpactor.ListenGroup would not do, since
// it spreads connections, and a client can have several. The server's lock guards it.
type roundRobin struct {
	loops []*loop.Loop
	index int
}

func (r *roundRobin) next() *loop.Loop {
	l := r.loops[r.index]
	r.index = (r.index + 1) % len(r.loops)
	return l
}

// onRequest decides on a connect request. A client's first connection begins a session, and its
// later ones join that session. Accepted or rejected, the client gets the server's hello.
func (s *Server) onRequest(r *qpactor.Request, loops *roundRobin) {
	client, err := parseHello(r.PrivateData())
	if !canHaveRails(&s.config.Conn) {
		client.features &^= featureRails
	}
	answer := hello{
		oldest:   version,
		newest:   version,
		role:     client.role,
		token:    client.token,
		maxCalls: uint32(s.config.MaxClientCalls),
		maxBytes: uint32(s.config.MaxClientBytes),
		features: featureSendTime | featureSessions | client.features&featureRails,
	}
	if s.config.Admit != nil {
		answer.features |= featureCredential
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && s.acceptLocked(r, client, answer.encode(), loops) {
		return
	}
	_ = r.Reject(answer.encode()) // It fails only if the peer has given up.
}

// acceptLocked accepts a request that came with the client's hello, and reports whether it did.
func (s *Server) acceptLocked(r *qpactor.Request, client hello, answer []byte, loops *roundRobin) bool {
	if s.isShuttingDown() {
		return false
	}
	session := s.sessions[client.token]
	if session == nil {
		// A later connection must not begin a session: its client has had calls in an earlier one,
		// which this server would know nothing of.
		isLater := client.features.has(featureRails) && client.number != 0
		if client.role != roleMain || isLater {
			return false
		}
		session = newSession(s, client)
	}
	if !session.accept(r, client, answer, loops) {
		return false
	}
	s.sessions[client.token] = session
	return true
}
