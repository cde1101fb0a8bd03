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

// bulkRetry is how long a session does without a bulk connection that it failed to get.
const bulkRetry = 10 * time.Second

var errServerClosed = errors.New("the server's end closed the connection; was its loop shut down before the rpc.Server?")

// clientSession is the connections to one server, and the calls on them. A connection
// is ordered, so bulk gets a second one, which is dialled when first needed. The
// end of either ends the other. The client's lock guards the fields that change.
type clientSession struct {
	client *Client
	loop   *loop.Loop
	token  token
	// born is the zero of the times of sending.
	born time.Time
	// clockIsOff is set when the server has ended a call early, and until a request has told it to forget the client's clock.
	clockIsOff atomic.Bool
	staging    staging
	// alive bounds the session's dials.
	alive     context.Context
	stopDials context.CancelFunc
	// retired is closed once the session takes no new calls.
	retired chan struct{}

	conns [roles]*qpactor.Conn
	// links counts the dials and the connections that have not ended.
	links int
	// goodbyesDue counts the connections that opened and have not had the server's goodbye.
	goodbyesDue int
	// nextBulkDial is when one may begin, unless wantsBulk says that one has.
	nextBulkDial time.Time
	wantsBulk    bool

	calls    map[uint32]*attempt
	lastID   uint32
	maxCalls int
	// features is set before the session takes calls.
	features features
	bytes    budget
	// served is set by the first answer to a request that was started.
	served bool

	ended bool
	cause error
}

// newClientSession returns a session whose main connection is about to be dialled.
func newClientSession(c *Client, l *loop.Loop) *clientSession {
	s := &clientSession{client: c, loop: l, born: time.Now(), retired: make(chan struct{}), links: 1, calls: map[uint32]*attempt{}}
	_, _ = rand.Read(s.token[:]) // It never fails.
	s.alive, s.stopDials = context.WithCancel(c.open)
	return s
}

// greetedLocked takes the main connection, and the hello with which the server accepted it.
func (s *clientSession) greetedLocked(q *qpactor.Conn, server hello) {
	s.conns[roleMain], s.maxCalls, s.bytes.limit = q, int(server.calls), int(server.bytes)
	s.features = server.features
}

func (s *clientSession) opened(q *qpactor.Conn, as role) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.conns[as] = q
	if s.goodbyesDue++; s.ended {
		endLike(q, s.cause)
	}
}

// needBulkLocked begins to dial the bulk connection. Until that is open, the main one carries everything.
func (s *clientSession) needBulkLocked() {
	if s.wantsBulk || s != s.client.current || time.Now().Before(s.nextBulkDial) {
		return
	}
	s.wantsBulk = true
	s.links++
	address := s.conns[roleMain].RemoteAddr().String()
	s.client.running.Go(func() {
		if _, err := s.dial(s.alive, address, roleBulk); err != nil {
			s.client.counts.failedDials.Add(1)
			s.client.mu.Lock()
			defer s.client.mu.Unlock()
			s.wantsBulk, s.nextBulkDial = false, time.Now().Add(bulkRetry)
		}
	})
}

// takeLocked gives a a place, if the server's limits leave one.
func (s *clientSession) takeLocked(a *attempt) bool {
	if len(s.calls) >= s.maxCalls || !s.bytes.take(a.weight) {
		return false
	}
	for s.lastID++; s.lastID == 0 || s.calls[s.lastID] != nil; {
		s.lastID++
	}
	s.calls[s.lastID] = a
	a.session, a.id, a.conn = s, s.lastID, s.conns[roleMain]
	if a.isBulk {
		s.needBulkLocked()
		a.conn = cmp.Or(s.conns[roleBulk], a.conn)
	}
	return true
}

func (s *clientSession) vacateLocked(a *attempt) {
	delete(s.calls, a.id)
	if s.bytes.used -= a.weight; s == s.client.current {
		s.client.placeWaitingLocked()
	} else {
		s.retireLocked()
	}
}

