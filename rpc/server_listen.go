package rpc

import (
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Listen serves clients at "host:port" on l, and returns at once. The address has the meaning that
// [qpactor.Listen] gives it. The listener tells the address that was bound, and whether its device
// has gone. The server closes the listener.
func (s *Server) Listen(l *loop.Loop, address string) (*qpactor.Listener, error) {
	return s.listen(address, l)
}

// ListenGroup serves clients at "host:port", and gives them to the group's loops in rotation. Both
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
	if s.shuttingDown {
		closeAll(listeners)
		return nil, &qpactor.Error{Op: "listen", Addr: listeners[0].Addr(), Err: ErrClosed}
	}
	s.listeners = append(s.listeners, listeners...)
	return listeners[0], nil
}

// listenWithFallback listens on the given loops and, if need be, on the fallback loop. It returns
// one or two listeners, with the RDMA listener first.
func (s *Server) listenWithFallback(address string, loops []*loop.Loop) ([]*qpactor.Listener, error) {
	listenRDMA := func() (*qpactor.Listener, error) { return s.listenOn(address, loops...) }
	if !usesFallback(loops[0], s.config.Fallback) {
		ln, err := listenRDMA()
		return []*qpactor.Listener{ln}, err
	}
	var embedded *qpactor.Listener
	listenEmbedded := func(rdma *qpactor.Listener) (err error) {
		switch {
		case rdma == nil:
			// No device has the address, so the fallback loop serves it alone.
			embedded, err = s.listenOn(address, s.config.Fallback)
		case fallback.OwnsTCPPort(loops[0].Provider(), rdma):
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
	isAbsent := func(ln *qpactor.Listener) bool { return ln == nil }
	return slices.DeleteFunc([]*qpactor.Listener{rdma, embedded}, isAbsent), err
}

func (s *Server) listenOn(address string, loops ...*loop.Loop) (*qpactor.Listener, error) {
	return qpactor.Listen(loops[0], address, s.config.Conn, s.connHandler(&roundRobin{loops: loops}))
}

func closeAll(listeners []*qpactor.Listener) {
	for _, ln := range listeners {
		_ = ln.Close() // It cannot fail.
	}
}

// roundRobin spreads a listener's clients over its loops. qpactor.ListenGroup would not do, since
// it spreads connections, and a client can have two. The server's lock guards it.
type roundRobin struct {
	loops []*loop.Loop
	index int
}

func (r *roundRobin) next() *loop.Loop {
	l := r.loops[r.index]
	r.index = (r.index + 1) % len(r.loops)
	return l
}

// onRequest decides on a connect request. A client's main connection begins a session, and its bulk
// connection joins that session. Accepted or rejected, the client gets the server's hello.
func (s *Server) onRequest(r *qpactor.Request, loops *roundRobin) {
	client, err := parseHello(r.PrivateData())
	answer := hello{
		oldest:   version,
		newest:   version,
		role:     client.role,
		token:    client.token,
		maxCalls: uint32(s.config.MaxClientCalls),
		maxBytes: uint32(s.config.MaxClientBytes),
		features: featureSendTime,
	}.encode()
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && s.acceptLocked(r, client, answer, loops) {
		return
	}
	_ = r.Reject(answer) // It fails only if the peer has given up.
}

// acceptLocked accepts a request that came with the client's hello, and reports whether it did.
func (s *Server) acceptLocked(r *qpactor.Request, client hello, answer []byte, loops *roundRobin) bool {
	if s.shuttingDown {
		return false
	}
	session := s.sessions[client.token]
	switch {
	case client.role == roleMain && session == nil:
		session = newServerSession(s, client.token)
	case client.role == roleBulk && session != nil:
		// The bulk connection joins the session that its token names.
	default:
		return false
	}
	if !session.accept(r, client.role, answer, loops) {
		return false
	}
	s.sessions[client.token] = session
	return true
}
