package rpc

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// These are the values of Call.answeredBy. The library answers in the user's place when the handler
// has returned without an answer and its context has ended. The user may still answer after that,
// but the late answer sends nothing.
const (
	byNobody int32 = iota
	byLibrary
	byUser
)

// Reply answers with a copy of body. An error means that the client does not get the reply: the
// client has given up, the connection has ended, the call was already answered, or the reply is too
// large. If it is too large, the client gets [CodeTooLarge].
//
// Reply waits only if all of these hold:
//
//   - body is over 64 KiB.
//   - Earlier replies are still waiting for this client to receive them.
//   - With body, the waiting replies would exceed four times ServerConfig.MaxClientBytes for this
//     client, or four times MaxBytes for all clients.
//
// Reply then waits for as long as the client goes on receiving. If the client receives nothing for
// Conn.StallTimeout, the reply is dropped and both ends get [CodeBacklog]. Once the handler has
// returned, that limit is a tenth as long.
func (c *Call) Reply(body []byte) error {
	return c.answer(&frame{kind: kindReply, body: body}, replyParts{}, nil)
}

// ReplyParts answers with up to [MaxReplyParts] buffers, joined end to end. It does not copy pooled
// buffers or parts of regions, and it never waits. Its errors mean the same as those of
// [Call.Reply].
//
// ReplyParts takes over the pooled buffers even if it fails, so never release them afterwards. That
// differs from [qpactor.Conn.SendParts], which leaves them with its caller after an error: a send
// can be tried again, but a call has only one answer.
//
// Leave all the bytes unchanged until released has run, which it does exactly once, on any
// goroutine. released may be nil. The call's Body may be among the bytes.
func (c *Call) ReplyParts(parts []qpactor.Buffer, released func()) error {
	return c.answer(&frame{kind: kindReply}, replyParts{buffers: parts, released: released, call: c}, nil)
}

// Fail answers with an error. The client gets the [*StatusError] that err wraps. If there is none,
// it gets err's text, with the library's code for err or else [CodeFailed].
func (c *Call) Fail(err error) error {
	if err == nil {
		err = errors.New("the handler failed, and gave no error")
	}
	f := failureOf(err)
	return c.answer(&f, replyParts{}, err)
}

// answer sends the user's answer, unless the call already has one. failure is nil for a reply.
func (c *Call) answer(f *frame, parts replyParts, failure error) error {
	switch c.answeredBy.Swap(byUser) {
	case byUser:
		parts.discard()
		return ErrAnswered
	case byLibrary:
		parts.discard()
		// answerForHandler kept the request's bytes for this late answer, which is done with them.
		c.releaseBody()
		return c.ctx.end(errCallAnswered)
	}
	if size := len(f.body); size > bulkSize {
		if err := c.awaitReplyRoom(size); err != nil {
			instead := failureOf(err)
			// Whether or not the failure reaches the client, err is why the reply did not.
			_ = c.sendAfterTransfers(&instead, parts, err)
			return err
		}
		defer c.conn.session.unreserveReply(size)
	}
	return c.sendAfterTransfers(f, parts, failure)
}

// sendAfterTransfers sends the answer behind every ReadOffer and WriteOffer that other goroutines
// have begun, because the client takes its offer back when the answer arrives. It never waits: if a
// transfer is under way, a goroutine waits in its place.
func (c *Call) sendAfterTransfers(f *frame, parts replyParts, failure error) error {
	if c.offer == nil || !c.isTransferring() {
		return c.sendAnswer(f, parts, failure)
	}
	later := f.cloneAnswer()
	laterParts := parts.clone()
	c.conn.session.growBacklog(len(later.body))
	go func() {
		c.awaitTransfers()
		c.conn.session.shrinkBacklog(len(later.body))
		_ = c.sendAnswer(&later, laterParts, failure) // The hook and the stats get the error.
	}()
	return nil
}

// sendAnswer stops counting the call against the limits, ends its context, and sends f. If the
// context had already ended or f cannot be sent, the client gets that error instead, and sendAnswer
// returns it.
func (c *Call) sendAnswer(f *frame, parts replyParts, failure error) error {
	defer c.halfDone()
	session := c.conn.session
	session.freeSlot(c)
	f.id = c.id
	f.notRun = failure != nil && !c.started.Load()

	err := c.ctx.end(errCallAnswered) // This is an error only if the context had already ended.
	if err != nil {
		session.server.counts.canceled.Add(1)
	} else {
		err = c.send(f, parts)
		if err != nil || failure != nil {
			session.server.counts.failed.Add(1)
		}
	}
	c.finalErr = failure
	if failure == nil {
		c.finalErr = err
	}
	if err == nil {
		return nil
	}
	if !session.sendsEnd() {
		instead := c.failureFor(err)
		instead.notRun = f.notRun
		_ = c.send(&instead, replyParts{}) // If the connection has ended, the client knows.
	}
	parts.discard()
	return err
}

// failureFor returns a failure of the library's own making.
func (c *Call) failureFor(err error) frame {
	f := failureOf(err)
	f.id = c.id
	f.late = c.hasSendTime && c.ctx.isOverdue()
	return f
}

// failUnadmitted fails a request that never had a slot.
func (c *Call) failUnadmitted(err error) {
	f := c.failureFor(err)
	f.notRun = true
	_ = c.conn.send(&f, replyParts{}) // If the connection has ended, the client knows.
}

// send sends the answer of a call whose slot has been freed, by the rules of serverConn.send.
// Without rails, a large answer takes the bulk connection, unless the call has an offer: then the
// answer must stay behind the call's WRITEs.
func (c *Call) send(f *frame, parts replyParts) error {
	session := c.conn.session
	if session.hasRails() {
		return c.sendKept(f, parts)
	}
	size := len(f.body) + lengthOf(parts.buffers)
	if size <= bulkSize || c.offer != nil {
		return c.conn.send(f, parts)
	}
	return session.connForAnswer(c.conn, size).send(f, parts)
}

// replyParts holds the arguments of ReplyParts. It is empty for every other kind of answer.
type replyParts struct {
	buffers  []qpactor.Buffer
	released func()
	// call is kept because the buffers may point into its request.
	call *Call
}

// clone copies the list of buffers, which the user may reuse once ReplyParts has returned.
func (p replyParts) clone() replyParts {
	return replyParts{buffers: append([]qpactor.Buffer(nil), p.buffers...), released: p.released, call: p.call}
}

func (p replyParts) releaseBuffers() {
	for _, buffer := range p.buffers {
		buffer.Release() // This does nothing to a part of a region.
	}
}

// discard disposes of parts that were not sent.
func (p replyParts) discard() {
	p.releaseBuffers()
	if p.released != nil {
		p.released()
	}
}
