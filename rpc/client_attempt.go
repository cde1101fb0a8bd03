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

// cancelGrace is how long after its deadline a call that is still unanswered is cancelled. The handler's
// context has the deadline too, and this lets it end by that, as long as the server's idea of it is about right.
const cancelGrace = 100 * time.Millisecond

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
	// largeReply is the message that has the result's reply, if that has yet to be copied.
	largeReply qpactor.Buffer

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

func newAttempt(request *Request) *attempt {
	a := attempts.Get().(*attempt)
	// What an offer may need of staging memory counts too, so that the same limit bounds it.
	a.weight = weightOf(requestSize(request) + stagedAtMost(request.Offer))
	a.isBulk = a.weight > 0 || lengthOf(request.Offer) > bulkSize
	return a
}

func (a *attempt) recycle() {
	a.largeReply.Release()
	*a = attempt{wake: a.wake, answer: a.answer}
	attempts.Put(a)
}

// await reports false if ctx ended first. Only its caller receives from signal.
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

// send sends the request of an attempt that has its place. Unless the fate is sent, the place is free again.
func (a *attempt) send(ctx context.Context, request *Request, offer *loan, by sender) result {
	r := a.post(ctx, request, offer, by)
	if r.fate != sent && !a.session.withdraw(a, r.fate == misdirected) {
		<-a.answer
	}
	return r
}

// awaitResult follows a send.
func (a *attempt) awaitResult(ctx context.Context, offer *loan, returned func()) result {
	if len(a.answer) == 0 {
		a.conn.Poll()
	}
	if await(ctx, a.answer) {
		return a.session.checkLateness(ctx, a.result)
	}
	if !a.session.abandon(a, offer, returned) {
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

// end completes the result of an attempt that has had a place. The caller must not use a afterwards.
func (a *attempt) end(r result) result {
	r.server = a.conn.RemoteAddr()
	if r.fate == abandoned {
		return r
	}
	if r.fate == replied && a.largeReply.Len() > 0 {
		r.reply = bytes.Clone(a.largeReply.Bytes()[headerSize:])
	}
	a.recycle()
	return r
}

func (a *attempt) post(ctx context.Context, request *Request, offer *loan, by sender) result {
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
	switch err := by.send(&f, nil); {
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
