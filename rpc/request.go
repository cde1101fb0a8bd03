package rpc

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A request that a busy server has refused is sent again after a pause, which doubles between these.
const (
	firstRetry = time.Millisecond
	lastRetry  = 100 * time.Millisecond
)

// Request is a call in full. Leave its slices unchanged until the call has its result.
type Request struct {
	Method Method
	Body   []byte
	// Meta is up to [MaxMeta] bytes for the server's hook, such as a trace id or a credential.
	Meta []byte

	// Offer lends the server up to [MaxOffer] parts of regions, each under 4 GiB, which its handler reads or
	// writes with no copy. A part's key opens its whole region, with all its rights, to every peer of the client's loop.
	Offer []qpactor.Buffer
	// Returned runs exactly once, when no server can touch the offer any more. That is before the call has
	// its result, unless its context ends it. Then it is later, on a goroutine of its own,
	// when the server has answered after all or the connection is gone. It may be nil.
	Returned func()
}

// Call sends body to method, and waits for the reply, which is the caller's to keep. It is short for [Client.Do].
func (c *Client) Call(ctx context.Context, method Method, body []byte) ([]byte, error) {
	return c.Do(ctx, Request{Method: method, Body: body})
}

// Do makes a call and waits for its result, or until ctx ends, which leaves the connection alive. The handler
// sees ctx's deadline and its cancellation. A request that a server declares unstarted is
// sent again. The error is an [*Error], which says whether the request can have run.
func (c *Client) Do(ctx context.Context, request Request) ([]byte, error) {
	if c.config.Hook != nil {
		return c.doHooked(ctx, request)
	}
	return c.do(ctx, &request)
}

// doHooked is apart from Do, so that only a hook makes the request escape to the heap.
func (c *Client) doHooked(ctx context.Context, request Request) ([]byte, error) {
	finish := c.config.Hook(ctx, &request)
	reply, err := c.do(ctx, &request)
	if finish != nil {
		finish(err)
	}
	return reply, err
}

// Go is [Client.Do] that returns at once, so even an inline callback may use it. Unless it gives an error, done gets the
// result exactly once, on a goroutine of its own. With ClientConfig.MaxAsync calls
// unfinished it gives [qpactor.ErrWouldBlock]; then neither done nor Returned runs.
func (c *Client) Go(ctx context.Context, request Request, done func(reply []byte, err error)) error {
	if done == nil {
		return &Error{Method: request.Method, Err: errors.New("done is nil; every call's result must have a taker")}
	}
	if c.counts.async.Add(1) > int64(c.config.MaxAsync) {
		c.counts.async.Add(-1)
		return &Error{Method: request.Method, Err: fmt.Errorf("ClientConfig.MaxAsync: %w", qpactor.ErrWouldBlock)}
	}
	go func() {
		reply, err := c.Do(ctx, request)
		c.counts.async.Add(-1)
		done(reply, err)
	}()
	return nil
}

// fate is how one attempt at a call has ended.
type fate uint8

const (
	// sent means that it has not ended yet.
	sent fate = iota
	replied
	failedUnrun
	failedPerhapsRun
	// abandoned is failedPerhapsRun, with the offer still lent.
	abandoned
	// These two mean that the request did not start, and is sent again.
	busy
	misdirected
)

// result is what an attempt comes to.
type result struct {
	fate   fate
	reply  []byte
	err    error
	server netip.AddrPort
}

// attempt is one sending of a request. Its caller's goroutine sends it, so nothing else reads the caller's bytes.
type attempt struct {
	weight int
	isBulk bool
	// wake says that the attempt has left the queue, and answer that it has its result.
	wake, answer chan struct{}
	result       result

	// The client's lock guards these.
	queued  *list.Element
	session *clientSession
	conn    *qpactor.Conn
	id      uint32
	// An abandoned attempt keeps its place until the server answers. Then returned runs.
	abandoned bool
	returned  func()
}

var attempts = sync.Pool{New: func() any { return &attempt{wake: make(chan struct{}, 1), answer: make(chan struct{}, 1)} }}

// await reports false if ctx ended first.
func await(ctx context.Context, signal <-chan struct{}) bool {
	done := ctx.Done()
	if done == nil {
		<-signal
		return true
	}
	select {
	case <-signal:
		return true
	case <-done:
		return false
	}
}

