package rpc

import (
	"context"
	"fmt"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Server answers the calls of any number of clients, on any number of listeners. Any goroutine may
// call any method.
type Server struct {
	config ServerConfig
	// routes is read without a lock, so a change replaces the whole map.
	routes atomic.Pointer[map[Method]*route]
	// noRoute serves the methods that have no route.
	noRoute route
	counts  serverCounts
	// reservedReplyBytes is the sum of the sessions' backlog.reserved.
	reservedReplyBytes atomic.Int64
	// closing is closed when a shutdown begins, and done once it has ended every session.
	closing, done chan struct{}

	mu        sync.Mutex
	listeners []*listener
	sessions  map[token]*Session
}

// NewServer returns a server with no handlers and no listeners.
func NewServer(config ServerConfig) (*Server, error) {
	if err := config.normalize(); err != nil {
		return nil, fmt.Errorf("make rpc server: %w", err)
	}
	s := &Server{
		config:   config,
		closing:  make(chan struct{}),
		done:     make(chan struct{}),
		sessions: map[token]*Session{},
	}
	s.routes.Store(&map[Method]*route{})
	return s, nil
}

// Shutdown stops listening, tells clients to go elsewhere, and waits until the requests that have
// started are answered and their handlers have returned. Clients send again the requests that had
// not started, and handlers learn of the shutdown from [Session.ShuttingDown]. If ctx ends first,
// Shutdown aborts the rest as [Server.Close] does, and returns ctx's error. The loops stay yours to
// shut down.
//
// A callback of an Inline loop cannot wait, so there Shutdown returns an error at once. The
// shutdown goes on in the background and still obeys ctx, so a deferred cancel in the callback
// would abort the requests. To avoid that, call Shutdown on a goroutine of its own.
func (s *Server) Shutdown(ctx context.Context) error {
	var cannotWait error
	for _, session := range s.stopListening() {
		session.beginShutdown()
		cannotWait = session.loop.MayWait()
	}
	if cannotWait != nil {
		go func() { _ = s.awaitSessions(ctx) }() // The caller has its error already.
		return fmt.Errorf("shut rpc server down: begun, but %w (cancelling its context aborts the requests "+
			"that are left; to wait for them, call Shutdown on a goroutine of its own)", cannotWait)
	}
	return s.awaitSessions(ctx)
}

func (s *Server) awaitSessions(ctx context.Context) error {
	select {
	case <-s.done:
	case <-ctx.Done():
	}
	// If done was closed, no session is left, and abort finds nothing to do.
	if aborted := s.abort(); aborted > 0 {
		return fmt.Errorf("shut rpc server down: aborted %d clients: %w", aborted, whyEnded(ctx))
	}
	return nil
}

// Close stops listening, aborts every connection and ends the handlers' contexts. It does not wait
// for the handlers to return.
func (s *Server) Close() error {
	s.abort()
	return nil
}

// abort ends every session at once, and returns how many there were.
func (s *Server) abort() (aborted int) {
	sessions := s.stopListening()
	for _, session := range sessions {
		session.end(ErrClosed)
	}
	return len(sessions)
}

// isShuttingDown reports whether a shutdown has begun. That changes only under the server's lock.
func (s *Server) isShuttingDown() bool { return isClosed(s.closing) }

// stopListening closes the listeners, and returns the sessions that are left. It may be repeated.
func (s *Server) stopListening() []*Session {
	s.mu.Lock()
	if !s.isShuttingDown() {
		close(s.closing)
		if len(s.sessions) == 0 {
			close(s.done)
		}
	}
	listeners := s.listeners
	sessions := slices.Collect(maps.Values(s.sessions))
	s.mu.Unlock()
	// Closing a listener can wait for the kernel. It is done without the lock, because an Inline
	// loop would otherwise wait too, in onRequest.
	for _, ln := range listeners {
		_ = ln.Close() // It cannot fail.
	}
	return sessions
}

// removeSession forgets a session that has ended and has no work left.
func (s *Server) removeSession(session *Session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, session.token)
	if s.isShuttingDown() && len(s.sessions) == 0 {
		close(s.done)
	}
}

// reportPanic counts and logs a panic of the user's code, which where names. A nil value stands for
// a call of runtime.Goexit.
func (s *Server) reportPanic(where string, value any, peer Peer, detail zap.Field) {
	s.counts.panics.Add(1)
	cause := &qpactor.PanicError{Value: value, Stack: debug.Stack()}
	if log := s.config.Logger; log != nil {
		log.Error("an rpc handler panicked", detail, zap.Stringer("peer", peer.Addr), zap.Error(cause))
	} else {
		fmt.Fprintf(os.Stderr, "rpc: %s, called from %s: %v\n", where, peer.Addr, cause)
	}
}

// reserve counts a request against MaxCalls and MaxBytes. It reports false, and counts nothing, if
// the request would exceed either. A bulk request that is the only one never exceeds MaxBytes.
func (s *Server) reserve(bulkBytes int) bool {
	fits := s.counts.inFlight.Add(1) <= int64(s.config.MaxCalls)
	if bulkBytes > 0 {
		if s.counts.requestBytes.Add(int64(bulkBytes)) > int64(max(bulkBytes, s.config.MaxBytes)) {
			fits = false
		}
	}
	if !fits {
		s.unreserve(bulkBytes)
	}
	return fits
}

func (s *Server) unreserve(bulkBytes int) {
	s.counts.inFlight.Add(-1)
	if bulkBytes > 0 {
		s.counts.requestBytes.Add(-int64(bulkBytes))
	}
}
