package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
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
	offer, begun := c.hold(request.Offer), c.sendAtOnce(ctx, &request)
	go func() {
		var reply []byte
		var err error
		if begun == nil {
			reply, err = c.call(ctx, request, offer)
		} else {
			first := begun.end(begun.awaitResult(ctx, nil, request.Returned))
			reply, err = c.conclude(c.persist(ctx, &request, nil, first), &request, nil)
		}
		c.counts.async.Add(-1)
		done(reply, err)
	}()
	return nil
}

func (c *Client) do(ctx context.Context, request *Request, offer *loan) ([]byte, error) {
	c.counts.calls.Add(1)
	r := result{fate: failedUnrun, err: c.check(request, offer)}
	if r.err == nil {
		r = c.persist(ctx, request, offer, c.try(ctx, request, offer))
	}
	return c.conclude(r, request, offer)
}

// conclude ends a call whose last attempt came to r.
func (c *Client) conclude(r result, request *Request, offer *loan) ([]byte, error) {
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

// persist follows an attempt that came to r. It tries again until the request has started, or never will.
func (c *Client) persist(ctx context.Context, request *Request, offer *loan, r result) result {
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
	a := newAttempt(request)
	if err := c.place(ctx, a); err != nil {
		a.recycle()
		return result{fate: failedUnrun, err: err}
	}
	r := a.send(ctx, request, offer, sender{a.conn, ctx})
	if r.fate == sent {
		r = a.awaitResult(ctx, offer, request.Returned)
	}
	r = a.end(r)
	if offer == nil || r.fate == abandoned {
		return r
	}
	return offer.settle(r, request.Returned)
}

// sendAtOnce returns the attempt that has sent the request, or nil if that takes a wait, a long copy or the user's code.
// It is for Go, whose caller may be a callback that holds the loop: the send of another goroutine would wait for that to return.
func (c *Client) sendAtOnce(ctx context.Context, request *Request) *attempt {
	if c.config.Hook != nil || len(request.Offer) > 0 || len(request.Meta) > MaxMeta || requestSize(request) > bulkSize || ctx.Err() != nil {
		return nil
	}
	a := newAttempt(request)
	if c.placeIfFree(a) && a.send(ctx, request, nil, sender{conn: a.conn}).fate == sent {
		c.counts.calls.Add(1)
		return a
	}
	a.recycle()
	return nil
}
