package rpc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Call is a request that a server has in hand. Answer it once, from any
// goroutine, with Reply, ReplyParts or Fail. None of those waits for the client.
type Call struct {
	Method Method
	// Body and Meta are the caller's bytes. They are lent until the call is answered and its handler has returned.
	Body, Meta []byte

	link   *link
	id     uint32
	weight int
	ctx    callContext
	offer  []qpactor.Remote
	// transfers is held for reading while the device uses the offer.
	transfers sync.RWMutex

	// started is set once the handler is sure to be called.
	started, answered atomic.Bool
	// finish is the hook's, and gets outcome.
	finish  func(error)
	outcome error
	// steps counts two: that the answer has been given, and that the handler has returned.
	steps atomic.Int32

	// The request's bytes are in one of these.
	kept  qpactor.Buffer
	small [96]byte
	// bodyLoans counts their uses beyond the call's own.
	bodyLoans atomic.Int32
}

func newCall(k *link, m qpactor.Message) (*Call, error) {
	c := &Call{link: k, weight: weightOf(len(m.Data))}
	var data []byte
	if len(m.Data) <= len(c.small) {
		data = append(c.small[:0], m.Data...)
	} else {
		c.kept = m.Retain()
		data = c.kept.Bytes()
	}
	var f frame
	if err := f.parse(data); err != nil {
		c.kept.Release()
		return nil, err
	}
	c.Method, c.Body, c.Meta, c.id, c.offer = f.method, f.body, f.meta, f.id, f.offer
	if f.timeout > 0 {
		c.ctx.deadline = time.Now().Add(f.timeout)
	}
	return c, nil
}

// Peer returns the client's address, and the way that it came.
func (c *Call) Peer() Peer { return peerOf(c.link.conn, c.link.session.server.config.Fallback) }

// Memory returns where buffers for this call's reply and transfers come from.
func (c *Call) Memory() qpactor.Memory { return c.link.conn.Memory() }

func (c *Call) run(handler Handler) {
	server, returned := c.link.session.server, false
	defer func() {
		defer c.step()
		if !returned {
			c.crashed(recover())
		}
	}()
	if c.link.session.isBehind() {
		c.turnAway()
	} else {
		server.counts.calls.Add(1)
		c.serve(handler)
	}
	returned = true
}

func (c *Call) turnAway() {
	c.answered.Store(true)
	c.link.session.vacate(c)
	c.link.refuse(kindBusy, c.id)
	c.step()
}

func (c *Call) serve(handler Handler) {
	var ctx context.Context = &c.ctx
	if hook := c.link.session.server.config.Hook; hook != nil {
		ctx, c.finish = hook(ctx, c)
	}
	// Set first, so that an answer from another goroutine cannot say "not run" of a handler that then runs.
	c.started.Store(handler != nil)
	switch {
	case c.answered.Load():
	case handler == nil:
		_ = c.Fail(&StatusError{CodeNoMethod, fmt.Sprintf("the server has no handler for method %d", c.Method)})
	default:
		handler(ctx, c)
	}
}

// crashed takes a panic, or with a nil value a call of runtime.Goexit.
func (c *Call) crashed(value any) {
	server, cause := c.link.session.server, &qpactor.PanicError{Value: value, Stack: debug.Stack()}
	server.counts.panics.Add(1)
	if log := server.config.Logger; log != nil {
		log.Error("an rpc handler panicked", zap.Uint16("method", uint16(c.Method)), zap.Stringer("peer", c.Peer().Addr), zap.Error(cause))
	} else {
		fmt.Fprintf(os.Stderr, "rpc: method %d, called from %s: %v\n", c.Method, c.Peer().Addr, cause)
	}
	_ = c.Fail(&StatusError{CodePanic, "the handler panicked"}) // It may have answered first.
}

// step is called when the call has been answered, and when its handler has returned. The later ends the call.
func (c *Call) step() {
	if c.steps.Add(1) < 2 {
		return
	}
	defer c.link.session.finishWork()
	defer c.dropBody()
	if c.finish != nil {
		returned := false
		defer func() {
			if !returned {
				c.crashed(recover())
			}
		}()
		c.finish(c.outcome)
		returned = true
	}
}

// Reply answers with a copy of body. An error means that the caller does not get it: it has given up,
// the connection has ended, the call was already answered, or the reply is too large. In the last case the caller is told.
func (c *Call) Reply(body []byte) error {
	return c.answer(&frame{kind: kindReply, body: body}, gathered{}, nil)
}

// ReplyParts is [Call.Reply] with up to [MaxReplyParts] parts joined, and none of a region or a pool copied.
// Whether it succeeds or not, it takes the pool buffers among them. Leave all the bytes unchanged until
// released has run, which it does exactly once, on any goroutine. It may be nil. Body may be among the bytes.
func (c *Call) ReplyParts(parts []qpactor.Buffer, released func()) error {
	return c.answer(&frame{kind: kindReply}, gathered{parts, released, c}, nil)
}

// Fail answers with an error. The caller gets the [*StatusError] in err, or else err's words with the code that fits.
func (c *Call) Fail(err error) error {
	if err == nil {
		err = errors.New("the handler failed, and gave no error")
	}
	failure := failureOf(err)
	return c.answer(&failure, gathered{}, err)
}

func (c *Call) answer(f *frame, g gathered, failure error) error {
	if c.answered.Swap(true) {
		g.discard()
		return ErrAnswered
	}
	if c.offer == nil {
		return c.conclude(f, g, failure)
	}
	// The answer gives the offer back, so it must follow the transfers that other goroutines have begun.
	if c.transfers.TryLock() {
		c.transfers.Unlock()
		return c.conclude(f, g, failure)
	}
	later, laterParts := f.cloneAnswer(), g.clone()
	go func() {
		c.transfers.Lock()
		c.transfers.Unlock()                        //nolint:staticcheck // It only waits: no transfer begins after the answer.
		_ = c.conclude(&later, laterParts, failure) // The hook and the stats have the error.
	}()
	return nil
}

func (c *Call) conclude(f *frame, g gathered, failure error) error {
	defer c.step()
	session := c.link.session
	session.vacate(c)
	f.id, f.notRun = c.id, failure != nil && !c.started.Load()

	err := c.ctx.end(errCallAnswered)
	if err != nil {
		session.server.counts.canceled.Add(1)
	} else if err = c.linkFor(len(f.body)+lengthOf(g.parts)).post(f, g); err != nil || failure != nil {
		session.server.counts.failed.Add(1)
	}
	if c.outcome = failure; failure == nil {
		c.outcome = err
	}
	if err != nil {
		instead := failureOf(err)
		instead.id, instead.notRun = c.id, f.notRun
		_ = c.link.post(&instead, gathered{}) // If the connection has ended, the client knows.
		g.discard()
	}
	return err
}

// dropBody ends one use of the request's bytes: the call's own, or that of an answer which waits for room.
func (c *Call) dropBody() {
	if c.bodyLoans.Add(-1) < 0 {
		c.kept.Release()
	}
}

// linkFor returns the connection for an answer of that size. One that may follow WRITEs must stay behind them.
func (c *Call) linkFor(size int) *link {
	if bulk := c.link.session.bulk.Load(); bulk != nil && size > bulkSize && c.offer == nil {
		return bulk
	}
	return c.link
}
