package rpc

import (
	"bytes"
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// cancelGrace is how long after its deadline an unanswered call is cancelled at the server. The
// handler's context has the deadline too, as the server estimates it. The delay lets that context
// end with DeadlineExceeded, where a prompt cancel could make it end with Canceled.
const cancelGrace = 100 * time.Millisecond

// outcome is how one attempt at a call has ended.
type outcome uint8

const (
	// pending means that the request has been sent, and has no answer yet.
	pending outcome = iota
	replied
	failedNotRun
	failedMayHaveRun
	// abandoned means that the call has failed and may have run, and that the server may still
	// reach its offer. The offer is released later.
	abandoned

	// With the remaining outcomes the request did not start, and is tried again.

	// serverBusy means that the server has refused the request for now.
	serverBusy
	// noMemory means that no memory could be registered for the offer.
	noMemory
	// sessionEnding means that the request must go to another session, and may do so at once.
	sessionEnding
)

func (o outcome) isRetryable() bool { return o >= serverBusy }

// result is the outcome of an attempt, with its reply or its error.
type result struct {
	outcome outcome
	reply   []byte
	err     error
	server  netip.AddrPort
	// late is set if the server believes that the call's deadline has passed.
	late bool
}

// attempt is one sending of a request. Before it is sent it needs a slot, which is a place within
// the server's limits: see client_queue.go. The goroutine that makes the call also sends it, so no
// other goroutine ever reads the caller's bytes.
type attempt struct {
	// bulkBytes is what the request counts against the session's byte budget.
	bulkBytes int
	offered   int
	failsFast bool
	// dequeued is signalled when the attempt leaves the wait queue: with a slot, or else with a
	// dismissal.
	dequeued  chan struct{}
	dismissal error
	// newDevices is signalled when a session with rails has gained or lost a connection, so that
	// the offer may need other keys.
	newDevices chan struct{}
	// answered is signalled when result has been set.
	answered chan struct{}
	result   result
	// largeReply is the retained message of a reply that has yet to be copied into result.
	largeReply qpactor.Buffer

	// The client's lock guards the remaining fields.
	queueEntry *list.Element
	queueOrder uint64
	session    *clientSession
	id         uint32
	// conn carries the request, and never changes. via carries the later messages about it, and is
	// the same until that is lost.
	conn, via *clientConn
	// abandoned is set once the caller has stopped waiting. The attempt keeps its slot until the
	// server answers. Then offer is released, and returned, which is Request.Returned, runs.
	abandoned bool
	offer     *heldOffer
	returned  func()
	// cancelKind is kindCancel or kindRecall, and returnLimit runs for Request.ReturnWithin.
	cancelKind  kind
	returnLimit *time.Timer
}

var attemptPool = sync.Pool{New: func() any {
	return &attempt{
		dequeued:   make(chan struct{}, 1),
		answered:   make(chan struct{}, 1),
		newDevices: make(chan struct{}, 1),
	}
}}

func (c *Client) newAttempt(request *Request) *attempt {
	a := attemptPool.Get().(*attempt)
	// The offer's bounce buffers count as bytes of the request, so that one limit bounds both.
	a.bulkBytes = bulkBytesOf(requestSize(request, c.config.Rails) + maxBounceBytes(request.Offer))
	a.offered = lengthOf(request.Offer)
	a.failsFast = request.FailFast
	return a
}

func (a *attempt) isLong() bool { return a.offered+a.bulkBytes > longTransfer }

func (a *attempt) recycle() {
	a.largeReply.Release()
	if len(a.newDevices) > 0 {
		<-a.newDevices
	}
	*a = attempt{dequeued: a.dequeued, answered: a.answered, newDevices: a.newDevices}
	attemptPool.Put(a)
}

// send sends the request of an attempt that has a slot. Unless the outcome is pending, it has freed
// the slot again.
func (a *attempt) send(ctx context.Context, request *Request, offer *heldOffer, via sender) result {
	r := a.sendRequest(ctx, request, offer, via)
	if r.outcome == pending {
		return r
	}
	if !a.session.withdraw(a, r.outcome) {
		// The session is about to deliver a result, which is not needed. The signal must still be
		// received, or the next user of the recycled attempt would find it.
		<-a.answered
	}
	return r
}

func (a *attempt) sendRequest(ctx context.Context, request *Request, offer *heldOffer, via sender) result {
	f := frame{kind: kindRequest, method: request.Method, id: a.id, meta: request.Meta, body: request.Body}
	if offer != nil {
		if failure := offer.expose(a, &f); failure.err != nil {
			return failure
		}
	}
	if deadline, ok := ctx.Deadline(); ok {
		now := time.Now()
		f.timeout = deadline.Sub(now)
		f.sendTime = a.session.sendTime(now)
		if f.timeout <= 0 {
			return result{outcome: failedNotRun, err: context.DeadlineExceeded}
		}
	}
	err := via.send(&f)
	switch {
	case err == nil:
		return result{outcome: pending}
	case ctx.Err() != nil:
		err = fmt.Errorf("%w, while waiting for the server to take earlier requests", whyEnded(ctx))
		return result{outcome: failedNotRun, err: err}
	case errors.Is(err, net.ErrClosed):
		return result{outcome: sessionEnding}
	default:
		return result{outcome: failedNotRun, err: err}
	}
}

// awaitResult waits for the answer to a request that has been sent. If ctx ends first, it abandons
// the attempt and has the server cancel the call.
func (a *attempt) awaitResult(ctx context.Context, request *Request, offer *heldOffer) result {
	if len(a.answered) == 0 {
		// Polling may bring the answer in on this goroutine, which is quicker than being woken.
		a.conn.actor.Poll()
	}
	err := a.awaitAnswer(ctx, offer)
	if err == nil {
		return a.session.checkLateness(ctx, a.result)
	}
	if !a.session.abandon(a, request, offer) {
		// The result came just as ctx ended.
		<-a.answered
		return a.result
	}
	_, hasDeadline := ctx.Deadline()
	if hasDeadline && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		grace := cancelGrace
		if offer != nil && request.ReturnWithin > 0 {
			grace = min(grace, request.ReturnWithin/4)
		}
		time.AfterFunc(grace, a.sendCancel)
	} else {
		a.sendCancel()
	}
	return result{outcome: abandoned, err: err}
}

