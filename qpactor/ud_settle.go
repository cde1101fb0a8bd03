package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file gives each accepted datagram its one result, which is that it has left or has failed.
// All of it runs on the reactor.

// settleLocked counts a datagram as sent or, if cause is set, as failed. It frees all that the
// datagram holds. The caller takes the datagram out of its queue.
func (e *Endpoint) settleLocked(d *outgoingDatagram, cause error) {
	outbox := &e.outbox
	d.discardContent()
	if d.handle != nil {
		outbox.handles.Release(d.handle)
	}
	e.room.Refund(d.claim)
	if cause == nil {
		outbox.sent++
		outbox.bytesSent += uint64(d.claim.Size)
		e.reactor.Traffic.MessagesOut++
		e.reactor.Traffic.BytesOut += uint64(d.claim.Size)
	} else {
		e.reportUnsentLocked(d.to, cause)
	}
	if len(outbox.waiters) > 0 {
		outbox.notifyWaiters(d.serial)
	}
}

// reportUnsentLocked counts a datagram that has failed, and tells OnSendError and the next Flush.
func (e *Endpoint) reportUnsentLocked(to Peer, cause error) {
	e.outbox.unsent++
	e.reactor.Counters.Dropped.Add(1)
	if e.outbox.failure == nil {
		e.outbox.failure = sendError(to, cause)
	}
	// Once the endpoint has stopped, OnClose gives the one cause for all that is lost.
	if e.settings.OnSendError != nil && !e.life.HasStopped() {
		e.observeLocked(func() { e.settings.OnSendError(e, to, sendError(to, cause)) })
	}
}

// settleSentLocked settles the oldest datagrams in flight as sent, until only keep are left.
func (e *Endpoint) settleSentLocked(keep int) {
	inFlight := &e.outbox.inFlight
	for inFlight.Len() > keep {
		e.settleLocked(inFlight.At(0), nil)
		inFlight.Drop()
	}
}

// failQueueLocked fails every datagram in one of the outbox's queues.
func (e *Endpoint) failQueueLocked(queue *fifo.Queue[outgoingDatagram], cause error) {
	for queue.Len() > 0 {
		e.settleLocked(queue.At(0), cause)
		queue.Drop()
	}
}

// failAllLocked empties the outbox of an endpoint that has ended. No step is out by then, so no
// datagram waits for an address handle.
func (e *Endpoint) failAllLocked(cause error) {
	outbox := &e.outbox
	queues := []*fifo.Queue[outgoingDatagram]{&outbox.inFlight, &outbox.retries, &outbox.resolved, &outbox.queued}
	for _, queue := range queues {
		e.failQueueLocked(queue, cause)
		queue.Trim()
	}
}

// outboxChangedLocked follows anything that may have freed room or an address handle. It wakes
// whatever has waited for that: senders, datagrams that are not posted yet, and a graceful close.
func (e *Endpoint) outboxChangedLocked() {
	e.closeExpiredHandlesLocked()
	e.offerRoomInPassLocked()
	if e.outbox.nextQueue() != nil || e.life.Intent() != lifecycle.Stay {
		e.scheduleFlushLocked()
	}
}

// offerRoomInPassLocked serves the senders who found no room. It wakes the actor if OnWritable is
// due, or if a datagram can be delivered that replies may have held back.
func (e *Endpoint) offerRoomInPassLocked() {
	e.offerRoomLocked()
	if e.room.WritableIsDue() || e.deliverableLocked() {
		e.actor.WakeInPass()
	}
}
