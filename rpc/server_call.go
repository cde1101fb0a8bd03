package rpc

import (
	"context"
	"fmt"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// smallRequestSize is the largest request whose bytes are kept inside its Call, which saves an
// allocation.
const smallRequestSize = 104

// Call is a request that a server has received. Answer it once, from any goroutine, with
// [Call.Reply], [Call.ReplyParts] or [Call.Fail].
type Call struct {
	// Method is the method that the client has called.
	Method Method
	// Body and Meta are the bytes of the client's request. They are valid until you have answered
	// and the handler has returned. If the library answers in your place (see [Handler]), they stay
	// valid until you answer too, or drop your last reference to the Call.
	Body, Meta []byte

	conn  *serverConn
	route *route
	id    uint32
	// hasSendTime is set if ctx's deadline depends on what the server knows of the client's clock.
	hasSendTime bool
	// bulkBytes is what the request counts against the byte limits.
	bulkBytes int
	ctx       callContext
	// offer is nil if the request has none.
	offer *callOffer

	// started is set once the handler may have been called.
	started atomic.Bool
	// answeredBy is byNobody, byLibrary or byUser.
	answeredBy atomic.Int32
	// hookFinish is the func that the hook returned, and finalErr is the argument for it.
	hookFinish func(error)
	finalErr   error
	// halvesDone counts the two halves of a call, which can end in either order: the answer has
	// been given, and the handler has returned.
	halvesDone atomic.Int32

	// The request's bytes are in retained or, if they fit, in small.
	retained qpactor.Buffer
	small    [smallRequestSize]byte
	// extraBodyHolds counts the calls of holdBody, less those of releaseBody. The call's own hold
	// on the request's bytes is not counted, so the bytes are freed when this reaches -1.
	extraBodyHolds atomic.Int32
}

// newCall makes a call that owns the bytes of a request, and parses those bytes into f.
func newCall(conn *serverConn, m qpactor.Message, f *frame) (*Call, error) {
	c := &Call{conn: conn, bulkBytes: bulkBytesOf(len(m.Data))}
	var data []byte
	if len(m.Data) <= len(c.small) {
		data = append(c.small[:0], m.Data...)
	} else {
		if c.bulkBytes == 0 {
			// This new Message belongs to no connection, so Retain copies its bytes to the heap. A
			// call that is never answered then does not keep a receive buffer.
			m = qpactor.Message{Data: m.Data}
		}
		c.retained = m.Retain()
		data = c.retained.Bytes()
	}
	err := f.parse(data)
	hasRails := conn.session.hasRails()
	if (hasRails && f.offer != nil) || (!hasRails && f.keys != nil) {
		err = violation("an offer in a form that the hellos did not agree on")
	}
	if err != nil {
		c.retained.Release()
		return nil, err
	}
	c.Method = f.method
	c.Body = f.body
	c.Meta = f.meta
	c.id = f.id
	c.hasSendTime = f.sendTime > 0
	if f.offer != nil {
		c.offer = newCallOffer(keySet{parts: f.offer})
	} else if f.keys != nil {
		c.offer = newCallOffer(f.keys...)
	}
	return c, nil
}

// Session returns the session that has made the call. It is the same for all of a client's calls,
// whichever connection they take, until the client dials afresh.
func (c *Call) Session() *Session { return c.conn.session }

// Peer returns the client's address, and the provider through which it came. The result is the same
// for every call of a session.
func (c *Call) Peer() Peer { return c.conn.session.peer }

// Carrier says what moves the bytes of the connection on which the call came.
func (c *Call) Carrier() verbs.Carrier { return c.conn.actor.QP().Carrier() }

// Memory returns the memory from which to take buffers for this call's reply and transfers.
func (c *Call) Memory() qpactor.Memory { return c.conn.actor.Memory() }

// run runs the hook and the handler, unless too many of the client's replies are waiting. A panic,
// or a runtime.Goexit, fails only this call.
func (c *Call) run() {
	returned := false
	defer func() {
		defer c.halfDone()
		if !returned {
			c.reportPanic(recover())
			// This fails harmlessly if the handler answered before it panicked.
			_ = c.Fail(&StatusError{Code: CodePanic, Message: "the handler panicked"})
		}
	}()
	session := c.conn.session
	if session.isBacklogged() {
		c.refuseAsBusy()
	} else {
		session.server.counts.calls.Add(1)
		c.serve()
	}
	returned = true
}

// refuseAsBusy answers a call without starting it. The client will send it again.
func (c *Call) refuseAsBusy() {
	c.answeredBy.Store(byUser) // No handler will see the call, so no late answer can come.
	c.conn.session.freeSlot(c)
	c.conn.session.server.counts.refused.Add(1)
	_ = c.send(&frame{kind: kindBusy, id: c.id}, replyParts{}) // If the connection has ended, the client knows.
	c.halfDone()
}

// serve runs the hook and then the handler.
func (c *Call) serve() {
	var ctx context.Context = &c.ctx
	if hook := c.conn.session.server.config.Hook; hook != nil {
		ctx, c.hookFinish = hook(ctx, c)
	}
	// started is set before answeredBy is read. Otherwise an answer from another goroutine could
	// tell the client "not run" just before the handler runs.
	handler := c.route.handler
	c.started.Store(handler != nil)
	switch {
	case c.answeredBy.Load() != byNobody:
		// The hook has answered.
	case handler == nil:
		message := fmt.Sprintf("the server has no handler for method %d", c.Method)
		_ = c.Fail(&StatusError{Code: CodeNoMethod, Message: message})
	default:
		handler(ctx, c)
	}
	if c.answeredBy.Load() == byNobody {
		c.answerWhenContextEnds(ctx)
	}
}

func (c *Call) reportPanic(value any) {
	method := zap.Uint16("method", uint16(c.Method))
	c.conn.session.server.reportPanic(fmt.Sprintf("method %d", c.Method), value, c.Peer(), method)
}

// halfDone is called twice: when the call has been answered, and when its handler has returned. The
// second time it finishes the call.
func (c *Call) halfDone() {
	if c.halvesDone.Add(1) < 2 {
		return
	}
	// These are deferred so that they happen even if the hook calls runtime.Goexit.
	defer c.conn.session.finishWork()
	defer c.releaseBody()
	if c.hookFinish != nil {
		c.runHookFinish()
	}
}

func (c *Call) runHookFinish() {
	returned := false
	defer func() {
		if !returned {
			c.reportPanic(recover())
		}
	}()
	c.hookFinish(c.finalErr)
	returned = true
}

// holdBody keeps the request's bytes beyond the end of the call, for an answer that waits for room
// or that may still come.
func (c *Call) holdBody() { c.extraBodyHolds.Add(1) }

// releaseBody drops the call's own hold on the request's bytes, or one from holdBody. Dropping the
// last hold frees the bytes.
func (c *Call) releaseBody() {
	if c.extraBodyHolds.Add(-1) < 0 {
		c.retained.Release()
	}
}