// awaitAnswer returns nil once the attempt has its result, or else why it must be abandoned.
// Meanwhile it keeps the offer open on devices that the session still has.
func (a *attempt) awaitAnswer(ctx context.Context, offer *heldOffer) error {
	if a.offered == 0 || !a.session.hasRails() {
		if await(ctx, a.answered) {
			return nil
		}
		return whyEnded(ctx)
	}
	for {
		select {
		case <-a.answered:
			return nil
		case <-ctx.Done():
			return whyEnded(ctx)
		case <-a.newDevices:
		}
		if err := a.sendKeys(ctx, offer); err != nil {
			return err
		}
	}
}

// sendKeys opens the offer on the devices that are now the best, and tells the server.
func (a *attempt) sendKeys(ctx context.Context, offer *heldOffer) error {
	via := a.session.connOf(a)
	if via == nil {
		return nil
	}
	keys, err := offer.keysForRails(a)
	if err != nil && !a.session.isRetired() {
		return fmt.Errorf("move the offer to another rail: %w", err)
	}
	if err == nil {
		// If the connection has ended, newDevices is signalled again. If ctx has, the caller sees
		// it.
		_ = sender{conn: via.actor, wait: ctx}.send(&frame{kind: kindKeys, id: a.id, keys: keys})
	}
	return nil
}

// sendCancel tells the server that the attempt has been abandoned. It never waits.
func (a *attempt) sendCancel() {
	if via := a.session.connOf(a); via != nil {
		signal(via.actor, a.cancelKind, a.id)
	}
}

// deliver hands the result to the caller or, if the caller has gone, releases the offer. Whoever
// has taken the attempt out of its session calls it, once.
func (a *attempt) deliver(r result) {
	if a.abandoned {
		a.returnOffer()
		return
	}
	a.result = r
	a.answered <- struct{}{}
}

// returnOffer gives an abandoned attempt's offer back, unless that has been done. While the attempt
// is in its session, the caller must hold the client's lock.
func (a *attempt) returnOffer() {
	if a.returnLimit != nil {
		a.returnLimit.Stop()
	}
	if a.offer != nil || a.returned != nil {
		go a.offer.release(a.returned)
	}
	a.offer = nil
	a.returned = nil
}

// end completes the result of an attempt that has had a slot. The caller must not use the attempt
// afterwards: it has been recycled or, if abandoned, belongs to its session.
func (a *attempt) end(r result) result {
	r.server = a.session.peer.Addr
	if r.outcome == abandoned {
		return r
	}
	if r.outcome == replied && a.largeReply.Len() > 0 {
		r.reply = bytes.Clone(a.largeReply.Bytes()[headerSize:])
	}
	a.recycle()
	return r
}

// await receives from signal, and reports false if ctx ends first. A signal that is already there
// wins over a context that has already ended. No other goroutine may receive from signal.
func await(ctx context.Context, signal <-chan struct{}) bool {
	if len(signal) > 0 || ctx.Done() == nil {
		<-signal
		return true
	}
	select {
	case <-signal:
		return true
	case <-ctx.Done():
		return false
	}
}
