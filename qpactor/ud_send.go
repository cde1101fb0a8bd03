package qpactor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// outgoing is an accepted datagram. It keeps its bytes until it has its result, so that it can be posted again.
type outgoing struct {
	item
	to     Peer
	serial uint64
	// handle is set once the datagram is a user of that entry.
	handle *ahcache.Entry
}

// flushWaiter waits for the datagrams with serials below before.
type flushWaiter struct {
	before uint64
	left   int
	// then runs with the lock held.
	then func()
}

// sendQueue is the datagrams that have no result yet. They go from fresh to
// flying, by way of parked and ready if their address handle has to be made,
// so that a peer that is slow to find holds up no other. Those that a failed
// QP gave back unsent wait in flushed.
type sendQueue struct {
	fresh, ready, flying, flushed fifo.Queue[outgoing]
	parked                        map[*ahcache.Entry]*fifo.Queue[outgoing]
	handles                       *ahcache.Cache
	// queued is the cost of them all, and replies that of those that are replies.
	queued, replies int
	// refusal is set once nothing more is accepted.
	refusal error
	// failure is the first since a Flush last reported one.
	failure error
	flushes []*flushWaiter
	// blocked is set from an ErrWouldBlock until there is room.
	blocked bool
	room    chan struct{}

	accepted, sent, unsent, bytes, handlesMade uint64
}

func (q *sendQueue) outstanding() int { return int(q.accepted - q.sent - q.unsent) }

