package rpc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Call is a request that a server has in hand. Answer it once, from any goroutine, with Reply, ReplyParts or Fail.
type Call struct {
	Method Method
	// Body and Meta are the caller's bytes. They are lent until you have answered and the handler has
	// returned. If the library answers in your place, they last until you do too, or let go of the Call.
	Body, Meta []byte

	link    *link
	handler Handler
	id      uint32
	// hasSendTime says that ctx's deadline rests on what the server knows of the client's clock.
	hasSendTime bool
	weight      int
	ctx         callContext
	offer       []qpactor.Remote
	// transfers is held for reading while the device uses the offer.
	transfers sync.RWMutex

	// started is set once the handler is sure to be called.
	started  atomic.Bool
	answerer atomic.Int32
	// finish is the hook's, and gets outcome.
	finish  func(error)
	outcome error
	// steps counts two: that the answer has been given, and that the handler has returned.
	steps atomic.Int32

	// The request's bytes are in one of these.
	kept  qpactor.Buffer
	small [104]byte
	// bodyLoans counts their uses beyond the call's own.
	bodyLoans atomic.Int32
}

// These are the values of Call.answerer. The user's answer can follow the library's, and then sends nothing.
const (
	nobody int32 = iota
	library
	user
)

// newCall keeps the request's bytes, and parses them into f.
func newCall(k *link, m qpactor.Message, f *frame) (*Call, error) {
	c := &Call{link: k, weight: weightOf(len(m.Data))}
	var data []byte
	if len(m.Data) <= len(c.small) {
		data = append(c.small[:0], m.Data...)
	} else {
		if c.weight == 0 {
			// A message of no connection is retained by a copy. So a call that is never answered keeps no receive buffer.
			m = qpactor.Message{Data: m.Data}
		}
		c.kept = m.Retain()
		data = c.kept.Bytes()
	}
	if err := f.parse(data); err != nil {
		c.kept.Release()
		return nil, err
	}
	c.Method, c.Body, c.Meta, c.id, c.offer = f.method, f.body, f.meta, f.id, f.offer
	c.hasSendTime = f.sendTime > 0
	return c, nil
}

// Peer returns the client's address, and the way that it came. It is the same for every call of a session.
func (c *Call) Peer() Peer { return c.link.session.peer }

// Memory returns where buffers for this call's reply and transfers come from.
func (c *Call) Memory() qpactor.Memory { return c.link.conn.Memory() }

func (c *Call) run() {
	server, returned := c.link.session.server, false
	defer func() {
		defer c.step()
		if !returned {
			c.reportCrash(recover())
			_ = c.Fail(&StatusError{CodePanic, "the handler panicked"}) // It may have answered first.
		}
	}()
	if c.link.session.isBehind() {
		c.turnAway()
	} else {
		server.counts.calls.Add(1)
		c.serve()
	}
	returned = true
}

func (c *Call) turnAway() {
	c.answerer.Store(user)
	c.link.session.vacate(c)
	c.link.refuse(kindBusy, c.id)
	c.step()
}

func (c *Call) serve() {
	var ctx context.Context = &c.ctx
	if hook := c.link.session.server.config.Hook; hook != nil {
		ctx, c.finish = hook(ctx, c)
	}
	// Set first, so that an answer from another goroutine cannot say "not run" of a handler that then runs.
	c.started.Store(c.handler != nil)
	switch {
	case c.answerer.Load() != nobody:
	case c.handler == nil:
		_ = c.Fail(&StatusError{CodeNoMethod, fmt.Sprintf("the server has no handler for method %d", c.Method)})
	default:
		c.handler(ctx, c)
	}
	if c.answerer.Load() == nobody {
		c.answerOnceEnded(ctx)
	}
}

// reportCrash takes a panic, or with a nil value a call of runtime.Goexit.
func (c *Call) reportCrash(value any) {
	server, cause := c.link.session.server, &qpactor.PanicError{Value: value, Stack: debug.Stack()}
	server.counts.panics.Add(1)
	if log := server.config.Logger; log != nil {
		log.Error("an rpc handler panicked", zap.Uint16("method", uint16(c.Method)), zap.Stringer("peer", c.Peer().Addr), zap.Error(cause))
	} else {
		fmt.Fprintf(os.Stderr, "rpc: method %d, called from %s: %v\n", c.Method, c.Peer().Addr, cause)
	}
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
				c.reportCrash(recover())
			}
		}()
		c.finish(c.outcome)
		returned = true
	}
}

// Reply answers with a copy of body. An error means that the caller does not get it: it has given up,
// the connection has ended, the call was already answered, or the reply is too large. In the last case the caller is told.
//
// It waits only with a body over 64 KiB, for a client that is four times ServerConfig.MaxClientBytes behind with its
// replies, and only for as long as that client goes on taking them. If not, both ends get [CodeBacklog].
func (c *Call) Reply(body []byte) error {
	return c.answer(&frame{kind: kindReply, body: body}, gathered{}, nil)
}

// ReplyParts is [Call.Reply] with up to [MaxReplyParts] parts joined, and none of a region or a pool copied. It never waits.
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
	switch c.answerer.Swap(user) {
	case user:
		g.discard()
		return ErrAnswered
	case library:
		g.discard()
		c.dropBody()
		return c.ctx.end(errCallAnswered)
	}
	if size := len(f.body); size > bulkSize {
		if err := c.reserveCopy(size); err != nil {
			instead := failureOf(err)
			_ = c.concludeInTurn(&instead, g, err) // Whatever becomes of that, err is why the reply did not go.
			return err
		}
		defer c.link.session.unreserve(size)
	}
	return c.concludeInTurn(f, g, failure)
}

// concludeInTurn has the answer, which gives the offer back, follow the transfers that other goroutines have begun.
func (c *Call) concludeInTurn(f *frame, g gathered, failure error) error {
	if c.offer == nil {
		return c.conclude(f, g, failure)
	}
	if c.transfers.TryLock() {
		c.transfers.Unlock()
		return c.conclude(f, g, failure)
	}
	later, laterParts := f.cloneAnswer(), g.clone()
	c.link.session.growBacklog(len(later.body))
	go func() {
		c.transfers.Lock()
		c.transfers.Unlock() //nolint:staticcheck // It only waits: no transfer begins after the answer.
		c.link.session.shrinkBacklog(len(later.body))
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
	c.outcome = failure
	if failure == nil {
		c.outcome = err
	}
	if err != nil {
		c.sendFailure(err, f.notRun)
		g.discard()
	}
	return err
}

// sendFailure is the library's own answer.
func (c *Call) sendFailure(err error, unstarted bool) {
	f := failureOf(err)
	f.id, f.notRun, f.late = c.id, unstarted, c.hasSendTime && c.ctx.isOverdue()
	_ = c.link.post(&f, gathered{}) // If the connection has ended, the client knows.
}

// dropBody ends one use of the request's bytes: the call's own, or that of an answer which waits for room or may yet come.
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
