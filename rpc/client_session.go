package rpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
)

var errServerClosed = errors.New(
	"the server's end closed the connection; was its loop shut down before the rpc.Server?")

// clientSession is a client's connections to one server, and the calls on them. A connection
// delivers in order, so bulk data gets connections of its own. Without rails, the end of either
// connection ends the session.
//
// A session is active while it takes new calls, and retired from then on. It ends once its last
// call is answered. The client's lock guards the fields that change.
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
	// dialCtx ends with the session, and so stops the dials of its later connections.
	dialCtx   context.Context
	stopDials context.CancelFunc
	// admitted is closed when the server accepts the credential, and retired once the session takes
	// no new calls.
	admitted, retired chan struct{}
	isActive          bool
	// stopWatching is set while the session is active. It undoes the watch on its dialer's context.
	stopWatching func() bool

	// peer, maxCalls, features and the limit of bulkBytes are set when the first connection opens.
	peer      Peer
	maxCalls  int
	features  features
	bulkBytes budget

	// conns holds the dials under way and the connections that have not ended. dials counts all
	// that there have been.
	conns []*clientConn
	dials connNumber
	// goodbyesDue counts the connections that have opened and have not had a kindGoodbye. A server
	// that shuts down sends that message after its last answer on each connection.
	goodbyesDue int
	hasGoodbye  bool
	// nextBulkDial is the earliest time for another dial of the bulk connection, after one failed.
	nextBulkDial time.Time
	rails        railState
	notices      noticeInbox

	// calls holds the attempts that have a slot, by id.
	calls  map[uint32]*attempt
	lastID uint32
	// longCalls counts those above longTransfer, and overtaker is the one that has taken the main
	// connection to get past them.
	longCalls int
	overtaker *attempt
	// served is set by the first reply or failure, which shows dialer.useServer that the server is
	// useful.
	served bool

	// ended is set once the connections have been told to end. cause is the first error that the
	// session was ended with, and stays nil if it ends gracefully.
	ended bool
	cause error
}

func newClientSession(c *Client, l *loop.Loop) *clientSession {
	s := &clientSession{
		client:   c,
		loop:     l,
		epoch:    time.Now(),
		admitted: make(chan struct{}),
		retired:  make(chan struct{}),
		calls:    map[uint32]*attempt{},
		rails:    railState{changed: make(chan struct{}, 1)},
		notices:  newNoticeInbox(&c.config),
	}
	_, _ = rand.Read(s.token[:]) // It never fails.
	s.dialCtx, s.stopDials = context.WithCancel(c.lifetime)
	return s
}

func (s *clientSession) hasRails() bool { return s.features.has(featureRails) }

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
	a.conn = s.connLocked(s.roleForLocked(a))
	a.via = a.conn
	if a.isLong() {
		s.longCalls++
	}
	return true
}

// roleForLocked chooses the kind of connection for a request.
func (s *clientSession) roleForLocked(a *attempt) role {
	// Without rails, an offer's bytes take the connection of its request.
	if a.bulkBytes == 0 && (a.offered <= bulkSize || s.hasRails()) {
		return roleMain
	}
	if a.bulkBytes == 0 && a.offered <= shortOffer && s.longCalls > 0 && s.overtaker == nil {
		s.overtaker = a
		return roleMain
	}
	s.dialBulkLocked()
	return roleBulk
}

func (s *clientSession) freeSlotLocked(a *attempt) {
	delete(s.calls, a.id)
	s.bulkBytes.giveBack(a.bulkBytes)
	if a.isLong() {
		s.longCalls--
	}
	if s.overtaker == a {
		s.overtaker = nil
	}
	if s.isActive {
		s.client.admitWaitingLocked()
	} else {
		// This ends a retired session whose last call has gone.
		s.retireLocked()
	}
}

// withdraw frees the slot of a request that could not be sent. If the reason was that its
// connection has ended, later calls keep off that. It reports false if the attempt has already left
// the session, in which case a result is about to be delivered to it.
func (s *clientSession) withdraw(a *attempt, why outcome) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if why == sessionEnding {
		s.avoidLocked(a.conn)
	}
	if s.calls[a.id] != a {
		return false
	}
	s.freeSlotLocked(a)
	return true
}

// avoidLocked keeps new calls off a connection that is ending, and off the session unless that can
// go on without it.
func (s *clientSession) avoidLocked(conn *clientConn) {
	conn.isEnding = true
	if !s.hasRails() || s.connLocked(roleMain) == nil {
		s.retireLocked()
	}
}

// abandon hands the attempt and its offer over to the session, because the caller has given up. It
// reports false if the attempt has already left the session, in which case a result is about to be
// delivered to it.
func (s *clientSession) abandon(a *attempt, request *Request, offer *heldOffer) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if s.calls[a.id] != a {
		return false
	}
	a.abandoned = true
	a.offer = offer
	a.returned = request.Returned
	a.cancelKind = kindCancel
	limit := request.ReturnWithin
	if offer == nil || limit == 0 {
		return true
	}
	if s.features.has(featureSessions) {
		a.cancelKind = kindRecall
	}
	a.returnLimit = time.AfterFunc(limit, func() { s.reclaim(a, limit) })
	return true
}

// reclaim ends the session if the server still has the offer of an abandoned attempt. Revoking the
// keys would not be enough, since a device may finish a WRITE that it has begun.
func (s *clientSession) reclaim(a *attempt, limit time.Duration) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if s.calls[a.id] == a && a.offer != nil {
		s.endLocked(fmt.Errorf("%w: a call's context ended %v ago (Request.ReturnWithin); "+
			"is the server's process stopped, or the link down?", ErrOfferOverdue, limit))
	}
}

// connOf returns the connection for a message about an attempt, or nil if that has its answer.
func (s *clientSession) connOf(a *attempt) *clientConn {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if s.calls[a.id] != a {
		return nil
	}
	return a.via
}

func (s *clientSession) hasServed() bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return s.served
}

func (s *clientSession) isRetired() bool { return isClosed(s.retired) }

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
	if s.isActive {
		s.client.deactivateLocked(s)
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
	if s.isActive {
		s.client.dialErr = cause
	}
	s.ended = true
	if s.cause == nil {
		s.cause = cause
	}
	s.retireLocked()
	s.stopDials()
	for _, conn := range s.conns {
		if conn.actor != nil {
			closeOrAbort(conn.actor, cause)
		}
	}
}

// finishLocked ends the unanswered calls, once no dial or connection is left. It cannot be done
// sooner, because the server can reach those calls' offers until every QP is gone.
func (s *clientSession) finishLocked() {
	c := s.client
	s.endLocked(nil)
	r := result{outcome: failedMayHaveRun, err: cmp.Or(s.cause, errServerClosed)}
	if s.goodbyesDue == 0 || (s.hasGoodbye && s.hasRails()) {
		// A goodbye on every connection promises that no unanswered request has started. With rails
		// the server has had receipts for all its answers, so one goodbye speaks for all.
		r = result{outcome: sessionEnding}
	}
	for _, a := range s.calls {
		a.deliver(r)
	}
	clear(s.calls)
	s.notices.close()
	delete(c.sessions, s)
	c.running.Go(s.bouncePool.close)
	c.running.Done()
}
