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

// cancelGrace is how long after its deadline a call that is still unanswered is cancelled. The handler's
// context has the deadline too, and this lets it end by that, as long as the server's idea of it is about right.
const cancelGrace = 100 * time.Millisecond

// Request is a call in full. Leave its slices unchanged until the call has its result.
type Request struct {
	Method Method
	Body   []byte
	// Meta is up to [MaxMeta] bytes for the server's hook, such as a trace id or a credential.
	Meta []byte

	// Offer lends the server up to [MaxOffer] buffers of any kind, each under 4 GiB, which its handler reads or writes.
	// The server reaches just those bytes, and only until Returned. So long they are held, as by a send: a region's
	// Done waits, and pooled memory is not reused. Bytes that the server does not write stay as they are.
	Offer []qpactor.Buffer
	// OfferRights is what the server may do to the offer: [qpactor.AllowRead], [qpactor.AllowWrite] or both.
	// By default it may do both, except that a part of a region which has remote rights gets just those.
	OfferRights qpactor.Rights
	// Returned runs exactly once, when no server can touch the offer any more. That is before the call has
	// its result, unless its context ends it or the device fails to revoke a key. Then it is later, on a goroutine
	// of its own, when the server has answered after all or the connection is gone. It may be nil.
	Returned func()
}

// Call sends body to method, and waits for the reply, which is the caller's to keep. It is short for [Client.Do].
func (c *Client) Call(ctx context.Context, method Method, body []byte) ([]byte, error) {
	return c.Do(ctx, Request{Method: method, Body: body})
}

// Do makes a call and waits for its result, or until ctx ends, which leaves the connection alive. The handler
// sees ctx's deadline and its cancellation. A request that a server declares unstarted is
// sent again. The error is an [*Error], which says whether the request can have run.
//
// An inline callback cannot wait, and gets an error at once. It may use [Client.Go].
func (c *Client) Do(ctx context.Context, request Request) ([]byte, error) {
	return c.call(ctx, request, c.hold(request.Offer))
}

// call takes over the loan, which is that of the request's offer.
func (c *Client) call(ctx context.Context, request Request, offer *loan) ([]byte, error) {
	if c.config.Hook != nil {
		return c.doHooked(ctx, request, offer)
	}
	return c.do(ctx, &request, offer)
}

// doHooked is apart from call, so that only a hook makes the request escape to the heap.
func (c *Client) doHooked(ctx context.Context, request Request, offer *loan) ([]byte, error) {
	finish := c.runHook(ctx, &request, offer)
	if !offer.holds(request.Offer) {
		offer.end(nil)
		offer = c.hold(request.Offer)
	}
	reply, err := c.do(ctx, &request, offer)
	if finish != nil {
		finish(err)
	}
	return reply, err
}

// runHook lets go of the offer if the hook panics, since the caller may recover.
func (c *Client) runHook(ctx context.Context, request *Request, offer *loan) func(error) {
	returned := false
	defer func() {
		if !returned {
			offer.end(request.Returned)
		}
	}()
	finish := c.config.Hook(ctx, request)
	returned = true
	return finish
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
	offer := c.hold(request.Offer)
	go func() {
		reply, err := c.call(ctx, request, offer)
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
	// The rest mean that the request did not start, and is tried again. With cramped it found no memory for its offer.
	busy
	cramped
	misdirected
)

func (f fate) triesAgain() bool { return f >= busy }

// result is what an attempt comes to.
type result struct {
	fate   fate
	reply  []byte
	err    error
	server netip.AddrPort
	// late says that the server takes the deadline to have passed.
	late bool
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
	number  uint64
	session *clientSession
	conn    *qpactor.Conn
	id      uint32
	// An abandoned attempt keeps its place until the server answers. Then its loan ends, and returned runs.
	abandoned bool
	loan      *loan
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

func (c *Client) do(ctx context.Context, request *Request, offer *loan) ([]byte, error) {
	c.counts.calls.Add(1)
	r := result{fate: failedUnrun, err: c.check(request, offer)}
	if r.err == nil {
		r = c.persist(ctx, request, offer)
	}
	if r.fate != abandoned {
		offer.end(request.Returned)
	}
	if r.fate == replied {
		return r.reply, nil
	}
	c.counts.failed.Add(1)
	return nil, &Error{request.Method, r.server, r.fate != failedUnrun, r.err}
}

// check returns why the call cannot be made at all.
func (c *Client) check(request *Request, offer *loan) error {
	if err := c.loop.MayWait(); err != nil {
		return fmt.Errorf("use Client.Go: %w", err)
	}
	if len(request.Meta) > MaxMeta {
		return fmt.Errorf("%w: it has %d bytes of Meta, and the limit is %d", qpactor.ErrTooLarge, len(request.Meta), MaxMeta)
	}
	return offer.begin(request.OfferRights)
}

// persist tries until the request has started, or never will.
func (c *Client) persist(ctx context.Context, request *Request, offer *loan) result {
	r := c.try(ctx, request, offer)
	var crampedSince time.Time
	for pause := firstRetry; r.fate.triesAgain(); {
		before := r
		switch {
		case before.fate != cramped:
			c.counts.resent.Add(1)
			crampedSince = time.Time{}
		case crampedSince.IsZero():
			crampedSince = time.Now()
		case time.Since(crampedSince) > stallTimeout(&c.config.Conn):
			// It may never fit, and a busy process is never without other offers.
			r.fate = failedUnrun
			return r
		}
		if before.fate != misdirected {
			sleep(ctx, pause)
			pause = min(2*pause, lastRetry)
		}
		r = c.try(ctx, request, offer)
		switch gaveUp := r.fate == failedUnrun && ctx.Err() != nil; {
		case gaveUp && before.fate == busy:
			r.err = fmt.Errorf("%w, after the server had refused it at one of its limits", r.err)
		case gaveUp && before.fate == cramped:
			r.err = fmt.Errorf("%w, while waiting for other offers to be returned: %w", r.err, before.err)
		}
	}
	return r
}

// sleep waits for half of d to all of it, so that clients fall out of step.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d - rand.N(d/2+1)):
	case <-ctx.Done():
	}
}

