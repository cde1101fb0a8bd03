package rpc

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

var errServerClosed = errors.New(
	"the server's end closed the connection; was its loop shut down before the rpc.Server?")

// clientSession is a client's connections to one server, and the calls on them. A connection
// delivers in order, so bulk data gets a second connection, which is dialled when it is first
// needed. When either connection ends, the session ends the other.
//
// A session is retired when it takes no new calls, and ends once its last call is answered. The
// client's lock guards the fields that change.
type clientSession struct {
	client *Client
	loop   *loop.Loop
	token  token
	// epoch is the zero of the send times in this session's requests. See clock.go.
	epoch time.Time
	// clockNeedsReset is set when the server has ended a call before its deadline. The next request
	// with a deadline clears it, and tells the server to forget the client's clock.
	clockNeedsReset atomic.Bool
	bouncePool      bouncePool
	// dialCtx ends with the session, and so stops a dial of the bulk connection.
	dialCtx   context.Context
	stopDials context.CancelFunc
	// retired is closed once the session takes no new calls.
	retired chan struct{}

	conns [roles]*qpactor.Conn
	// connRefs counts the dials under way and the connections that have not ended.
	connRefs int
	// goodbyesDue counts the connections that have opened and have not had a kindGoodbye. A server
	// that shuts down sends that message after its last answer on each connection.
	goodbyesDue int
	// nextBulkDial is the earliest time for another dial of the bulk connection, after one failed.
	nextBulkDial time.Time
	// bulkDialed is set while the bulk connection is being dialled, and once it has opened.
	bulkDialed bool

	// calls holds the attempts that have a slot, by id.
	calls  map[uint32]*attempt
	lastID uint32
	// maxCalls, features and the limit of bulkBytes come from the server's hello. They are set
	// before the session takes calls.
	maxCalls  int
	features  features
	bulkBytes budget
	// served is set by the first reply or failure, which shows Client.useServer that the server is
	// useful.
	served bool

	// ended is set once the connections have been told to end. cause is the first error that the
	// session was ended with, and stays nil if it ends gracefully.
	ended bool
	cause error
}

// newClientSession returns a session whose main connection is about to be dialled.
func newClientSession(c *Client, l *loop.Loop) *clientSession {
	s := &clientSession{
		client:   c,
		loop:     l,
		epoch:    time.Now(),
		retired:  make(chan struct{}),
		connRefs: 1,
		calls:    map[uint32]*attempt{},
	}
	_, _ = rand.Read(s.token[:]) // It never fails.
	s.dialCtx, s.stopDials = context.WithCancel(c.lifetime)
	return s
}

// takeSlotLocked gives the attempt a slot, an id and a connection, if the server's limits allow.
func (s *clientSession) takeSlotLocked(a *attempt) bool {
	if len(s.calls) >= s.maxCalls {
		return false
	}
	if !s.bulkBytes.take(a.bulkBytes) {
		return false
	}
	s.lastID++
	for s.lastID == 0 || s.calls[s.lastID] != nil {
		s.lastID++
	}
	s.calls[s.lastID] = a
	a.session = s
	a.id = s.lastID
	a.conn = s.conns[roleMain]
	if a.wantsBulkConn {
		s.dialBulkLocked()
		a.conn = cmp.Or(s.conns[roleBulk], a.conn)
	}
	return true
}

func (s *clientSession) freeSlotLocked(a *attempt) {
	delete(s.calls, a.id)
	s.bulkBytes.giveBack(a.bulkBytes)
	if s == s.client.current {
		s.client.admitWaitingLocked()
	} else {
		// This ends a retired session whose last call has gone.
		s.retireLocked()
	}
}

// withdraw frees the slot of a request that could not be sent, and retires the session if the
// reason was that the connection has ended. It reports false if the attempt has already left the
// session, in which case a result is about to be delivered to it.
func (s *clientSession) withdraw(a *attempt, connEnded bool) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if connEnded {
		s.retireLocked()
	}
	if s.calls[a.id] != a {
		return false
	}
	s.freeSlotLocked(a)
	return true
}

// abandon hands the attempt and its offer over to the session, because the caller has given up. It
// reports false if the attempt has already left the session, in which case a result is about to be
// delivered to it.
func (s *clientSession) abandon(a *attempt, offer *heldOffer, returned func()) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if s.calls[a.id] != a {
		return false
	}
	a.abandoned = true
	a.offer = offer
	a.returned = returned
	return true
}

