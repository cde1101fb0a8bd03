package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A request that could not start is sent again after a pause, which doubles between these bounds.
const (
	minRetryPause = time.Millisecond
	maxRetryPause = 100 * time.Millisecond
)

// Request holds everything that a call can send. Leave its slices unchanged until the call has its
// result.
type Request struct {
	// Method picks the server's handler.
	Method Method
	// Body is what the handler gets as [Call.Body].
	Body []byte
	// Meta is up to [MaxMeta] bytes for the server's hook, such as a trace id or a credential.
	Meta []byte

	// Offer is memory that the server's handler may read or write by RDMA: up to [MaxOffer]
	// buffers, each under 4 GiB. Every kind of buffer works, whether it is pooled, part of a
	// region, or made by [qpactor.Bytes]. The server reaches only those bytes, and only until
	// Returned runs. Bytes that it does not write stay as they are.
	//
	// The buffers stay yours, and the call never releases them. It holds them until Returned runs,
	// as a send would: a region's Done waits, and pooled memory is not reused.
	Offer []qpactor.Buffer
	// OfferRights is what the server may do to the offer: [qpactor.AllowRead], [qpactor.AllowWrite]
	// or both. If it is zero, the rights depend on the buffer:
	//
	//   - A part of a region that allows remote reads or writes gets what the region allows.
	//   - Any other buffer may be both read and written.
	OfferRights qpactor.Rights
	// Returned, if set, runs exactly once, when no server can touch the offer any more. Normally
	// that is before the call has its result. If the context ends the call, or the device fails to
	// revoke a key, Returned runs later on a goroutine of its own, once the server has answered
	// after all or the connection is gone.
	Returned func()
	// ReturnWithin, if set, bounds how long the server keeps the offer once the context has ended
	// the call. A server that runs gives it back as soon as its slices under way are done, even if
	// the handler has yet to answer. If it has not done so in time, the client ends the session,
	// and that session's other calls fail with [ErrOfferOverdue]. Without it, a frozen server keeps
	// the offer for up to Conn.PeerTimeout.
	ReturnWithin time.Duration

	// FailFast makes the call fail with [ErrNotConnected] while no server is connected, instead of
	// waiting for one. That includes the time before a new client's first dial has succeeded.
	FailFast bool
}

// Call sends body to method and waits for the reply, which is the caller's to keep. It is short
// for [Client.Do] with a request that has only those two fields.
func (c *Client) Call(ctx context.Context, method Method, body []byte) ([]byte, error) {
	return c.Do(ctx, Request{Method: method, Body: body})
}

// Do makes a call and waits for the reply, which is the caller's to keep. If ctx ends first, Do
// returns at once and the connection stays open. The handler sees ctx's deadline and its
// cancellation. If a server refuses the request without starting it, Do sends it again. The error
// is an [*Error], which says whether the request may have run.
//
// A callback of an Inline loop cannot wait, so there Do returns an error at once. Use [Client.Go]
// instead.
func (c *Client) Do(ctx context.Context, request Request) ([]byte, error) {
	return c.call(ctx, request, c.holdOffer(request.Offer))
}

// Go starts a call and returns at once, so even a callback of an Inline loop may use it. Unless Go
// returns an error, done gets the result exactly once, on a goroutine of its own. The result is the
// one that [Client.Do] would return.
//
// While ClientConfig.MaxAsync calls are unfinished, Go returns [qpactor.ErrWouldBlock]. After an
// error, neither done nor Request.Returned runs.
func (c *Client) Go(ctx context.Context, request Request, done func(reply []byte, err error)) error {
	if done == nil {
		return &Error{Method: request.Method, Err: errors.New("done is nil; every call's result must have a taker")}
	}
	if c.counts.async.Add(1) > int64(c.config.MaxAsync) {
		c.counts.async.Add(-1)
		return &Error{Method: request.Method, Err: fmt.Errorf("ClientConfig.MaxAsync: %w", qpactor.ErrWouldBlock)}
	}
	offer := c.holdOffer(request.Offer)
	sent := c.sendAtOnce(ctx, &request)
	go func() {
		var reply []byte
		var err error
		if sent == nil {
			reply, err = c.call(ctx, request, offer)
		} else {
			reply, err = c.finishSent(ctx, &request, sent)
		}
		c.counts.async.Add(-1)
		done(reply, err)
	}()
	return nil
}

// sendAtOnce sends the request on the goroutine that called Go, and returns the attempt. The caller
// may be a callback that is running on the goroutine that polls. A send from any other goroutine
// would then not leave until that callback had returned.
//
// It returns nil, having sent nothing, if it would have to wait, to make a long copy, or to run the
// user's hook.
func (c *Client) sendAtOnce(ctx context.Context, request *Request) *attempt {
	isSmall := len(request.Offer) == 0 && len(request.Meta) <= MaxMeta && requestSize(request, 1) <= bulkSize
	if !isSmall || c.config.Hook != nil || ctx.Err() != nil {
		return nil
	}
	a := c.newAttempt(request)
	if c.tryAcquireSlot(a) {
		var noOffer *heldOffer
		r := a.send(ctx, request, noOffer, sender{conn: a.conn.actor})
		if r.outcome == pending {
			c.counts.calls.Add(1)
			return a
		}
	}
	a.recycle()
	return nil
}

// finishSent completes a call whose first attempt sendAtOnce has sent. Such a call has no offer.
func (c *Client) finishSent(ctx context.Context, request *Request, first *attempt) ([]byte, error) {
	var noOffer *heldOffer
	r := first.awaitResult(ctx, request, noOffer)
	r = first.end(r)
	r = c.retry(ctx, request, noOffer, r)
	return c.conclude(r, request, noOffer)
}

