package rpc

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"time"

	"go.uber.org/zap"
)

// This file lets a session in with ServerConfig.Admit, and puts it out again with Session.End.

// admission is how far a session has got with ServerConfig.Admit.
type admission uint8

const (
	awaitingCredential admission = iota
	beingJudged
	admitted
)

var errAdmissionLate = fmt.Errorf("the session was not admitted within the server's Conn.HandshakeTimeout: %w",
	os.ErrDeadlineExceeded)

// beginAdmission is called when the session's first connection has opened.
func (s *Session) beginAdmission() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.admission == admitted || s.ended {
		return
	}
	s.timeLimit = time.AfterFunc(inEffect(s.server.config.Conn.HandshakeTimeout), func() { s.decide(errAdmissionLate) })
	if !s.features.has(featureSessions) {
		// Such a client sends no credential. Its requests are refused as busy until the decision.
		s.beginJudgingLocked(nil)
	}
}

func (s *Session) onCredential(credential []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.admission != awaitingCredential || len(credential) > MaxCredential {
		return violation("a credential of %d bytes that is too long, or was not asked for", len(credential))
	}
	s.beginJudgingLocked(bytes.Clone(credential))
	return nil
}

func (s *Session) beginJudgingLocked(credential []byte) {
	s.admission = beingJudged
	s.work++
	go s.judge(credential)
}

// judge runs ServerConfig.Admit. A panic, or a runtime.Goexit, refuses only this session.
func (s *Session) judge(credential []byte) {
	defer s.finishWork()
	returned := false
	defer func() {
		if !returned {
			s.server.reportPanic("ServerConfig.Admit", recover(), s.peer, zap.Skip())
			s.decide(&StatusError{Code: CodePanic, Message: "ServerConfig.Admit panicked"})
		}
	}()
	refusal := s.server.config.Admit(s, credential)
	returned = true
	s.decide(refusal)
}

// decide admits the session if refusal is nil, and otherwise dismisses it. The first decision
// stands.
func (s *Session) decide(refusal error) {
	s.mu.Lock()
	if s.admission == admitted || s.dismissal != nil || s.ended {
		s.mu.Unlock()
		return
	}
	if refusal != nil {
		s.server.counts.refusedSessions.Add(1)
		s.dismissLocked(refusal)
		s.mu.Unlock()
		return
	}
	s.admission = admitted
	s.stopTimeLimitLocked()
	conn := s.connLocked(roleMain)
	s.mu.Unlock()
	if conn != nil && s.features.has(featureSessions) {
		signal(conn.actor, kindAdmitted, 0)
	}
}

// End ends the session, and returns at once. The contexts of the session and its calls end, and no
// further request starts. The client gets the notices that were accepted so far, unless that takes
// it over a second. Its unanswered calls then fail with [ErrSessionEnded], and with cause in the
// form that [Call.Fail] gives it.
//
// The client will dial again, so use ServerConfig.Admit to keep it out. End may be repeated, and
// the first cause stands.
func (s *Session) End(cause error) {
	if cause == nil {
		cause = errors.New("no reason was given")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dismissal == nil && !s.ended {
		s.dismissLocked(cause)
	}
}

// dismissLocked tells the client to leave, and aborts its connections if it has not done so soon.
func (s *Session) dismissLocked(cause error) {
	s.dismissal = cause
	s.endContextsLocked(cause)
	s.stopTimeLimitLocked()
	s.timeLimit = time.AfterFunc(closeGrace, func() { s.end(cause) })
	if !s.sendsEndLocked() {
		return
	}
	s.work++
	go func() {
		defer s.finishWork()
		f := failureOf(cause)
		f.kind = kindEnd
		s.queueEnd(&f)
	}()
}

// sendsEnd reports whether a kindEnd is on its way, which stands for all the answers that are due.
func (s *Session) sendsEnd() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sendsEndLocked()
}

func (s *Session) sendsEndLocked() bool { return s.dismissal != nil && s.features.has(featureSessions) }

func (s *Session) stopTimeLimitLocked() {
	if s.timeLimit != nil {
		s.timeLimit.Stop()
	}
}
