package rpc

import (
	"errors"
	"net"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// keptAnswer is an answer in a session with rails. The server keeps it until the client has
// confirmed it, and sends it again if its connection is lost first. The client skips a repeat.
// Meanwhile the answer counts as the session's work, and as part of its backlog.
type keptAnswer struct {
	call  *Call
	frame frame
	// A send takes a pooled buffer for good, so parts are those of grants, which hold the user's
	// buffers in its place.
	grants   []*qpactor.Region
	parts    []qpactor.Buffer
	released func()
	size     int
}

// sendKept sends a call's answer, by the rules of serverConn.send.
func (c *Call) sendKept(f *frame, parts replyParts) error {
	k := &keptAnswer{call: c, frame: f.cloneAnswer(), released: parts.released}
	k.size = len(f.body) + lengthOf(parts.buffers)
	if err := k.hold(parts.buffers); err != nil {
		k.dropHolds()
		return err
	}
	session := c.conn.session
	session.addWork()
	session.growBacklog(k.size)
	c.holdBody()
	if err := k.send(); err != nil {
		k.undoAccounts()
		session.finishWork()
		return err
	}
	parts.releaseBuffers()
	return nil
}

func (k *keptAnswer) hold(buffers []qpactor.Buffer) error {
	for _, buffer := range buffers {
		grant, err := holdBuffer(buffer)
		if err != nil {
			return err
		}
		k.grants = append(k.grants, grant)
		k.parts = append(k.parts, grant.Buffer(0, buffer.Len()))
	}
	return nil
}

func (k *keptAnswer) dropHolds() {
	for _, grant := range k.grants {
		_ = grant.Close() // A hold has no key, so closing it cannot fail.
	}
	k.grants = nil
	k.parts = nil
}

// send gives the answer to a connection, and never waits. It returns an error only if the fault
// lies in the answer.
func (k *keptAnswer) send() error {
	conn := k.call.conn.session.connForAnswer(k.call.conn, k.size)
	err := sender{conn: conn.actor}.send(&k.frame, k.parts...)
	switch {
	case errors.Is(err, qpactor.ErrWouldBlock):
		conn.blockedAnswers.Add(1)
		go k.sendBlocked(conn)
	case isMessagesFault(err):
		return err
	default:
		k.awaitReceipt(conn)
	}
	return nil
}

// isMessagesFault reports whether a send has failed although its connection works.
func isMessagesFault(err error) bool { return err != nil && !errors.Is(err, net.ErrClosed) }

func (k *keptAnswer) sendBlocked(conn *serverConn) {
	err := waitingSender(conn.actor).send(&k.frame, k.parts...)
	conn.blockedAnswers.Add(-1)
	if isMessagesFault(err) {
		k.failInstead(err)
	} else {
		k.awaitReceipt(conn)
	}
}

// failInstead replaces an answer that cannot be sent with the reason.
func (k *keptAnswer) failInstead(err error) {
	k.dropHolds()
	k.frame = failureOf(err)
	k.frame.id = k.call.id
	_ = k.send() // A failure's text is cut until it fits.
}

func (k *keptAnswer) awaitReceipt(conn *serverConn) {
	if k.size > bulkSize || len(k.parts) > 0 {
		conn.receipts.expect(conn.actor, k)
	} else {
		conn.receipts.expectSoon(conn.actor, k)
	}
}

func (k *keptAnswer) arrived() { k.finish() }

func (k *keptAnswer) lost() {
	session := k.call.conn.session
	if session.hasEnded() {
		k.finish()
		return
	}
	// Sending may copy the answer, which must not hold up the loop.
	go func() {
		if err := k.send(); err != nil {
			k.failInstead(err)
		}
	}()
}

// finish forgets the answer. No connection reads its parts any more.
func (k *keptAnswer) finish() {
	session := k.call.conn.session
	session.mu.Lock()
	delete(session.unconfirmed, k.call.id)
	session.mu.Unlock()
	k.undoAccounts()
	if k.released == nil {
		session.finishWork()
		return
	}
	go func() {
		defer session.finishWork()
		k.released()
	}()
}

func (k *keptAnswer) undoAccounts() {
	k.dropHolds()
	k.call.releaseBody()
	k.call.conn.session.shrinkBacklog(k.size)
}