// withdraw frees the place of a request that was not sent. It reports false if a result is on its way to a.
func (s *clientSession) withdraw(a *attempt, connEnded bool) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if connEnded {
		s.retireLocked()
	}
	placed := s.calls[a.id] == a
	if placed {
		s.vacateLocked(a)
	}
	return placed
}

// abandon leaves a to the session. It reports false if a result is on its way to it.
func (s *clientSession) abandon(a *attempt, offer *loan, returned func()) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if s.calls[a.id] != a {
		return false
	}
	a.abandoned, a.loan, a.returned = true, offer, returned
	return true
}

// isUnanswered reports whether a, which has been abandoned, still has its place.
func (s *clientSession) isUnanswered(a *attempt) bool {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	return s.calls[a.id] == a
}

// received returns an error if the server has broken the protocol.
func (s *clientSession) received(m qpactor.Message) error {
	var f frame
	if err := f.parse(m.Data); err != nil {
		return err
	}
	a, err := s.account(&f)
	if a == nil {
		return err
	}
	var r result
	switch {
	case a.abandoned:
	case f.kind == kindReply && len(f.body) > bulkSize:
		// A long copy would hold up the loop, so the caller makes it.
		r.fate, a.largeReply = replied, m.Retain()
	case f.kind == kindReply:
		r = result{fate: replied, reply: bytes.Clone(f.body)}
	case f.kind == kindBusy:
		r.fate = busy
	case f.kind == kindLeaving:
		r.fate = misdirected
	default:
		r = result{fate: failedPerhapsRun, err: &StatusError{f.code, string(f.body[:min(len(f.body), longestMessage)])}}
		r.late = f.late
		if f.notRun {
			r.fate = failedUnrun
		}
	}
	a.finish(r)
	return nil
}

// account returns the attempt that f answers, if any, which is then out of the session.
func (s *clientSession) account(f *frame) (*attempt, error) {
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
		if s.retireLocked(); f.id == 0 {
			return nil, nil
		}
	case len(f.body) > bulkSize:
		s.needBulkLocked()
	}
	a := s.calls[f.id]
	if a == nil {
		return nil, violation("an answer to the request %d, which is not outstanding", f.id)
	}
	s.served = s.served || f.kind == kindReply || f.kind == kindFailure
	s.vacateLocked(a)
	return a, nil
}

// finish is called once, by whoever has taken a out of its session.
func (a *attempt) finish(r result) {
	if !a.abandoned {
		a.result = r
		a.answer <- struct{}{}
	} else if a.loan != nil || a.returned != nil {
		go a.loan.end(a.returned)
	}
}

func (s *clientSession) isRetired() bool {
	select {
	case <-s.retired:
		return true
	default:
		return false
	}
}

// retireLocked stops new calls, and closes the connections if no call is left.
func (s *clientSession) retireLocked() {
	if !s.isRetired() {
		close(s.retired)
	}
	if s.client.current == s {
		s.client.current = nil
	}
	if len(s.calls) == 0 && !s.ended {
		s.endLocked(nil)
	}
}

func (s *clientSession) end(cause error) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.endLocked(cause)
}

// endLocked ends the connections, gracefully if cause is nil.
func (s *clientSession) endLocked(cause error) {
	if s == s.client.current {
		s.client.dialErr = cause
	}
	s.ended, s.cause = true, cmp.Or(s.cause, cause)
	s.retireLocked()
	s.stopDials()
	for _, q := range s.conns {
		if q != nil {
			endLike(q, cause)
		}
	}
}

// dropLink ends the calls that are left once the last QP is gone, and with it the server's reach into their offers.
func (s *clientSession) dropLink() {
	c := s.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.links--; s.links > 0 {
		return
	}
	s.endLocked(nil)
	r := result{fate: failedPerhapsRun, err: cmp.Or(s.cause, errServerClosed)}
	if s.goodbyesDue == 0 {
		r = result{fate: misdirected}
	}
	for _, a := range s.calls {
		a.finish(r)
	}
	clear(s.calls)
	delete(c.sessions, s)
	c.running.Go(s.staging.close)
	c.running.Done()
}
