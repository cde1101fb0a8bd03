package qpactor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// outgoing is an accepted datagram. It keeps its bytes until it has its result, so that it can be posted again.
type outgoing struct {
	claim flow.Claim
	extra sendExtra
	content
	to     Peer
	serial uint64
	// handle is set once the datagram is a user of that entry.
	handle *ahcache.Entry
}

// payload returns the datagram's bytes, which are always in one piece.
func (o *outgoing) payload() []byte {
	if o.indirect {
		return o.one[0].bytes()
	}
	return o.small[:o.claim.Size]
}

func (o *outgoing) discardContent() {
	if o.indirect {
		o.resources().Discard(nil)
	}
}

// flushWaiter waits for the datagrams with serials below before.
type flushWaiter struct {
	before uint64
	left   int
	// then runs with the lock held.
	then func()
}

// datagramQueue is the datagrams that have no result yet. They go from fresh to
// flying, by way of parked and ready if their address handle has to be made,
// so that a peer that is slow to find holds up no other. Those that a failed
// QP gave back unsent wait in flushed.
type datagramQueue struct {
	fresh, ready, flying, flushed fifo.Queue[outgoing]
	parked                        map[*ahcache.Entry]*parking
	handles                       *ahcache.Cache
	// silentPaths is those whose latest handle was overdue and failed, and silentBytes what is parked for silent peers.
	silentPaths map[verbs.AHAttr]struct{}
	silentBytes int
	// failure is the first since a Flush last reported one.
	failure error
	flushes []*flushWaiter

	accepted, sent, unsent, bytes, handlesMade uint64
}

func (q *datagramQueue) outstanding() int { return int(q.accepted - q.sent - q.unsent) }

// next returns the queue to post from, or nil. The order keeps that of one peer's datagrams.
func (q *datagramQueue) next() *fifo.Queue[outgoing] {
	switch {
	case q.flushed.Len() > 0:
		return &q.flushed
	case q.ready.Len() > 0:
		return &q.ready
	case q.fresh.Len() > 0:
		return &q.fresh
	}
	return nil
}

// releaseExpiredHandles has the datagrams that wait to be posted find their handles anew, if theirs have expired.
func (q *datagramQueue) releaseExpiredHandles() {
	for _, queue := range []*fifo.Queue[outgoing]{&q.flushed, &q.ready, &q.fresh} {
		for i := range queue.Len() {
			if o := queue.At(i); o.handle != nil && o.handle.Expired() {
				q.handles.Release(o.handle)
				o.handle = nil
			}
		}
	}
}

func (q *datagramQueue) afterSends(then func()) *flushWaiter {
	w := &flushWaiter{q.accepted, q.outstanding(), then}
	if w.left == 0 {
		then()
	} else {
		q.flushes = append(q.flushes, w)
	}
	return w
}

func (q *datagramQueue) takeFailure() (err error) {
	err, q.failure = q.failure, nil
	return err
}

func sendError(to Peer, cause error) error { return &Error{Op: "send to " + to.String(), Err: cause} }

// admitLocked claims room for a datagram of size bytes.
func (e *Endpoint) admitLocked(ctx context.Context, to *Peer, size int) (flow.Claim, error) {
	if e.room.Refusal() != nil {
		return flow.Claim{}, e.room.Refusal()
	}
	if mtu := e.MTU(); size > mtu {
		return flow.Claim{}, sendError(*to, fmt.Errorf("%w: the datagram has %d bytes, and the MTU of %s is %d; split it, or use a connection",
			ErrTooLarge, size, e.device.Info.Name, mtu))
	}
	if err := e.checkPeer(to); err != nil {
		return flow.Claim{}, sendError(*to, err)
	}
	cl, err := e.claimLocked(ctx, size)
	if err == nil {
		return cl, nil
	}
	if wait, ok := errors.AsType[waitError](err); ok {
		err = sendError(*to, wait.error)
	}
	return cl, err
}

// addLocked adds a datagram, which the caller fills in and gives to dispatchLocked. It goes straight among those
// in flight if nothing is ahead of it, its address handle is at hand, and the caller is the reactor, in this endpoint's callback.
func (e *Endpoint) addLocked(to *Peer, cl flow.Claim) (o *outgoing, direct bool) {
	q := &e.outbox
	var handle *ahcache.Entry
	if e.actor.HasTurn() && e.actor.InOwnCallback() && e.maySendLocked() && q.next() == nil && e.link.Room() {
		handle = q.handles.Use(&to.Path)
	}
	if handle != nil && handle.AH == nil {
		// It is still being made, and that may have failed by the time that the reactor comes to this datagram.
		q.handles.Release(handle)
		handle = nil
	}
	direct = handle != nil
	if direct {
		o = q.flying.Add()
	} else {
		o = q.fresh.Add()
	}
	o.to, o.serial, o.claim, o.handle = *to, q.accepted, cl, handle
	q.accepted++
	return o, direct
}

// dispatchLocked posts a datagram from addLocked, or leaves it for the reactor. The caller ends with unlockAndPush.
func (e *Endpoint) dispatchLocked(o *outgoing, direct bool) {
	if direct && e.postDatagramLocked(o) {
		return
	}
	if direct {
		e.outbox.fresh.Push(*o)
		e.outbox.flying.DropLast()
	}
	e.markForPushLocked()
}