// next returns the queue to post from, or nil. The order keeps that of one peer's datagrams.
func (q *sendQueue) next() *fifo.Queue[outgoing] {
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

func (q *sendQueue) wakeWaiters() {
	if q.room != nil {
		close(q.room)
		q.room = nil
	}
}

func (q *sendQueue) afterSends(then func()) *flushWaiter {
	w := &flushWaiter{q.accepted, q.outstanding(), then}
	if w.left == 0 {
		then()
	} else {
		q.flushes = append(q.flushes, w)
	}
	return w
}

func (q *sendQueue) takeFailure() (err error) {
	err, q.failure = q.failure, nil
	return err
}

func sendError(to Peer, cause error) error { return &Error{Op: "send to " + to.String(), Err: cause} }

// admit queues a datagram of size bytes, for the caller to fill in. The lock must be held.
func (e *Endpoint) admit(to *Peer, size int) (*outgoing, error) {
	q := &e.out
	if q.refusal != nil {
		return nil, q.refusal
	}
	if size > e.spec.RecvSize {
		return nil, sendError(*to, fmt.Errorf("%w: the datagram has %d bytes, and the MTU of %s is %d; split it, or use a connection",
			ErrTooLarge, size, e.device.Info.Name, e.spec.RecvSize))
	}
	if err := e.checkPeer(to); err != nil {
		return nil, sendError(*to, err)
	}
	reply := e.in.delivering && e.in.deliverer == goroutine.Current()
	if reply && q.replies >= replyCapFactor*e.set.HighWater || !reply && q.queued >= e.set.HighWater {
		q.blocked = true
		return nil, ErrWouldBlock
	}
	o := q.fresh.Add()
	o.to, o.serial, o.size, o.reply = *to, q.accepted, uint32(size), reply
	q.accepted++
	q.queued += o.cost()
	if reply {
		q.replies += o.cost()
	}
	e.touch()
	return o, nil
}

// noteRoom ends a would-block if the queues have drained enough. The lock must be held.
func (e *Endpoint) noteRoom() {
	if e.out.queued > e.set.HighWater/2 {
		return
	}
	e.out.wakeWaiters()
	if e.backlog() <= actor.MaxTasks/2 {
		e.out.blocked, e.in.writableDue = false, e.set.OnWritable != nil
	}
}

// Send queues a copy of data as one datagram, and never waits, not even for the
// path to a new peer. More than [Endpoint.MTU] bytes give [ErrTooLarge].
//
// [ErrWouldBlock], OnWritable and replies from OnDatagram work as in [Conn.Send].
// An endpoint that is ending gives [net.ErrClosed].
func (e *Endpoint) Send(to Peer, data []byte) error { return e.sendCopy(&to, data, 0, false) }

// SendImmediate is [Endpoint.Send] with 32 bits of immediate data.
func (e *Endpoint) SendImmediate(to Peer, data []byte, immediate uint32) error {
	return e.sendCopy(&to, data, immediate, true)
}

func (e *Endpoint) sendCopy(to *Peer, data []byte, immediate uint32, hasImmediate bool) error {
	e.box.Lock()
	defer e.box.Unlock()
	o, err := e.admit(to, len(data))
	if err != nil {
		return err
	}
	o.immediate, o.hasImmediate = immediate, hasImmediate
	if len(data) > smallMessage {
		// A datagram that will go out soon is copied just once: into registered memory.
		if e.out.queued < e.device.LinkShare && e.device.Budgets.Roomy() {
			o.buf = e.device.Sends.TryGet(len(data))
		}
		if o.buf == nil {
			o.buf = bufpool.Plain(len(data))
		}
		o.offset = bufpool.Headroom
	}
	copy(o.bytes(), data)
	return nil
}

// SendBuffer is [Endpoint.Send] without the copy. It takes the buffer as [Conn.SendBuffer] does.
func (e *Endpoint) SendBuffer(to Peer, b Buffer) error {
	e.box.Lock()
	defer e.box.Unlock()
	if b.raw == nil || !b.raw.Hold(b.ticket) {
		return sendError(to, ErrReleased)
	}
	o, err := e.admit(&to, b.Len())
	if err != nil {
		b.raw.Drop()
		return err
	}
	b.raw.Release(b.ticket)
	o.buf, o.offset, o.held = b.raw, b.offset, true
	return nil
}

// SendContext is [Endpoint.Send] that waits for room instead of giving
// [ErrWouldBlock]. If ctx ends first, nothing has been sent.
func (e *Endpoint) SendContext(ctx context.Context, to Peer, data []byte) error {
	for {
		err := e.Send(to, data)
		if !errors.Is(err, ErrWouldBlock) {
			return err
		}
		if err := e.awaitRoom(ctx); err != nil {
			return sendError(to, err)
		}
	}
}

func (e *Endpoint) awaitRoom(ctx context.Context) error {
	if err := e.r.MayWait(); err != nil {
		return err
	}
	e.box.Lock()
	if !e.out.blocked || e.out.queued <= e.set.HighWater/2 {
		e.box.Unlock()
		return nil
	}
	if e.out.room == nil {
		e.out.room = make(chan struct{})
	}
	room := e.out.room
	e.box.Unlock()
	select {
	case <-room:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("waiting for room in the send queue: %w", context.Cause(ctx))
	}
}

// Flush waits until every datagram accepted so far has left or failed. It
// returns the first failure that no Flush has reported yet. That a datagram has
// left does not mean that it arrived.
func (e *Endpoint) Flush(ctx context.Context) error {
	if err := e.r.MayWait(); err != nil {
		return e.errorOf("flush endpoint at", err)
	}
	result := make(chan error, 1)
	e.box.Lock()
	w := e.out.afterSends(func() { result <- e.out.takeFailure() })
	e.box.Unlock()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
	}
	e.box.Lock()
	defer e.box.Unlock()
	if w.left == 0 {
		return <-result
	}
	e.out.flushes = slices.DeleteFunc(e.out.flushes, func(other *flushWaiter) bool { return other == w })
	return e.errorOf("flush endpoint at", fmt.Errorf("%d datagrams have not left: %w", w.left, context.Cause(ctx)))
}

// FlushFunc is [Endpoint.Flush] that returns at once. Unless it gives an error,
// done gets the result exactly once, in line with the endpoint's callbacks.
func (e *Endpoint) FlushFunc(done func(error)) error {
	if err := (*endpointHost)(e).Reserve(); err != nil {
		return err
	}
	e.box.Lock()
	defer e.box.Unlock()
	e.out.afterSends(func() {
		err := e.out.takeFailure()
		e.life.unanswered--
		e.post(func() {
			if done != nil {
				done(err)
			}
		})
	})
	return nil
}
