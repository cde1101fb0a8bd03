package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

var errClientLeft = errors.New("the client has closed its connection")

// serverSession is one client of a server: its main connection, perhaps a bulk connection, and its
// requests. When either connection ends, the session ends the other. Code that needs both the
// server's lock and the session's takes the server's lock first.
type serverSession struct {
	server *Server
	token  token
	// loop and peer are those of the main connection. They are set before the session is added to
	// Server.sessions.
	loop *loop.Loop
	peer Peer
	// bulkConn is set once the bulk connection is open.
	bulkConn atomic.Pointer[serverConn]
	backlog  backlog

	mu    sync.Mutex
	conns [roles]*serverConn
	// calls holds the unanswered requests, by id. Each has a slot, which means that it counts
	// against the session's and the server's limits.
	calls     map[uint32]*Call
	bulkBytes budget
	clock     clientClock
	// work counts what must be over before the session sends kindGoodbye, the last message of a
	// shutdown, or is removed from the server: the calls that have not finished, and the answers
	// that are on their way out.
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

func newServerSession(server *Server, name token) *serverSession {
	now := time.Now()
	return &serverSession{
		server:    server,
		token:     name,
		backlog:   backlog{firstWaiter: make(chan struct{}, 1), shrunk: make(chan struct{}, 1)},
		calls:     map[uint32]*Call{},
		bulkBytes: budget{limit: server.config.MaxClientBytes},
		// The client's clock began before it dialled, and so no later than now.
		clock: clientClock{epoch: now, measured: now},
	}
}

// accept accepts one of the session's connections, and reports whether it did.
func (s *serverSession) accept(r *qpactor.Request, as role, answer []byte, loops *roundRobin) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conns[as] != nil || s.ignoresRequests {
		return false
	}
	l := s.pickLoopLocked(loops)
	actor, err := r.AcceptWith(qpactor.AcceptOptions{PrivateData: answer, Loop: l})
	if err != nil {
		return false
	}
	conn := qpactor.State[serverConn](actor)
	conn.session = s
	conn.actor = actor
	conn.role = as
	conn.closed = make(chan struct{})
	s.conns[as] = conn
	if s.loop == nil {
		s.loop = l
		s.peer = peerOf(actor, s.server.config.Fallback)
	}
	return true
}

// pickLoopLocked returns the loop for a new connection. A bulk connection goes on the main
// connection's loop, if the listener has that loop, because the replies that it carries are in that
// loop's buffers.
func (s *serverSession) pickLoopLocked(listener *roundRobin) *loop.Loop {
	if main := s.conns[roleMain]; main != nil && slices.Contains(listener.loops, main.actor.Loop()) {
		return main.actor.Loop()
	}
	return listener.next()
}

func (s *serverSession) onOpen(conn *serverConn) {
	if conn.role == roleBulk {
		s.bulkConn.Store(conn)
		return
	}
	s.server.counts.sessions.Add(1)
	if conn.actor.Loop() == s.server.config.Fallback {
		s.server.counts.fallbacks.Add(1)
	}
}

func (s *serverSession) onClose(conn *serverConn, cause error) {
	close(conn.closed)
	// A bulk connection that never opened has carried nothing, so the session can go on without it.
	if conn.role == roleMain || s.bulkConn.Load() == conn {
		s.end(cause)
	}
	s.mu.Lock()
	s.conns[conn.role] = nil
	s.advanceAndUnlock()
}

// verdict is what becomes of a request that has arrived.
type verdict uint8

const (
	verdictStart verdict = iota
	// verdictBusy refuses the request because the server is at one of its limits.
	verdictBusy
	// verdictLeaving refuses the request because the server is shutting down.
	verdictLeaving
	// verdictExpired fails the request because its deadline passed on the way.
	verdictExpired
	// verdictIgnore gives no answer, because the session is ending.
	verdictIgnore
)