// call makes a whole call, with its hook. It takes over offer, which holds request.Offer.
func (c *Client) call(ctx context.Context, request Request, offer *heldOffer) ([]byte, error) {
	if c.config.Hook != nil {
		return c.doWithHook(ctx, request, offer)
	}
	return c.do(ctx, &request, offer)
}

// doWithHook is separate from call so that the request escapes to the heap only if there is a hook.
func (c *Client) doWithHook(ctx context.Context, request Request, offer *heldOffer) ([]byte, error) {
	finish := c.runHook(ctx, &request, offer)
	if !offer.matches(request.Offer) {
		// The hook has changed the offer. Request.Returned is for the new offer, so it does not run
		// yet.
		offer.release(nil)
		offer = c.holdOffer(request.Offer)
	}
	reply, err := c.do(ctx, &request, offer)
	if finish != nil {
		finish(err)
	}
	return reply, err
}

// runHook runs the hook. If the hook panics it releases the offer, since the caller may recover.
func (c *Client) runHook(ctx context.Context, request *Request, offer *heldOffer) (finish func(error)) {
	returned := false
	defer func() {
		if !returned {
			offer.release(request.Returned)
		}
	}()
	finish = c.config.Hook(ctx, request)
	returned = true
	return finish
}

func (c *Client) do(ctx context.Context, request *Request, offer *heldOffer) ([]byte, error) {
	c.counts.calls.Add(1)
	if err := c.prepare(request, offer); err != nil {
		return c.conclude(result{outcome: failedNotRun, err: err}, request, offer)
	}
	r := c.try(ctx, request, offer)
	r = c.retry(ctx, request, offer, r)
	return c.conclude(r, request, offer)
}

// prepare readies the offer, or returns why the call cannot be made at all.
func (c *Client) prepare(request *Request, offer *heldOffer) error {
	if err := c.loop.MayWait(); err != nil {
		return fmt.Errorf("use Client.Go: %w", err)
	}
	if size := len(request.Meta); size > MaxMeta {
		return fmt.Errorf("%w: it has %d bytes of Meta, and the limit is %d", qpactor.ErrTooLarge, size, MaxMeta)
	}
	if request.ReturnWithin < 0 {
		return fmt.Errorf("Request.ReturnWithin is %v; give a positive time, or 0 for no limit", request.ReturnWithin)
	}
	return offer.prepare(request.OfferRights)
}

// try makes one attempt: it waits for a slot, sends the request, and waits for the answer.
func (c *Client) try(ctx context.Context, request *Request, offer *heldOffer) result {
	if ctx.Err() != nil {
		return result{outcome: failedNotRun, err: whyEnded(ctx)}
	}
	a := c.newAttempt(request)
	if err := c.acquireSlot(ctx, a); err != nil {
		a.recycle()
		return result{outcome: failedNotRun, err: err}
	}
	r := a.send(ctx, request, offer, sender{conn: a.conn.actor, wait: ctx})
	if r.outcome == pending {
		r = a.awaitResult(ctx, request, offer)
	}
	r = a.end(r)
	if offer == nil || r.outcome == abandoned {
		return r
	}
	return offer.endAttempt(r, request.Returned)
}

// retry takes the result of a first attempt, and makes further attempts until the request has
// started or never will. It returns the last attempt's result.
func (c *Client) retry(ctx context.Context, request *Request, offer *heldOffer, r result) result {
	var noMemorySince time.Time
	pause := minRetryPause
	for r.outcome.isRetryable() {
		previous := r
		switch {
		case previous.outcome != noMemory:
			c.counts.resent.Add(1)
			noMemorySince = time.Time{}
		case noMemorySince.IsZero():
			noMemorySince = time.Now()
		case time.Since(noMemorySince) > inEffect(c.config.Conn.StallTimeout):
			// The offer may be too large ever to fit. A busy process always has other offers to
			// wait for, so only a time limit can end this wait.
			r.outcome = failedNotRun
			return r
		}
		if previous.outcome != sessionEnding {
			sleepWithJitter(ctx, pause)
			pause = min(2*pause, maxRetryPause)
		}
		r = c.try(ctx, request, offer)
		if r.outcome == failedNotRun && ctx.Err() != nil {
			r.err = explainRetry(r.err, previous)
		}
	}
	return r
}

// explainRetry adds to the error of a call that has given up why its previous attempt failed.
func explainRetry(err error, previous result) error {
	switch previous.outcome {
	case serverBusy:
		return fmt.Errorf("%w, after the server had refused it at one of its limits", err)
	case noMemory:
		return fmt.Errorf("%w, while waiting for other offers to be returned: %w", err, previous.err)
	default:
		return err
	}
}

// conclude releases the offer, and turns the result of a call's last attempt into what Do returns.
func (c *Client) conclude(r result, request *Request, offer *heldOffer) ([]byte, error) {
	if r.outcome != abandoned {
		offer.release(request.Returned)
	}
	if r.outcome == replied {
		return r.reply, nil
	}
	c.counts.failed.Add(1)
	return nil, &Error{Method: request.Method, Server: r.server, MayHaveRun: r.outcome != failedNotRun, Err: r.err}
}

// sleepWithJitter waits for a random time from half of d to all of it, so that clients do not retry
// in step. It returns early if ctx ends.
func sleepWithJitter(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d - rand.N(d/2+1)):
	case <-ctx.Done():
	}
}
