package rpc

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Handler serves a request. It answers call once, before it returns or later from any goroutine.
// ctx ends at the caller's deadline, and when the caller cancels, the connection ends or the call is answered.
// If ctx has ended and the handler has returned without answering, the library answers in its place.
type Handler func(ctx context.Context, call *Call)

// Server answers the calls of any number of clients, on any number of listeners.
type Server struct {
	config ServerConfig
	// routes is replaced, and never changed.
	routes atomic.Pointer[map[Method]*route]
	// noRoute serves the methods that have none.
	noRoute route
	counts  serverCounts
	// reserved is the sum of the sessions' backlog.reserved.
	reserved atomic.Int64
	// done is closed once a shutdown has ended every session.
	done chan struct{}

	mu        sync.Mutex
	listeners []*qpactor.Listener
	sessions  map[token]*serverSession
	leaving   bool
}

// NewServer returns a server with no handlers and no listeners.
func NewServer(config ServerConfig) (*Server, error) {
	if err := config.fill(); err != nil {
		return nil, fmt.Errorf("make rpc server: %w", err)
	}
	s := &Server{config: config, done: make(chan struct{}), sessions: map[token]*serverSession{}}
	s.routes.Store(&map[Method]*route{})
	return s, nil
}

// Handle has handler serve method from now on. A nil handler removes it.
//
// The handler may block, and its requests run concurrently, as if each had a goroutine of its own. While
// it has been quick they share the one that polls, which spares them a wake-up: see [loop.Spawner].
func (s *Server) Handle(method Method, handler Handler) { s.setRoute(method, &route{handler: handler}) }

// HandleInline is [Server.Handle] for a handler that never blocks, though it may answer later. It runs as
// a callback of the connection, even on an Inline loop, and the client's other requests wait until it returns.
// It takes none of the loop's Workers, so that number does not limit how many clients it serves at once.
func (s *Server) HandleInline(method Method, handler Handler) {
	s.setRoute(method, &route{handler: handler, inline: true})
}

func (s *Server) setRoute(method Method, r *route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	routes := maps.Clone(*s.routes.Load())
	routes[method] = r
	s.routes.Store(&routes)
}

func (s *Server) connHandler(on *loopTurns) qpactor.Handler {
	linkOf := qpactor.State[link]
	return qpactor.Handler{
		OnRequest: func(r *qpactor.Request) { s.admit(r, on) },
		OnOpen:    func(q *qpactor.Conn) { linkOf(q).session.opened(linkOf(q)) },
		OnMessage: func(q *qpactor.Conn, m qpactor.Message) {
			if err := linkOf(q).received(m); err != nil {
				q.Abort(err)
			}
		},
		OnClose: func(q *qpactor.Conn, err error) { linkOf(q).session.closed(linkOf(q), err) },
	}
}

// admit begins a session with a client's main connection, or adds its bulk connection to one.
func (s *Server) admit(r *qpactor.Request, on *loopTurns) {
	greeting, err := parseHello(r.PrivateData())
	answer := hello{
		oldest: version, newest: version, role: greeting.role, token: greeting.token,
		calls: uint32(s.config.MaxClientCalls), bytes: uint32(s.config.MaxClientBytes), features: takesSendTimes,
	}.encode()
	s.mu.Lock()
	defer s.mu.Unlock()
	session, known := s.sessions[greeting.token]
	if !known {
		session = newServerSession(s, greeting.token)
	}
	if err != nil || s.leaving || known != (greeting.role == roleBulk) || !session.accept(r, greeting.role, answer, on) {
		_ = r.Reject(answer) // It fails only if the peer has given up.
		return
	}
	s.sessions[greeting.token] = session
}

func (s *Server) forget(session *serverSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if delete(s.sessions, session.token); s.leaving && len(s.sessions) == 0 {
		close(s.done)
	}
}

// Shutdown stops listening, tells clients to go elsewhere, and waits until the requests in hand are
// answered and their handlers have returned. Clients send the others again. If ctx ends
// first it does as [Server.Close], and returns ctx's error. The loops stay yours to shut down.
//
// An inline callback cannot wait, and gets an error at once. The shutdown then goes on without it.
func (s *Server) Shutdown(ctx context.Context) error {
	var mayNotWait error
	for _, session := range s.stopListening() {
		session.leave()
		mayNotWait = session.loop.MayWait()
	}
	if mayNotWait != nil {
		go func() { _ = s.awaitSessions(ctx) }() // The caller has its error already.
		return fmt.Errorf("shut rpc server down: begun, but %w", mayNotWait)
	}
	return s.awaitSessions(ctx)
}

func (s *Server) awaitSessions(ctx context.Context) error {
	select {
	case <-s.done:
	case <-ctx.Done():
	}
	if left := s.abort(); left > 0 {
		return fmt.Errorf("shut rpc server down: aborted %d clients: %w", left, whyEnded(ctx))
	}
	return nil
}

// Close stops listening, aborts every connection and ends the handlers' contexts. It does not wait for them.
func (s *Server) Close() error {
	s.abort()
	return nil
}

func (s *Server) abort() (aborted int) {
	sessions := s.stopListening()
	for _, session := range sessions {
		session.end(ErrClosed)
	}
	return len(sessions)
}

// stopListening returns the sessions that are left.
func (s *Server) stopListening() []*serverSession {
	s.mu.Lock()
	if !s.leaving && len(s.sessions) == 0 {
		close(s.done)
	}
	listeners, sessions := s.listeners, slices.Collect(maps.Values(s.sessions))
	s.leaving = true
	s.mu.Unlock()
	// That can wait for the kernel, and an inline loop must not wait for the lock meanwhile.
	closeAll(listeners)
	return sessions
}

// reserve counts a request against the server's limits, unless it would pass one.
func (s *Server) reserve(weight int) bool {
	fits := s.counts.inFlight.Add(1) <= int64(s.config.MaxCalls)
	if weight > 0 && s.counts.requestBytes.Add(int64(weight)) > int64(max(weight, s.config.MaxBytes)) {
		fits = false
	}
	if !fits {
		s.release(weight)
	}
	return fits
}

func (s *Server) release(weight int) {
	if s.counts.inFlight.Add(-1); weight > 0 {
		s.counts.requestBytes.Add(-int64(weight))
	}
}
