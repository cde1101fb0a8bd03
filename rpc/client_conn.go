package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file opens and ends the connections of a session. The main connection comes first. Without
// rails, a bulk connection is added when large messages or offers need it. client_rails.go decides
// which connections a session with rails has, and client_dial.go where and when a session is
// opened.

// bulkRedialDelay is how long a session does without a bulk connection after it failed to get one.
const bulkRedialDelay = 10 * time.Second

// clientConn is one connection of a session, from its dial until its QP is gone. The client's lock
// guards it.
type clientConn struct {
	role   role
	number connNumber
	// actor and device are set when the connection has opened, and never change afterwards.
	actor  *qpactor.Conn
	device device
	// isEnding is set once the connection is known to take no more sends.
	isEnding bool
}

// device is a session's name for one of the client's devices, and the memory that it reaches.
type device struct {
	number deviceNumber
	memory qpactor.Memory
}

func (c *clientConn) isUsable() bool { return c.actor != nil && !c.isEnding }

// openSession dials a main connection, and returns its session once the server has admitted it.
func (c *Client) openSession(ctx context.Context, l *loop.Loop, address string) (*clientSession, error) {
	s := newClientSession(c, l)
	c.mu.Lock()
	c.sessions[s] = struct{}{}
	c.running.Add(1)
	conn := s.addConnLocked(roleMain)
	c.mu.Unlock()

	if err := s.dial(ctx, conn, address, c.config.Conn); err != nil {
		return nil, err
	}
	if err := s.presentCredential(ctx, conn.actor); err != nil {
		s.end(err)
		return nil, &qpactor.Error{Op: "dial", Addr: s.peer.Addr, Err: err}
	}
	return s, nil
}

// addConnLocked adds a connection that the caller must go on to dial.
func (s *clientSession) addConnLocked(as role) *clientConn {
	conn := &clientConn{role: as, number: s.dials}
	s.dials++
	s.conns = append(s.conns, conn)
	return conn
}

// connLocked returns a usable connection, with the given role if there is one, or else nil.
func (s *clientSession) connLocked(as role) (found *clientConn) {
	for _, conn := range s.conns {
		if !conn.isUsable() {
			continue
		}
		if conn.role == as {
			return conn
		}
		found = cmp.Or(found, conn)
	}
	return found
}

// sendOnMain sends one of the session's own messages, and waits for room. The message is lost if
// its connection ends.
func (s *clientSession) sendOnMain(f *frame) {
	s.client.mu.Lock()
	conn := s.connLocked(roleMain)
	s.client.mu.Unlock()
	if conn != nil {
		_ = waitingSender(conn.actor).send(f)
	}
}

// usableLocked returns all the usable connections that have a role.
func (s *clientSession) usableLocked(as role) (conns []*clientConn) {
	for _, conn := range s.conns {
		if conn.isUsable() && conn.role == as {
			conns = append(conns, conn)
		}
	}
	return conns
}

// dialBulkLocked begins to dial the bulk connection, unless that has been done or is not yet due.
// Until the bulk connection is open, the main one carries everything.
func (s *clientSession) dialBulkLocked() {
	if len(s.conns) > 1 || s.hasRails() || !s.isActive || time.Now().Before(s.nextBulkDial) {
		return
	}
	conn := s.addConnLocked(roleBulk)
	s.client.running.Go(func() {
		if err := s.dial(s.dialCtx, conn, s.peer.Addr.String(), s.client.config.Conn); err != nil {
			s.client.counts.failedDials.Add(1)
		}
	})
}

