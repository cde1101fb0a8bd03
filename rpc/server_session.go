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

// serverSession is one client: its main connection, perhaps a bulk one, and its
// requests. The end of either connection ends the other. The server's lock comes before its own.
type serverSession struct {
	server *Server
	token  token
	// loop and peer are the main connection's. They are set before the server knows the session.
	loop *loop.Loop
	peer Peer
	// bulk is set once that connection is open.
	bulk    atomic.Pointer[link]
	backlog backlog

	mu    sync.Mutex
	links [roles]*link
	calls map[uint32]*Call
	bytes budget
	clock clientClock
	// work counts what must be over before a goodbye: calls, and answers on their way out.
	work int
	// leaving is set by a shutdown, and sealed once no more requests are looked at.
	leaving, sealed bool
	// ended is set once the connections have been told to end, and gone once the server has forgotten the session.
	ended, gone bool
}

func newServerSession(server *Server, name token) *serverSession {
	now := time.Now()
	return &serverSession{
		server: server, token: name, calls: map[uint32]*Call{}, bytes: budget{limit: server.config.MaxClientBytes},
		backlog: backlog{turn: make(chan struct{}, 1), fell: make(chan struct{}, 1)},
		// The client's clock began before it dialled.
		clock: clientClock{zero: now, learnt: now},
	}
}

// accept puts a bulk connection on the main one's loop, where the buffers of its replies come from.
func (s *serverSession) accept(r *qpactor.Request, as role, answer []byte, on *loopTurns) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.links[as] != nil || s.sealed {
		return false
	}
	var home *loop.Loop
	if main := s.links[roleMain]; main != nil && slices.Contains(on.loops, main.conn.Loop()) {
		home = main.conn.Loop()
	} else {
		home = on.next()
	}
	q, err := r.AcceptWith(qpactor.AcceptOptions{PrivateData: answer, Loop: home})
	if err != nil {
		return false
	}
	k := qpactor.State[link](q)
	k.session, k.conn, k.role, k.gone = s, q, as, make(chan struct{})
	s.links[as] = k
	if s.loop == nil {
		s.loop, s.peer = home, peerOf(q, s.server.config.Fallback)
	}
	return true
}

func (s *serverSession) opened(k *link) {
	if k.role == roleBulk {
		s.bulk.Store(k)
		return
	}
	if s.server.counts.sessions.Add(1); k.conn.Loop() == s.server.config.Fallback {
		s.server.counts.fallbacks.Add(1)
	}
}

func (s *serverSession) closed(k *link, cause error) {
	close(k.gone)
	// A bulk connection that never opened has carried nothing.
	if k.role == roleMain || s.bulk.Load() == k {
		s.end(cause)
	}
	s.mu.Lock()
	s.links[k.role] = nil
	s.settleAndUnlock()
}

// end ends the connections, gracefully if cause is nil, and the contexts of the calls.
func (s *serverSession) end(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sealed, s.ended = true, true
	for _, k := range s.links {
		if k != nil {
			endLike(k.conn, cause)
		}
	}
	for _, call := range s.calls {
		_ = call.ctx.end(fmt.Errorf("%w: %w", context.Canceled, cmp.Or(cause, errClientLeft)))
	}
}

// leave begins the session's part of a shutdown.
func (s *serverSession) leave() {
	s.mu.Lock()
	main, again := s.links[roleMain], s.leaving
	s.leaving = true
	s.work++
	s.mu.Unlock()
	defer s.finishWork()
	if main != nil && !again {
		_ = main.post(&frame{kind: kindLeaving}, gathered{}) // If the connection has ended, the client knows.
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
	s.settleAndUnlock()
}

// settleAndUnlock takes the steps that wait for the session to have no work.
func (s *serverSession) settleAndUnlock() {
	if s.work == 0 && s.leaving && !s.sealed {
		s.sealed = true
		go s.sayGoodbye(s.links)
	}
	forget := s.work == 0 && s.ended && !s.gone && s.links == [roles]*link{}
	s.gone = s.gone || forget
	s.mu.Unlock()
	if forget {
		s.server.forget(s)
	}
}

func (s *serverSession) sayGoodbye(links [roles]*link) {
	for _, k := range links {
		if k != nil {
			// Without it the client only takes its unanswered requests to have perhaps run.
			_ = sender{k.conn, context.Background()}.send(&frame{kind: kindGoodbye}, nil)
		}
	}
	s.end(nil)
}

// verdict is what becomes of a request that has arrived.
type verdict uint8

const (
	start verdict = iota
	refuse
	sendElsewhere
	expire
	ignore
)

// enter gives a call its deadline and its place. With the verdict start, the call is work until it is over.
func (s *serverSession) enter(call *Call, request *frame) (verdict, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	expired := false
	if request.timeout > 0 {
		now := time.Now()
		left := request.timeout - s.clock.delayOf(request.sendTime, now)
		call.ctx.deadline, expired = now.Add(left), left <= 0
	}
	switch {
	case s.sealed:
		return ignore, nil
	case s.calls[call.id] != nil:
		return ignore, violation("a second request with the id %d", call.id)
	case len(s.calls) >= s.server.config.MaxClientCalls || call.link.isFlooded():
		return ignore, violation("more than the %d requests at once that it was allowed", s.server.config.MaxClientCalls)
	case expired:
		return expire, nil
	case s.leaving:
		return sendElsewhere, nil
	case !s.bytes.take(call.weight):
		return ignore, violation("more than the %d bytes of requests at once that it was allowed", s.bytes.limit)
	case !s.server.reserve(call.weight):
		s.bytes.used -= call.weight
		return refuse, nil
	}
	s.calls[call.id] = call
	s.work++
	return start, nil
}

// vacate must come before the answer is sent, since the client may then use the place again.
func (s *serverSession) vacate(call *Call) {
	s.server.release(call.weight)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.calls, call.id)
	s.bytes.used -= call.weight
}

// cancel does nothing if the answer has crossed it.
func (s *serverSession) cancel(id uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if call := s.calls[id]; call != nil {
		_ = call.ctx.end(context.Canceled)
	}
}
