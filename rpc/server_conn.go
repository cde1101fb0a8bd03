package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/window"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

var errExpired = fmt.Errorf("%w while the request was on its way", context.DeadlineExceeded)

// serverConn is the server's end of one connection. It receives requests, and sends answers.
type serverConn struct {
	session *Session
	actor   *qpactor.Conn
	role    role
	number  connNumber
	// isFirst is set for the connection that began the session.
	isFirst bool
	// closed is closed by OnClose.
	closed chan struct{}
	// blockedAnswers counts the answers that wait for room in the send queue.
	blockedAnswers atomic.Int32
	receipts       receipts
	line           line
	// hasHadOffer belongs to OnMessage.
	hasHadOffer bool

	// The session's lock guards these three. used is set once the session may send on the
	// connection, and server_session_conns.go explains the other two.
	used, isClosed, fenced bool

	// The scheduler's lock guards the remaining fields.
	device     deviceNumber
	window     window.Window
	bytesMoved uint64
}

func (s *Server) connHandler(loops *roundRobin) qpactor.Handler {
	connOf := qpactor.State[serverConn]
	return qpactor.Handler{
		OnRequest: func(r *qpactor.Request) { s.onRequest(r, loops) },
		OnOpen: func(actor *qpactor.Conn) {
			conn := connOf(actor)
			conn.session.onOpen(conn)
		},
		OnMessage: func(actor *qpactor.Conn, m qpactor.Message) {
			conn := connOf(actor)
			if err := conn.onMessage(m); err != nil {
				conn.session.end(err)
			}
		},
		OnClose: func(actor *qpactor.Conn, err error) {
			conn := connOf(actor)
			conn.session.onClose(conn, err)
		},
	}
}

// onMessage takes a message from the client. It returns an error if the client has broken the
// protocol.
func (c *serverConn) onMessage(m qpactor.Message) error {
	if len(m.Data) > 0 && kind(m.Data[0]) == kindRequest {
		return c.receiveRequest(m)
	}
	var f frame
	if err := f.parse(m.Data); err != nil {
		return err
	}
	s := c.session
	if !s.features.has(f.kind.needs()) {
		return errUnagreed(f.kind)
	}
	switch f.kind {
	case kindCancel, kindRecall:
		c.onCancel(&f)
	case kindCredential:
		return s.onCredential(f.body)
	case kindNoticed:
		return s.notices.onNoticed(f.id)
	case kindAddresses:
		c.onAddresses()
	case kindConns:
		return s.onConns(&f)
	case kindQuery:
		return c.onQuery(f.id)
	case kindKeys:
		return s.onKeys(&f)
	case kindEcho:
		return c.receipts.onEcho(f.id)
	default:
		return violation("a client sent a message of kind %d", f.kind)
	}
	return nil
}

func (c *serverConn) receiveRequest(m qpactor.Message) error {
	var request frame
	call, err := newCall(c, m, &request)
	if err != nil {
		return err
	}
	verdict, err := c.session.admit(call, &request)
	switch verdict {
	case verdictStart:
		c.dispatch(call)
		return nil
	case verdictBusy:
		c.refuse(kindBusy, call.id)
	case verdictLeaving:
		c.refuse(kindLeaving, call.id)
	case verdictExpired:
		c.session.server.counts.expired.Add(1)
		call.failUnadmitted(errExpired)
	case verdictDismissed:
		// The cause never changes once it is set, so it needs no lock.
		call.failUnadmitted(c.session.dismissal)
	case verdictIgnore:
	}
	call.retained.Release()
	return err
}

// refuse tells the client that a request has not started, so that it may be sent again.
func (c *serverConn) refuse(why kind, id uint32) {
	c.session.server.counts.refused.Add(1)
	_ = c.send(&frame{kind: why, id: id}, replyParts{}) // If the connection has ended, the client knows.
}

// floodSlack is for answers that have left, and that the server still counts.
const floodSlack = 1024

// isFlooded reports whether the client has gone on sending requests without receiving their
// answers, beyond what MaxClientCalls allows.
func (c *serverConn) isFlooded() bool {
	return int(c.blockedAnswers.Load()) > c.session.server.config.MaxClientCalls+floodSlack
}

// send sends an answer. It never waits: if the send queue is full, a goroutine waits in its place.
// Unless it fails, it takes over the parts, and runs their released func once the device is done.
func (c *serverConn) send(f *frame, parts replyParts) error {
	err := sender{conn: c.actor}.send(f, parts.buffers...)
	if errors.Is(err, qpactor.ErrWouldBlock) {
		c.sendLater(f, parts)
		return nil
	}
	released := parts.released
	if err == nil && released != nil {
		c.session.addWork()
		go func() {
			defer c.session.finishWork()
			c.awaitDevice()
			released()
		}()
	}
	return err
}

// sendLater adds an answer to the session's backlog, and starts a goroutine that sends it.
func (c *serverConn) sendLater(f *frame, parts replyParts) {
	size := len(f.body) + lengthOf(parts.buffers)
	c.session.growBacklog(size)
	c.blockedAnswers.Add(1)
	c.session.addWork()
	if parts.call != nil {
		parts.call.holdBody()
	}
	go c.sendBlocked(f.cloneAnswer(), parts.clone(), size)
}

// sendBlocked waits for room, sends the answer, and undoes the accounting of sendLater.
func (c *serverConn) sendBlocked(f frame, parts replyParts, size int) {
	defer c.session.finishWork()
	waiting := waitingSender(c.actor)
	if err := waiting.send(&f, parts.buffers...); err != nil {
		parts.releaseBuffers()
		failure := failureOf(err)
		failure.id = f.id
		_ = waiting.send(&failure) // If the connection has ended, the client knows.
	}
	c.blockedAnswers.Add(-1)
	c.session.shrinkBacklog(size)
	if parts.call != nil {
		parts.call.releaseBody()
	}
	if parts.released != nil {
		c.awaitDevice()
		parts.released()
	}
}

// awaitDevice returns once the device no longer reads anything that has been sent so far. After a
// failed flush, only the end of the connection proves that.
func (c *serverConn) awaitDevice() {
	if err := c.actor.Flush(context.Background()); err != nil {
		<-c.closed
	}
}