// dial opens a connection, or else removes it from the session.
func (s *clientSession) dial(ctx context.Context, conn *clientConn, address string, config qpactor.Config) error {
	config.PrivateData = hello{
		oldest: version, newest: version, role: conn.role, token: s.token,
		features: s.client.features(), number: conn.number,
	}.encode()
	var actor *qpactor.Conn
	err := s.client.namespace.Do(func() (err error) {
		actor, err = qpactor.Dial(ctx, s.loop, address, config, s.connHandler(conn))
		return err
	})
	if err != nil {
		s.removeConn(conn, err)
		return explainRejection(err)
	}
	// The dial can return before OnOpen has run, so both of them open the connection.
	if err := s.open(conn, actor); err != nil {
		return &qpactor.Error{Op: "dial", Addr: actor.RemoteAddr(), Err: err}
	}
	return nil
}

// features returns what the client's hellos announce.
func (c *Client) features() features {
	wanted := featureSessions
	if c.config.OnNotice != nil {
		wanted |= featureNotices
	}
	if c.config.Rails > 1 {
		wanted |= featureRails
	}
	return wanted
}

// explainRejection adds the reason to the error of a dial that the server has rejected. An rpc
// server sends its hello with a rejection too. If the hello is of another protocol or version, that
// is the reason. If it is valid, the server had no room.
func explainRejection(err error) error {
	rejection, ok := errors.AsType[*cmevents.RejectError](err)
	if !ok || len(rejection.PrivateData) == 0 {
		return err
	}
	_, helloErr := parseHello(rejection.PrivateData)
	return fmt.Errorf("%w: %w", err, cmp.Or(helloErr, qpactor.ErrOverloaded))
}

func (s *clientSession) connHandler(conn *clientConn) qpactor.Handler {
	return qpactor.Handler{
		OnOpen: func(actor *qpactor.Conn) { _ = s.open(conn, actor) }, // The dial reports the error.
		OnMessage: func(actor *qpactor.Conn, m qpactor.Message) {
			if err := s.onMessage(actor, m); err != nil {
				s.end(err)
			}
		},
		OnClose: func(_ *qpactor.Conn, err error) { s.removeConn(conn, err) },
	}
}

// open checks the server's hello, and makes the connection usable. After an error it has aborted
// the connection. It may be repeated.
func (s *clientSession) open(conn *clientConn, actor *qpactor.Conn) error {
	server, err := parseHello(actor.PrivateData())
	isFirst := conn.number == 0
	if err == nil && (server.maxCalls == 0 || server.token != s.token) {
		err = errNotRPC
	}
	if err == nil && !isFirst && s.hasRails() && !server.features.has(featureRails) {
		err = violation("another server than the session's has answered")
	}
	if err != nil {
		actor.Abort(err)
		return err
	}
	memory := actor.Memory()

	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	if conn.actor != nil {
		return nil
	}
	if isFirst {
		s.peer = peerOf(actor, s.client.config.Fallback)
		s.maxCalls = int(server.maxCalls)
		s.bulkBytes.limit = int(server.maxBytes)
		s.features = server.features &^ (featureRails &^ s.client.features())
	}
	conn.actor = actor
	conn.device = s.deviceForLocked(conn, memory)
	s.goodbyesDue++
	switch {
	case s.ended:
		// The session ended while this connection was being dialled.
		closeOrAbort(actor, s.cause)
	case s.hasRails() && !isFirst:
		s.announceLocked(conn)
	}
	return nil
}

// removeConn records that a dial has failed or a connection has ended.
func (s *clientSession) removeConn(conn *clientConn, cause error) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.conns = slices.DeleteFunc(s.conns, func(other *clientConn) bool { return other == conn })
	conn.isEnding = true
	survivor := s.connLocked(roleMain)
	switch {
	case s.ended && conn.actor == nil:
	case s.ended || survivor == nil:
		s.endLocked(cause)
	case conn.actor == nil && !s.hasRails():
		s.nextBulkDial = time.Now().Add(bulkRedialDelay)
	case s.hasRails() && cause != nil:
		s.recoverLocked(conn, survivor)
	default:
		s.endLocked(cause)
	}
	if len(s.conns) == 0 {
		s.finishLocked()
	}
}