func (c *Client) try(ctx context.Context, request *Request, offer *loan) result {
	if ctx.Err() != nil {
		return result{fate: failedUnrun, err: whyEnded(ctx)}
	}
	a := attempts.Get().(*attempt)
	// What an offer may need of staging memory counts too, so that the same limit bounds it.
	a.weight = weightOf(requestSize(request) + stagedAtMost(request.Offer))
	a.isBulk = a.weight > 0 || lengthOf(request.Offer) > bulkSize
	var r result
	if err := c.place(ctx, a); err != nil {
		r = result{fate: failedUnrun, err: err}
	} else {
		r = a.exchange(ctx, request, offer)
		r.server = a.conn.RemoteAddr()
	}
	if r.fate == abandoned {
		return r
	}
	*a = attempt{wake: a.wake, answer: a.answer}
	attempts.Put(a)
	if offer == nil {
		return r
	}
	return offer.settle(r, request.Returned)
}

// exchange sends the request of an attempt that has its place, and waits for the result.
func (a *attempt) exchange(ctx context.Context, request *Request, offer *loan) result {
	if unsent := a.send(ctx, request, offer); unsent.fate != sent {
		if !a.session.withdraw(a, unsent.fate == misdirected) {
			<-a.answer
		}
		return unsent
	}
	if len(a.answer) == 0 {
		a.conn.Poll()
	}
	if await(ctx, a.answer) {
		return a.session.checkLateness(ctx, a.result)
	}
	if !a.session.abandon(a, offer, request.Returned) {
		<-a.answer
		return a.result
	}
	if _, timed := ctx.Deadline(); timed && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		time.AfterFunc(cancelGrace, a.cancel)
	} else {
		a.cancel()
	}
	return result{fate: abandoned, err: whyEnded(ctx)}
}

func (a *attempt) send(ctx context.Context, request *Request, offer *loan) result {
	f := frame{kind: kindRequest, method: request.Method, id: a.id, meta: request.Meta, body: request.Body}
	if offer != nil {
		var failure result
		f.offer, failure = offer.open(a.session, a.conn.Memory())
		if failure.err != nil {
			return failure
		}
	}
	if deadline, ok := ctx.Deadline(); ok {
		now := time.Now()
		f.timeout, f.sendTime = deadline.Sub(now), a.session.sendTime(now)
		if f.timeout <= 0 {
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

// cancel tells the server of an abandoned attempt, and never waits. It fails only if the connection has ended, which cancels the call too.
func (a *attempt) cancel() {
	if !a.session.isUnanswered(a) {
		return
	}
	f := frame{kind: kindCancel, id: a.id}
	if errors.Is(sender{conn: a.conn}.send(&f, nil), qpactor.ErrWouldBlock) {
		go func() { _ = sender{a.conn, context.Background()}.send(&f, nil) }()
	}
}
