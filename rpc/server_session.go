package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
)

var errClientLeft = errors.New("the client has closed its connection")

// Session is one client of a server, from its first connection until its last has ended. A client
// that dials again gets a new one. Any goroutine may call its methods, even after it has ended.
type Session struct {
	// This file has the session's life. Its connections are in server_session_conns.go, its
	// requests in server_session_calls.go, and its admission in server_session_admit.go. Code that
	// needs both the server's lock and the session's takes the server's lock first.

	server *Server
	token  token
	// features are the client's, and have featureRails only if the server has agreed.
	features features
	// loop and peer are those of the first connection. They are set before the session is added to
	// Server.sessions.
	loop *loop.Loop
	peer Peer

	ctx    context.Context
	cancel context.CancelCauseFunc
	// values maps the type of each of the user's values to a pointer to it.
	values sync.Map

	backlog   backlog
	scheduler scheduler
	notices   noticeQueue
	// isListing is set while the answer to a kindAddresses is being made.
	isListing atomic.Bool

	mu sync.Mutex
	// conns holds the connections until they are settled: see serverConn.
	conns []*serverConn
	// calls holds the unanswered requests, by id. Each has a slot, which means that it counts
	// against the session's and the server's limits.
	calls map[uint32]*Call
	// unconfirmed has the ids of the answers that the session keeps: see server_kept_answer.go.
	unconfirmed map[uint32]struct{}
	bulkBytes   budget
	// keyBytes is the sum of those of the calls.
	keyBytes  int
	clock     clientClock
	admission admission
	// dismissal is why the session was refused, or what End was given. Requests then fail with it.
	dismissal error
	// timeLimit ends a session that has not been admitted in time, or that stays after a dismissal.
	timeLimit *time.Timer
	// work counts what must be over before the session sends kindGoodbye, the last message of a
	// shutdown, or is removed from the server: the calls that have not finished, and the answers
	// and notices that are on their way out.
	work int
	// shuttingDown is set by Server.Shutdown. New requests are then refused.
	shuttingDown bool
	// ignoresRequests is set once the session says goodbye or ends. New requests then get no
	// answer.
	ignoresRequests bool
	// ended is set once the connections have been told to end.
	ended bool
	// removed is set once the server has been told to forget the session.
	removed bool
}

func newSession(server *Server, client hello) *Session {
	now := time.Now()
	s := &Session{
		server:    server,
		token:     client.token,
		features:  client.features,
		backlog:   backlog{firstWaiter: make(chan struct{}, 1), shrunk: make(chan struct{}, 1)},
		calls:     map[uint32]*Call{},
		bulkBytes: budget{limit: server.config.MaxClientBytes},
		// The client's clock began before it dialled, and so no later than now.
		clock: clientClock{epoch: now, measured: now},
	}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	if server.config.Admit == nil {
		s.admission = admitted
	}
	if s.hasRails() {
		s.unconfirmed = map[uint32]struct{}{}
	}
	return s
}

// Peer returns the client's address, and the provider through which it came.
func (s *Session) Peer() Peer { return s.peer }

// Context returns a context that ends when the session does, and whose cause says why. To clean up
// after a session, give it to [context.AfterFunc]. The session's handlers may still be running
// then.
func (s *Session) Context() context.Context { return s.ctx }

// ShuttingDown returns a channel that is closed once [Server.Shutdown] or [Server.Close] has been
// called. Shutdown waits for every answer, so a handler that waits for an event should watch it.
func (s *Session) ShuttingDown() <-chan struct{} { return s.server.closing }

// State returns the session's own value of type T, which starts as T's zero value. Each type has
// its own value, so packages do not collide. Handlers run concurrently, so a T needs a lock of its
// own unless only ServerConfig.Admit changes it.
func State[T any](s *Session) *T {
	key := reflect.TypeFor[T]()
	value, known := s.values.Load(key)
	if !known {
		value, _ = s.values.LoadOrStore(key, new(T))
	}
	return value.(*T)
}

func (s *Session) hasRails() bool { return s.features.has(featureRails) }

// end ends the connections, gracefully if cause is nil, and all the contexts.
func (s *Session) end(cause error) {
	s.mu.Lock()
	s.endLocked(cause)
	s.settleAndUnlock()
}

func (s *Session) endLocked(cause error) {
	s.ignoresRequests = true
	s.ended = true
	s.stopTimeLimitLocked()
	for _, conn := range s.conns {
		closeOrAbort(conn.actor, cause)
	}
	s.endContextsLocked(cmp.Or(cause, errClientLeft))
}

func (s *Session) endContextsLocked(cause error) {
	cause = fmt.Errorf("%w: %w", context.Canceled, cause)
	s.cancel(cause)
	for _, call := range s.calls {
		_ = call.ctx.end(cause)
	}
}

// beginShutdown tells the client to send no more requests. The session says goodbye and ends once
// it has no work left.
func (s *Session) beginShutdown() {
	s.mu.Lock()
	conn := s.connLocked(roleMain)
	alreadyBegun := s.shuttingDown
	s.shuttingDown = true
	// Sending the message counts as work, so that the goodbye cannot overtake it.
	s.work++
	s.mu.Unlock()
	defer s.finishWork()
	if conn != nil && !alreadyBegun {
		_ = conn.send(&frame{kind: kindLeaving}, replyParts{}) // If the connection has ended, the client knows.
	}
}

func (s *Session) addWork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.work++
}

func (s *Session) finishWork() {
	s.mu.Lock()
	s.work--
	s.advanceAndUnlock()
}

// advanceAndUnlock does what waits for the session to have no work: the goodbye of a shutdown, and
// the removal from the server. The removal takes the server's lock, so advanceAndUnlock releases
// the session's lock first.
func (s *Session) advanceAndUnlock() {
	if s.work > 0 {
		s.mu.Unlock()
		return
	}
	// A goodbye would be a false promise after End, whose calls have started and get no answers.
	if s.shuttingDown && !s.ignoresRequests && !s.sendsEndLocked() {
		s.ignoresRequests = true
		go s.sayGoodbye(slices.Clone(s.conns))
	}
	remove := s.ended && !s.removed && len(s.conns) == 0
	if remove {
		s.removed = true
	}
	s.mu.Unlock()
	if remove {
		s.server.removeSession(s)
	}
}

// sayGoodbye promises the client that none of its unanswered requests has started, and then closes
// the connections.
func (s *Session) sayGoodbye(conns []*serverConn) {
	s.cancel(fmt.Errorf("%w: %w", context.Canceled, ErrClosed))
	for _, conn := range conns {
		// If this fails, the client merely assumes that those requests may have run.
		_ = waitingSender(conn.actor).send(&frame{kind: kindGoodbye})
	}
	s.end(nil) // With no cause, the connections close gracefully.
}
