package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file opens the two connections of a session. The main connection comes first, and the bulk
// connection is added when large messages or offers need it. client_dial.go decides where and when
// a session is opened.

// bulkRedialDelay is how long a session does without a bulk connection after it failed to get one.
const bulkRedialDelay = 10 * time.Second

// openSession dials a main connection, and returns its session once the server has accepted it with
// a valid hello (see wire_hello.go).
func (c *Client) openSession(ctx context.Context, l *loop.Loop, address string) (*clientSession, error) {
	s := newClientSession(c, l)
	c.mu.Lock()
	c.sessions[s] = struct{}{}
	c.running.Add(1)
	c.mu.Unlock()

	conn, err := s.dial(ctx, address, roleMain)
	if err != nil {
		return nil, err
	}
	server, err := parseHello(conn.PrivateData())
	if err == nil && (server.maxCalls == 0 || server.token != s.token) {
		err = errNotRPC
	}
	if err != nil {
		conn.Abort(err)
		return nil, &qpactor.Error{Op: "dial", Addr: conn.RemoteAddr(), Err: err}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	s.conns[roleMain] = conn
	s.maxCalls = int(server.maxCalls)
	s.bulkBytes.limit = int(server.maxBytes)
	s.features = server.features
	return s, nil
}

// dialBulkLocked begins to dial the bulk connection, unless that has been done or is not yet due.
// Until the bulk connection is open, the main one carries everything.
func (s *clientSession) dialBulkLocked() {
	if s.bulkDialed || s != s.client.current || time.Now().Before(s.nextBulkDial) {
		return
	}
	s.bulkDialed = true
	s.connRefs++
	address := s.conns[roleMain].RemoteAddr().String()
	s.client.running.Go(func() {
		if _, err := s.dial(s.dialCtx, address, roleBulk); err != nil {
			s.bulkDialFailed()
		}
	})
}

func (s *clientSession) bulkDialFailed() {
	s.client.counts.failedDials.Add(1)
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.bulkDialed = false
	s.nextBulkDial = time.Now().Add(bulkRedialDelay)
}

// dial opens one connection. The caller must have counted it in connRefs, and that count is dropped
// when the dial fails or the connection ends.
func (s *clientSession) dial(ctx context.Context, address string, as role) (*qpactor.Conn, error) {
	config := s.client.config.Conn
	config.PrivateData = hello{oldest: version, newest: version, role: as, token: s.token}.encode()
	var conn *qpactor.Conn
	err := s.client.namespace.Do(func() (err error) {
		conn, err = qpactor.Dial(ctx, s.loop, address, config, s.connHandler(as))
		return err
	})
	if err != nil {
		s.dropConnRef()
		return nil, explainRejection(err)
	}
	return conn, nil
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

func (s *clientSession) connHandler(as role) qpactor.Handler {
	return qpactor.Handler{
		OnOpen: func(conn *qpactor.Conn) { s.onOpen(conn, as) },
		OnMessage: func(conn *qpactor.Conn, m qpactor.Message) {
			if err := s.onMessage(m); err != nil {
				s.end(err)
				conn.Abort(err)
			}
		},
		OnClose: func(_ *qpactor.Conn, err error) {
			s.end(err)
			s.dropConnRef()
		},
	}
}

func (s *clientSession) onOpen(conn *qpactor.Conn, as role) {
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	s.conns[as] = conn
	s.goodbyesDue++
	if s.ended {
		// The session ended while this connection was being dialled.
		closeOrAbort(conn, s.cause)
	}
}
