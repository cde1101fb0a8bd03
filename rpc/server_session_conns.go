package rpc

import (
	"cmp"
	"errors"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/window"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file adds connections to a session, and takes them away. Without rails, the end of one ends
// the session. With rails the session goes on while it has another, and a lost connection passes
// through three steps:
//
//  1. It is closed when this side's QP is gone, so that it no longer touches the server's memory.
//  2. It is fenced when the client has said that its QP is gone too. Nothing that was still in the
//     network can then reach the client's memory, and no request from it starts any more.
//  3. It is settled when both have happened. Only then is its unconfirmed work sent another way.

// maxSessionConns leaves room for all of a session's connections to be replaced at once.
const maxSessionConns = 2 * (MaxRails + 1)

var errFenced = errors.New("the client has given this connection up")

// accept accepts one of the session's connections, and reports whether it did.
func (s *Session) accept(r *qpactor.Request, client hello, answer []byte, loops *roundRobin) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	isFirst := s.loop == nil
	if !isFirst && !s.mayJoinLocked(client) {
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
	conn.role = client.role
	conn.number = client.number
	conn.isFirst = isFirst
	conn.closed = make(chan struct{})
	conn.window = window.New(windowRule, s.server.config.Conn.TransferWindow)
	s.conns = append(s.conns, conn)
	if isFirst {
		s.loop = l
		s.peer = peerOf(actor, s.server.config.Fallback)
		s.startUsingLocked(conn, 0)
	}
	return true
}

func (s *Session) mayJoinLocked(client hello) bool {
	if s.ignoresRequests || s.admission != admitted || s.dismissal != nil {
		return false
	}
	if !s.hasRails() {
		return client.role == roleBulk && len(s.conns) == 1
	}
	hasItsNumber := func(conn *serverConn) bool { return conn.number == client.number }
	return len(s.conns) < maxSessionConns && !slices.ContainsFunc(s.conns, hasItsNumber)
}

// pickLoopLocked returns the loop for a new connection. A later connection goes on the first one's
// loop, if the listener has that loop, because the replies that it carries are in that loop's
// buffers.
func (s *Session) pickLoopLocked(listener *roundRobin) *loop.Loop {
	if slices.Contains(listener.loops, s.loop) {
		return s.loop
	}
	return listener.next()
}

func (s *Session) onOpen(conn *serverConn) {
	if conn.isFirst {
		s.server.counts.sessions.Add(1)
		if conn.actor.Loop() == s.server.config.Fallback {
			s.server.counts.fallbacks.Add(1)
		}
		s.beginAdmission()
	} else if !s.hasRails() {
		// With rails, a connection is used only once the client has said which device it is on.
		s.mu.Lock()
		defer s.mu.Unlock()
		s.startUsingLocked(conn, 0)
	}
}

func (s *Session) startUsingLocked(conn *serverConn, device deviceNumber) {
	conn.used = true
	s.scheduler.add(conn, device)
}

// isUsableLocked reports whether new answers may go on the connection.
func (c *serverConn) isUsableLocked() bool { return c.used && !c.isClosed && !c.fenced }

// connLocked returns a usable connection, with the given role if there is one. It returns nil only
// if the session has ended.
func (s *Session) connLocked(as role) (found *serverConn) {
	for _, conn := range s.conns {
		if !conn.isUsableLocked() {
			continue
		}
		if conn.role == as {
			return conn
		}
		found = cmp.Or(found, conn)
	}
	return found
}

// mainConn returns the connection for the session's own messages, or nil if it has ended.
func (s *Session) mainConn() *serverConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.connLocked(roleMain)
}

// connForAnswer returns the connection for an answer of the given size to a request that came on
// asked. It returns asked itself if no connection is usable.
func (s *Session) connForAnswer(asked *serverConn, size int) *serverConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case size > bulkSize:
		return cmp.Or(s.connLocked(roleBulk), asked)
	case asked.isUsableLocked():
		return asked
	default:
		return cmp.Or(s.connLocked(roleMain), asked)
	}
}

func (s *Session) onClose(conn *serverConn, cause error) {
	close(conn.closed)
	s.mu.Lock()
	conn.isClosed = true
	switch {
	case !conn.used:
		// The session has sent nothing on it that would have to be sent again.
	case !s.hasRails() || cause == nil || s.connLocked(roleMain) == nil:
		s.endLocked(cause)
	case !s.ended:
		s.askForFencesLocked()
	}
	s.scheduler.remove(conn)
	s.settleAndUnlock()
}

// askForFencesLocked tells the client of each closed connection that it has yet to fence. That
// includes earlier ones, since word of them may have been lost with the latest.
func (s *Session) askForFencesLocked() {
	via := s.connLocked(roleMain)
	for _, conn := range s.conns {
		if conn.isClosed && !conn.fenced {
			go signal(via.actor, kindLost, uint32(conn.number))
		}
	}
}

// onConns takes the client's list of its connections. Lists can overtake one another, but none says
// anything that can stop being true: that a connection is on a device, or that it has ended.
func (s *Session) onConns(f *frame) error {
	listed, err := parseConns(f.body)
	if err != nil {
		return err
	}
	newest := connNumber(f.id)
	s.mu.Lock()
	for _, conn := range s.conns {
		i := slices.IndexFunc(listed, func(other listedConn) bool { return other.number == conn.number })
		switch {
		case conn.fenced || conn.number > newest:
		case i < 0:
			conn.fenced = true
			conn.actor.Abort(errFenced)
			s.scheduler.remove(conn)
		case listed[i].device != stillDialling && !conn.used && !conn.isClosed:
			s.startUsingLocked(conn, listed[i].device)
		}
	}
	if s.connLocked(roleMain) == nil {
		s.endLocked(errFenced)
	}
	s.settleAndUnlock()
	return nil
}

// settleAndUnlock forgets the connections that are settled, and has their unconfirmed work sent
// another way or, if the session has ended, given up. It then lets waiting transfers try again.
func (s *Session) settleAndUnlock() {
	var settled []*serverConn
	s.conns = slices.DeleteFunc(s.conns, func(conn *serverConn) bool {
		isSettled := conn.isClosed && (conn.fenced || !conn.used || s.ended)
		if isSettled {
			settled = append(settled, conn)
		}
		return isSettled
	})
	s.advanceAndUnlock()
	for _, conn := range settled {
		conn.receipts.giveUp()
		s.resendNotices(conn)
	}
	s.scheduler.run()
}

// hasEnded reports whether the connections have been told to end.
func (s *Session) hasEnded() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ended
}