func (c *Client) do(ctx context.Context, request *Request) ([]byte, error) {
	c.counts.calls.Add(1)
	r := c.try(ctx, request)
	for pause := firstRetry; r.fate == busy || r.fate == misdirected; {
		c.counts.resent.Add(1)
		wasBusy := r.fate == busy
		if wasBusy {
			sleep(ctx, pause)
			pause = min(2*pause, lastRetry)
		}
		if r = c.try(ctx, request); wasBusy && r.fate == failedUnrun && ctx.Err() != nil {
			r.err = fmt.Errorf("%w, after the server had refused it at one of its limits", r.err)
		}
	}
	if r.fate != abandoned && request.Returned != nil {
		request.Returned()
	}
	if r.fate == replied {
		return r.reply, nil
	}
	c.counts.failed.Add(1)
	return nil, &Error{request.Method, r.server, r.fate != failedUnrun, r.err}
}

// sleep waits for half of d to all of it, so that clients fall out of step.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d - rand.N(d/2+1)):
	case <-ctx.Done():
	}
}

func (c *Client) try(ctx context.Context, request *Request) result {
	switch {
	case ctx.Err() != nil:
		return result{fate: failedUnrun, err: whyEnded(ctx)}
	case len(request.Meta) > MaxMeta || len(request.Offer) > MaxOffer:
		return result{fate: failedUnrun, err: fmt.Errorf("%w: it has %d bytes of Meta and offers %d parts, and the limits are %d and %d",
			qpactor.ErrTooLarge, len(request.Meta), len(request.Offer), MaxMeta, MaxOffer)}
	}
	a := attempts.Get().(*attempt)
	a.weight = weightOf(requestSize(request))
	a.isBulk = a.weight > 0 || lengthOf(request.Offer) > bulkSize
	var r result
	if err := c.place(ctx, a); err != nil {
		r = result{fate: failedUnrun, err: err}
	} else {
		r = a.exchange(ctx, request)
		r.server = a.conn.RemoteAddr()
	}
	if r.fate != abandoned {
		*a = attempt{wake: a.wake, answer: a.answer}
		attempts.Put(a)
	}
	return r
}

// exchange sends the request of an attempt that has its place, and waits for the result.
func (a *attempt) exchange(ctx context.Context, request *Request) result {
	if unsent := a.send(ctx, request); unsent.fate != sent {
		if !a.session.withdraw(a, unsent.fate == misdirected) {
			<-a.answer
		}
		return unsent
	}
	if len(a.answer) == 0 {
		a.conn.Poll()
	}
	if await(ctx, a.answer) {
		return a.result
	}
	if !a.session.abandon(a, request.Returned) {
		<-a.answer
		return a.result
	}
	// A deadline needs no message: the handler's context has it too.
	if _, timed := ctx.Deadline(); !timed || !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		sendCancel(a.conn, a.id)
	}
	return result{fate: abandoned, err: whyEnded(ctx)}
}

func (a *attempt) send(ctx context.Context, request *Request) result {
	offer, err := describe(request.Offer, a.conn.Memory())
	if err != nil && a.session.isRetired() {
		// The connection's device may be what has gone.
		return result{fate: misdirected}
	} else if err != nil {
		return result{fate: failedUnrun, err: err}
	}
	f := frame{kind: kindRequest, method: request.Method, id: a.id, meta: request.Meta, offer: offer, body: request.Body}
	if deadline, ok := ctx.Deadline(); ok {
		if f.timeout = time.Until(deadline); f.timeout <= 0 {
			return result{fate: failedUnrun, err: context.DeadlineExceeded}
		}
	}
	switch err := (sender{a.conn, ctx}).send(&f, nil); {
	case err == nil:
		return result{fate: sent}
	case ctx.Err() != nil:
		return result{fate: failedUnrun, err: fmt.Errorf("%w, while waiting for the server to take earlier requests", whyEnded(ctx))}
	case errors.Is(err, net.ErrClosed):
		return result{fate: misdirected}
	default:
		return result{fate: failedUnrun, err: err}
	}
}

// sendCancel never waits. It fails only if the connection has ended, which cancels the call too.
func sendCancel(q *qpactor.Conn, id uint32) {
	if errors.Is(sender{conn: q}.send(&frame{kind: kindCancel, id: id}, nil), qpactor.ErrWouldBlock) {
		go func() { _ = sender{q, context.Background()}.send(&frame{kind: kindCancel, id: id}, nil) }()
	}
}
