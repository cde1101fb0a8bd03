package rpc

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file admits a session's requests, and finds them again for the client's later messages.

// verdict is what becomes of a request that has arrived.
type verdict uint8

const (
	verdictStart verdict = iota
	// verdictBusy refuses the request because the server is at one of its limits, or the session
	// is not admitted.
	verdictBusy
	// verdictLeaving refuses the request because the server is shutting down.
	verdictLeaving
	// verdictExpired fails the request because its deadline passed on the way.
	verdictExpired
	// verdictDismissed fails the request because the session has been refused or ended, and its
	// client knows no kindEnd.
	verdictDismissed
	// verdictIgnore gives no answer, because the session or the connection is ending.
	verdictIgnore
)

// admit sets a call's deadline, and decides whether it may start. With verdictStart the call has a
// slot, and counts as work until it has finished. An error means that the client has broken the
// protocol.
func (s *Session) admit(call *Call, request *frame) (verdict, error) {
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
	case s.ignoresRequests || call.conn.fenced:
		return verdictIgnore, nil
	case s.knowsLocked(call.id):
		return verdictIgnore, violation("a second request with the id %d", call.id)
	case len(s.calls) >= maxCalls || call.conn.isFlooded():
		return verdictIgnore, violation("more than the %d requests at once that it was allowed", maxCalls)
	case s.sendsEndLocked():
		return verdictBusy, nil
	case s.dismissal != nil:
		return verdictDismissed, nil
	case expired:
		return verdictExpired, nil
	case s.shuttingDown:
		return verdictLeaving, nil
	case s.admission != admitted || len(s.unconfirmed) > maxCalls+floodSlack:
		return verdictBusy, nil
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

// knowsLocked reports whether the client is sure to get an answer to the request with that id.
func (s *Session) knowsLocked(id uint32) bool {
	_, isKept := s.unconfirmed[id]
	return isKept || s.calls[id] != nil
}

// freeSlot takes a call out of the session's and the server's limits. It must come before the
// answer is sent, because the client may use the slot again as soon as it has the answer.
func (s *Session) freeSlot(call *Call) {
	s.server.unreserve(call.bulkBytes)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.calls, call.id)
	if call.offer != nil {
		s.chargeKeysLocked(call, -call.offer.keyBytes)
	}
	s.bulkBytes.giveBack(call.bulkBytes)
	if s.hasRails() {
		s.unconfirmed[call.id] = struct{}{}
	}
}

// callWith returns an unanswered call, or nil. An unknown id is no error, since the answer may have
// crossed the client's message on the wire.
func (s *Session) callWith(id uint32) *Call {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls[id]
}

// onCancel takes a kindCancel or a kindRecall.
func (c *serverConn) onCancel(f *frame) {
	call := c.session.callWith(f.id)
	if call == nil {
		return
	}
	_ = call.ctx.end(context.Canceled)
	if f.kind == kindRecall && call.offer != nil {
		call.freeOffer(c)
	}
}

// onKeys opens a call's offer on more of the client's devices.
func (s *Session) onKeys(f *frame) error {
	s.mu.Lock()
	call := s.calls[f.id]
	if call == nil {
		s.mu.Unlock()
		return nil
	}
	if call.offer == nil || f.keys[0].size() != call.offer.size {
		s.mu.Unlock()
		return errUnequalKeys
	}
	config := &s.server.config
	// Requests can fill MaxBytes by themselves, and must not keep a call from changing its rail.
	isServerFull := s.server.counts.requestBytes.Load()/2 > int64(config.MaxBytes)
	if s.keyBytes >= config.MaxClientBytes || isServerFull {
		_ = call.ctx.end(errTooManyKeys)
	} else {
		s.chargeKeysLocked(call, s.scheduler.addKeys(call, f.keys)*qpactor.RemoteSize)
	}
	s.mu.Unlock()
	s.scheduler.run()
	return nil
}

var errTooManyKeys = errors.New("the server has no room for the offer's keys on another rail; " +
	"offer fewer parts, or raise ServerConfig.MaxClientBytes and MaxBytes")

func (s *Session) chargeKeysLocked(call *Call, size int) {
	if size == 0 {
		return
	}
	call.offer.keyBytes += size
	s.keyBytes += size
	s.server.counts.requestBytes.Add(int64(size))
}

// onQuery refuses a request that went on a connection which has since been fenced, unless it had
// arrived by then.
func (c *serverConn) onQuery(id uint32) error {
	s := c.session
	s.mu.Lock()
	known := s.knowsLocked(id)
	s.mu.Unlock()
	if c.isFlooded() {
		return violation("more queries at once than it may have requests")
	}
	if !known {
		_ = c.send(&frame{kind: kindBusy, id: id}, replyParts{}) // If the connection has ended, the client asks again.
	}
	return nil
}