// isUnanswered reports whether an abandoned attempt still has its slot.
func (s *clientSession) isUnanswered(a *attempt) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return s.calls[a.id] == a
}

// onMessage delivers a message from the server to the attempt that it answers. It returns an error
// if the server has broken the protocol.
func (s *clientSession) onMessage(m qpactor.Message) error {
	var f frame
	if err := f.parse(m.Data); err != nil {
		return err
	}
	a, err := s.applyFrame(&f)
	if a == nil {
		return err
	}
	var r result
	switch {
	case a.abandoned:
		// Nobody waits for the result.
	case f.kind == kindReply && len(f.body) > bulkSize:
		// A long copy would hold up the loop, so the caller's goroutine makes it, in attempt.end.
		r.outcome = replied
		a.largeReply = m.Retain()
	case f.kind == kindReply:
		r.outcome = replied
		r.reply = bytes.Clone(f.body)
	case f.kind == kindBusy:
		r.outcome = serverBusy
	case f.kind == kindLeaving:
		r.outcome = sessionEnding
	default:
		r = resultOfFailure(&f)
	}
	a.deliver(r)
	return nil
}

func resultOfFailure(f *frame) result {
	message := f.body[:min(len(f.body), maxFailureMessage)]
	r := result{outcome: failedMayHaveRun, err: &StatusError{Code: f.code, Message: string(message)}, late: f.late}
	if f.notRun {
		r.outcome = failedNotRun
	}
	return r
}

// applyFrame updates the session for a frame from the server. If the frame answers a request, it
// frees that attempt's slot and returns the attempt.
func (s *clientSession) applyFrame(f *frame) (*attempt, error) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	switch {
	case f.kind == kindRequest || f.kind == kindCancel:
		return nil, violation("a server sent a message of kind %d", f.kind)
	case f.kind == kindGoodbye:
		s.goodbyesDue--
		s.retireLocked()
		return nil, nil
	case f.kind == kindLeaving:
		s.retireLocked()
		if f.id == 0 {
			return nil, nil
		}
	case len(f.body) > bulkSize:
		// The server cannot dial, so the client opens the connection for its later large replies.
		s.dialBulkLocked()
	}
	a := s.calls[f.id]
	if a == nil {
		return nil, violation("an answer to the request %d, which is not outstanding", f.id)
	}
	if f.kind == kindReply || f.kind == kindFailure {
		s.served = true
	}
	s.freeSlotLocked(a)
	return a, nil
}

func (s *clientSession) hasServed() bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return s.served
}

func (s *clientSession) isRetired() bool {
	select {
	case <-s.retired:
		return true
	default:
		return false
	}
}

func (s *clientSession) retire() {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.retireLocked()
}

// retireLocked stops new calls, and closes the connections if no call is left. It may be repeated.
func (s *clientSession) retireLocked() {
	if !s.isRetired() {
		close(s.retired)
	}
	if s.client.current == s {
		s.client.current = nil
	}
	if len(s.calls) == 0 && !s.ended {
		s.endLocked(nil) // With no cause, the connections close gracefully.
	}
}

func (s *clientSession) end(cause error) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.endLocked(cause)
}

// endLocked ends the connections, gracefully if cause is nil. The session keeps its first cause.
func (s *clientSession) endLocked(cause error) {
	if s == s.client.current {
		s.client.dialErr = cause
	}
	s.ended = true
	if s.cause == nil {
		s.cause = cause
	}
	s.retireLocked()
	s.stopDials()
	for _, conn := range s.conns {
		if conn != nil {
			closeOrAbort(conn, cause)
		}
	}
}

// dropConnRef records that a dial has failed or a connection has ended. Once no dial or connection
// is left, it ends the unanswered calls. It cannot do so sooner, because the server can reach those
// calls' offers until every QP is gone.
func (s *clientSession) dropConnRef() {
	c := s.client
	c.mu.Lock()
	defer c.mu.Unlock()
	s.connRefs--
	if s.connRefs > 0 {
		return
	}
	s.endLocked(nil) // A session whose first dial failed has not been ended yet.
	r := result{outcome: failedMayHaveRun, err: cmp.Or(s.cause, errServerClosed)}
	if s.goodbyesDue == 0 {
		// A goodbye on every connection promises that no unanswered request has started.
		r = result{outcome: sessionEnding}
	}
	for _, a := range s.calls {
		a.deliver(r)
	}
	clear(s.calls)
	delete(c.sessions, s)
	c.running.Go(s.bouncePool.close)
	c.running.Done()
}
