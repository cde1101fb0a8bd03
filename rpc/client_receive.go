package rpc

import (
	"bytes"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file takes a server's messages. All of it runs in the OnMessage of one of a session's
// connections. An error ends the session, and mostly means that the server has broken the protocol.

func (s *clientSession) onMessage(from *qpactor.Conn, m qpactor.Message) error {
	var f frame
	if err := f.parse(m.Data); err != nil {
		return err
	}
	if !s.features.has(f.kind.needs()) {
		return errUnagreed(f.kind)
	}
	switch f.kind {
	case kindReply, kindFailure, kindBusy, kindLeaving:
		return s.onAnswer(&f, m)
	case kindProbe:
		// A reply from OnMessage never lacks room, so this fails only if the connection has ended.
		_ = sender{conn: from}.send(&frame{kind: kindEcho, id: f.id})
		return nil
	case kindNotice:
		return s.onNotice(&f)
	case kindAddresses:
		return s.onAddresses(&f)
	default:
		return s.onSignal(&f)
	}
}

// onSignal takes the messages that only change the session's state.
func (s *clientSession) onSignal(f *frame) error {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	switch f.kind {
	case kindGoodbye:
		s.goodbyesDue--
		s.hasGoodbye = true
		s.retireLocked()
	case kindAdmitted:
		if !isClosed(s.admitted) {
			close(s.admitted)
		}
	case kindEnd:
		if s.features.has(featureCredential) && !isClosed(s.admitted) {
			return fmt.Errorf("%w: %w", ErrRefused, statusOf(f))
		}
		return fmt.Errorf("%w: %w", ErrSessionEnded, statusOf(f))
	case kindOfferFree:
		if a := s.calls[f.id]; a != nil && a.abandoned {
			a.returnOffer()
		}
	case kindLost:
		s.onLostLocked(connNumber(f.id))
	default:
		return violation("a server sent a message of kind %d", f.kind)
	}
	return nil
}

// onAnswer delivers a message to the attempt that it answers.
func (s *clientSession) onAnswer(f *frame, m qpactor.Message) error {
	a, err := s.takeAnswered(f)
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
	case f.notRun:
		r = result{outcome: failedNotRun, err: statusOf(f), late: f.late}
	default:
		r = result{outcome: failedMayHaveRun, err: statusOf(f), late: f.late}
	}
	a.deliver(r)
	return nil
}

// takeAnswered frees the slot of the attempt that a frame answers, and returns the attempt. It
// returns nil if there is none.
func (s *clientSession) takeAnswered(f *frame) (*attempt, error) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if f.kind == kindLeaving {
		s.retireLocked()
		if f.id == 0 {
			return nil, nil
		}
	}
	if len(f.body) > bulkSize {
		// The server cannot dial, so the client opens the connection for its later large replies.
		s.dialBulkLocked()
	}
	a := s.calls[f.id]
	switch {
	case a == nil && s.hasRails():
		// An answer is repeated if its receipt was lost with a connection.
		return nil, nil
	case a == nil:
		return nil, violation("an answer to the request %d, which is not outstanding", f.id)
	case f.kind == kindReply || f.kind == kindFailure:
		s.served = true
	}
	s.freeSlotLocked(a)
	return a, nil
}
