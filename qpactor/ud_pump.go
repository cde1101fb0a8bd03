package qpactor

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// All of this file runs on the reactor.

// Flush moves an endpoint's queued work into its device's batch.
func (v *endpointEvents) Flush() {
	e := (*Endpoint)(v)
	e.actor.Lock()
	e.flushDue = false
	e.repostSpentLocked()
	if e.maySendLocked() {
		e.pumpLocked()
		e.watchFullQueueLocked()
		// The datagrams of a silent peer give their room back, or fail, as they are parked.
		if len(e.outbox.parked) > 0 {
			e.offerRoomInPassLocked()
		}
	}
	closing := e.life.Intent() == lifecycle.Close && e.life.IsOpen()
	if closing && e.outbox.outstanding() == 0 {
		e.life.EndWell()
	}
	over := e.life.MustStop()
	e.actor.Unlock()
	if over {
		e.stop(nil)
	} else if closing {
		e.reactor.SweepWithin(&e.sweep, e.settings.CloseTimeout)
	}
}

func (e *Endpoint) maySendLocked() bool {
	return e.life.IsOpen() && !e.life.IsAborted() && !e.repair.active
}

func (e *Endpoint) pumpLocked() {
	q, k := &e.outbox, e.link
	for from := q.next(); from != nil && k.Room(); from = q.next() {
		o := from.At(0)
		if o.handle == nil && !e.findHandleLocked(o) {
			return
		}
		switch {
		case o.handle.AH == nil:
			e.parkLocked(q.parked[o.handle], o)
		case e.postDatagramLocked(o):
			q.flying.Push(*o)
		default:
			return
		}
		from.Drop()
	}
}

// postDatagramLocked reports false if o must wait.
func (e *Endpoint) postDatagramLocked(o *outgoing) bool {
	k, size := e.link, int(o.claim.Size)
	if !k.RoomForAddress() {
		e.scheduleFlushLocked()
		return false
	}
	var wr *provider.SendWR
	if k.FitsInline(size) {
		wr = k.AddInline(o.extra.opcode(), 0, o.payload())
	} else {
		span, ok := e.registeredLocked(o)
		if !ok {
			return false
		}
		wr = k.AddSend(o.extra.opcode())
		k.Gather(wr, span)
	}
	wr.Immediate, wr.RemoteQP, wr.RemoteKey = o.extra.value, o.to.QPNumber, o.to.QKey
	k.Address(wr, handle.Get[provider.AH](o.handle.AH))
	return true
}

// registeredLocked returns o's bytes in registered memory, to which it moves them if need be. It reports false if there is none now.
func (e *Endpoint) registeredLocked(o *outgoing) (queues.Span, bool) {
	if span, registered := o.one[0].asSource(e.device); registered {
		return span, true
	}
	size := int(o.claim.Size)
	buf := e.link.Buffer(e.device.Sends, size)
	if buf == nil {
		return queues.Span{}, false
	}
	copy(buf.Payload(size), o.payload())
	o.discardContent()
	o.adopt(buf, size)
	return queues.SpanOf(buf, bufpool.Headroom, size), true
}

func (v *endpointEvents) Sent(wc *verbs.Completion) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnCompletion, e, wc)
	e.actor.Lock()
	e.landedLocked(e.link.SendsAfter(wc))
	e.afterResultsLocked()
	e.actor.Unlock()
	if e.repair.active {
		e.reviveWhenQuiet()
	}
}

func (v *endpointEvents) BufferAvailable() { v.scheduleFlush() }

// landedLocked settles all but the latest keep of the datagrams in flight as sent.
func (e *Endpoint) landedLocked(keep int) {
	for flying := &e.outbox.flying; flying.Len() > keep; flying.Drop() {
		e.settleLocked(flying.At(0), nil)
	}
}

// settleLocked gives a datagram its one result.
func (e *Endpoint) settleLocked(o *outgoing, cause error) {
	q := &e.outbox
	o.discardContent()
	if o.handle != nil {
		q.handles.Release(o.handle)
	}
	e.room.Refund(o.claim)
	if cause == nil {
		q.sent++
		q.bytes += uint64(o.claim.Size)
		e.reactor.Traffic.MessagesOut++
		e.reactor.Traffic.BytesOut += uint64(o.claim.Size)
	} else {
		e.notSentLocked(o.to, cause)
	}
	if len(q.flushes) > 0 {
		q.flushes = slices.DeleteFunc(q.flushes, func(w *flushWaiter) bool {
			if o.serial < w.before {
				if w.left--; w.left == 0 {
					w.then()
				}
			}
			return w.left == 0
		})
	}
}

func (e *Endpoint) notSentLocked(to Peer, cause error) {
	e.outbox.unsent++
	e.reactor.Counters.Dropped.Add(1)
	if e.outbox.failure == nil {
		e.outbox.failure = sendError(to, cause)
	}
	// OnClose speaks for what is lost with the endpoint.
	if e.settings.OnSendError != nil && !e.life.HasStopped() {
		e.observeLocked(func() { e.settings.OnSendError(e, to, sendError(to, cause)) })
	}
}

// afterResultsLocked wakes whatever waited for the send queue.
func (e *Endpoint) afterResultsLocked() {
	e.closeExpiredLocked()
	e.offerRoomInPassLocked()
	if e.outbox.next() != nil || e.life.Intent() != lifecycle.Stay {
		e.scheduleFlushLocked()
	}
}

func (e *Endpoint) offerRoomInPassLocked() {
	e.offerRoomLocked()
	if e.room.WritableIsDue() || e.deliverableLocked() {
		e.actor.WakeInPass()
	}
}

// failAllLocked settles every datagram that is left. None is parked, since no step is out.
func (e *Endpoint) failAllLocked(cause error) {
	q := &e.outbox
	for _, queue := range []*fifo.Queue[outgoing]{&q.flying, &q.flushed, &q.ready, &q.fresh} {
		for ; queue.Len() > 0; queue.Drop() {
			e.settleLocked(queue.At(0), cause)
		}
		queue.Trim()
	}
}