// Send queues a copy of data as one datagram, and never waits, not even for the
// path to a new peer. More than [Endpoint.MTU] bytes give [ErrTooLarge].
//
// [ErrWouldBlock] and OnWritable work as in [Conn.Send]. So do replies from OnDatagram, which
// are taken up to four times HighWater. An endpoint that is ending gives [net.ErrClosed].
func (e *Endpoint) Send(to Peer, data []byte) error {
	return e.sendCopy(dontWait, &to, data, sendExtra{})
}

// SendImmediate is [Endpoint.Send] with 32 bits of immediate data.
func (e *Endpoint) SendImmediate(to Peer, data []byte, immediate uint32) error {
	return e.sendCopy(dontWait, &to, data, withImmediate(immediate))
}

func (e *Endpoint) sendCopy(ctx context.Context, to *Peer, data []byte, extra sendExtra) error {
	e.actor.Lock()
	defer e.unlockAndPush()
	cl, err := e.admitLocked(ctx, to, len(data))
	if err != nil {
		return err
	}
	o, direct := e.addLocked(to, cl)
	o.extra = extra
	if len(data) <= smallMessage {
		copy(o.small[:], data)
	} else {
		buf := e.copyBuffer(len(data), e.room.Queued() < e.device.LinkShare)
		copy(buf.Payload(len(data)), data)
		o.adopt(buf, len(data))
	}
	e.dispatchLocked(o, direct)
	return nil
}

// SendImmediateContext is [Endpoint.SendImmediate] that waits for room as [Conn.SendContext] does.
func (e *Endpoint) SendImmediateContext(ctx context.Context, to Peer, data []byte, immediate uint32) error {
	return e.sendCopy(ctx, &to, data, withImmediate(immediate))
}

// SendBuffer is [Endpoint.SendParts] of one part.
func (e *Endpoint) SendBuffer(to Peer, b Buffer) error {
	return e.sendParts(dontWait, &to, []Buffer{b})
}

// SendParts is [Endpoint.Send] of one datagram that is gathered from parts, which it
// takes as [Conn.SendParts] does. Only a lone registered part is sent without a copy.
func (e *Endpoint) SendParts(to Peer, parts ...Buffer) error {
	return e.sendParts(dontWait, &to, parts)
}

// SendPartsContext is [Endpoint.SendParts] that waits for room as [Conn.SendContext] does.
func (e *Endpoint) SendPartsContext(ctx context.Context, to Peer, parts ...Buffer) error {
	return e.sendParts(ctx, &to, parts)
}

func (e *Endpoint) sendParts(ctx context.Context, to *Peer, parts []Buffer) error {
	size, err := sizeOf(parts)
	if err != nil {
		return sendError(*to, err)
	}
	e.actor.Lock()
	defer e.unlockAndPush()
	cl, err := e.admitLocked(ctx, to, size)
	if err != nil {
		return err
	}
	var ct content
	if !e.gather(&ct, parts, size, len(parts) > 1, e.room.Queued() < e.device.LinkShare) {
		e.unclaimLocked(cl)
		return sendError(*to, ErrReleased)
	}
	o, direct := e.addLocked(to, cl)
	o.content = ct
	e.dispatchLocked(o, direct)
	releaseAll(parts)
	return nil
}

// SendContext is [Endpoint.Send] that waits for room as [Conn.SendContext] does.
func (e *Endpoint) SendContext(ctx context.Context, to Peer, data []byte) error {
	return e.sendCopy(ctx, &to, data, sendExtra{})
}

// Flush waits until every datagram accepted so far has left or failed. It
// returns the first failure that no Flush has reported yet. That a datagram has
// left does not mean that it arrived.
func (e *Endpoint) Flush(ctx context.Context) error {
	if err := e.reactor.MayWait(); err != nil {
		return e.errorOf("flush endpoint at", err)
	}
	result := make(chan error, 1)
	e.actor.Lock()
	if refusal := e.room.Refusal(); refusal != nil && !e.life.HasOpened() {
		e.actor.Unlock()
		return refusal
	}
	w := e.outbox.afterSends(func() { result <- e.outbox.takeFailure() })
	e.actor.Unlock()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
	}
	e.actor.Lock()
	defer e.actor.Unlock()
	if w.left == 0 {
		return <-result
	}
	e.outbox.flushes = slices.DeleteFunc(e.outbox.flushes, func(other *flushWaiter) bool { return other == w })
	return e.errorOf("flush endpoint at", fmt.Errorf("%d datagrams have not left: %w", w.left, context.Cause(ctx)))
}

// FlushFunc is [Endpoint.Flush] that returns at once. Unless it gives an error,
// done gets the result exactly once, in line with the endpoint's callbacks.
func (e *Endpoint) FlushFunc(done func(error)) error {
	e.actor.Lock()
	defer e.actor.Unlock()
	if err := e.reserveResultLocked(); err != nil {
		return err
	}
	e.outbox.afterSends(func() {
		err := e.outbox.takeFailure()
		e.postResultLocked(func() {
			if done != nil {
				done(err)
			}
		})
	})
	return nil
}