// admit sets a call's deadline, and decides whether it may start. With verdictStart the call has a
// slot, and counts as work until it has finished. An error means that the client has broken the
// protocol.
func (s *serverSession) admit(call *Call, request *frame) (verdict, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	expired := false
	if request.timeout > 0 {
		now := time.Now()
		left := request.timeout - s.clock.delayOf(request.sendTime, now)
		call.ctx.deadline = now.Add(left)
		expired = left <= 0
	}
	maxCalls := s.server.config.MaxClientCalls
	switch {
	case s.ignoresRequests:
		return verdictIgnore, nil
	case s.calls[call.id] != nil:
		return verdictIgnore, violation("a second request with the id %d", call.id)
	case len(s.calls) >= maxCalls || call.conn.isFlooded():
		return verdictIgnore, violation("more than the %d requests at once that it was allowed", maxCalls)
	case expired:
		return verdictExpired, nil
	case s.shuttingDown:
		return verdictLeaving, nil
	}
	if !s.bulkBytes.take(call.bulkBytes) {
		err := violation("more than the %d bytes of requests at once that it was allowed", s.bulkBytes.limit)
		return verdictIgnore, err
	}
	if !s.server.reserve(call.bulkBytes) {
		s.bulkBytes.giveBack(call.bulkBytes)
		return verdictBusy, nil
	}
	s.calls[call.id] = call
	s.work++
	return verdictStart, nil
}

// freeSlot takes a call out of the session's and the server's limits. It must come before the
// answer is sent, because the client may use the slot again as soon as it has the answer.
func (s *serverSession) freeSlot(call *Call) {
	s.server.unreserve(call.bulkBytes)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.calls, call.id)
	s.bulkBytes.giveBack(call.bulkBytes)
}

// cancel ends the context of a call. An unknown id is no error, since the answer may have crossed
// the client's cancel on the wire.
func (s *serverSession) cancel(id uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if call := s.calls[id]; call != nil {
		_ = call.ctx.end(context.Canceled)
	}
}

// end ends the connections, gracefully if cause is nil, and the contexts of the calls.
func (s *serverSession) end(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ignoresRequests = true
	s.ended = true
	for _, conn := range s.conns {
		if conn != nil {
			closeOrAbort(conn.actor, cause)
		}
	}
	for _, call := range s.calls {
		_ = call.ctx.end(fmt.Errorf("%w: %w", context.Canceled, cmp.Or(cause, errClientLeft)))
	}
}

// beginShutdown tells the client to send no more requests. The session says goodbye and ends once
// it has no work left.
func (s *serverSession) beginShutdown() {
	s.mu.Lock()
	main := s.conns[roleMain]
	alreadyBegun := s.shuttingDown
	s.shuttingDown = true
	// Sending the notice counts as work, so that the goodbye cannot overtake it.
	s.work++
	s.mu.Unlock()
	defer s.finishWork()
	if main != nil && !alreadyBegun {
		_ = main.send(&frame{kind: kindLeaving}, replyParts{}) // If the connection has ended, the client knows.
	}
}

func (s *serverSession) addWork() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.work++
}

func (s *serverSession) finishWork() {
	s.mu.Lock()
	s.work--
	s.advanceAndUnlock()
}

// advanceAndUnlock does what waits for the session to have no work: the goodbye of a shutdown, and
// the removal from the server. The removal takes the server's lock, so advanceAndUnlock releases
// the session's lock first.
func (s *serverSession) advanceAndUnlock() {
	if s.work > 0 {
		s.mu.Unlock()
		return
	}
	if s.shuttingDown && !s.ignoresRequests {
		s.ignoresRequests = true
		go s.sayGoodbye(s.conns)
	}
	remove := s.ended && !s.removed && s.conns[roleMain] == nil && s.conns[roleBulk] == nil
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
func (s *serverSession) sayGoodbye(conns [roles]*serverConn) {
	for _, conn := range conns {
		if conn != nil {
			// If this fails, the client merely assumes that those requests may have run.
			_ = waitingSender(conn.actor).send(&frame{kind: kindGoodbye})
		}
	}
	s.end(nil) // With no cause, the connections close gracefully.
}
