package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file takes everything that the QP reports, except for successful receives, which are in
// ud_receive.go. All of it runs on the reactor.

// Sent takes the successful completion of a send. Not every send asks for a completion, so this
// completion also stands for all earlier sends.
func (v *endpointEvents) Sent(wc *verbs.Completion) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnCompletion, e, wc)
	e.actor.Lock()
	e.settleSentLocked(e.link.SendsAfter(wc))
	e.outboxChangedLocked()
	e.actor.Unlock()
	if e.repair.active {
		e.reviveQPIfDrained()
	}
}

// BufferAvailable says that the send buffer which a datagram did not get may be there now.
func (v *endpointEvents) BufferAvailable() { v.scheduleFlush() }

// Failed takes a completion that has failed, or was flushed.
func (v *endpointEvents) Failed(wc *verbs.Completion, isReceive bool) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnCompletion, e, wc)
	switch {
	case wc.Status == verbs.StatusRefusedByHost:
		// Only the embedded provider reports this, and its QP keeps working.
		e.link.SkipFailedSend()
		e.sendFailed(wc)
	case !isReceive:
		e.sendFailed(wc)
		e.beginRepair(wc.Err())
	case wc.Status == verbs.StatusFlushed:
		// A flushed receive shows that the QP is in the error state.
		if !e.repair.active {
			e.beginRepair(wc.Err())
		}
	default:
		e.countDropped(1)
	}
}

// sendFailed fails the datagram that wc is about, or keeps it to be posted again after the repair.
// The datagrams that were posted before it have left.
func (e *Endpoint) sendFailed(wc *verbs.Completion) {
	e.actor.Lock()
	defer e.actor.Unlock()
	outbox := &e.outbox
	laterSends := e.link.SendsAfter(wc)
	if outbox.inFlight.Len() <= laterSends {
		// The datagram is no longer in flight.
		return
	}
	e.settleSentLocked(laterSends + 1)

	d := outbox.inFlight.Pop()
	switch {
	case wc.Status == verbs.StatusRefusedByHost:
		e.settleLocked(&d, wc.Err())
	case wc.Status == verbs.StatusFlushed && (e.repair.foundFailedSend || e.life.HasStopped()):
		// Nothing is wrong with this datagram. It only stood behind the one that failed.
		outbox.retries.Push(d)
	default:
		// This datagram has stopped the QP. Soft-RoCE reports the send that failed as merely
		// flushed. So the first datagram to come back is blamed even if it was flushed, or else it
		// would be posted again for ever.
		e.repair.foundFailedSend = true
		// If the path is at fault, later datagrams will fail when their new address handle is made,
		// which does not stop the QP.
		outbox.handles.Expire(d.handle)
		e.settleLocked(&d, wc.Err())
	}
	e.outboxChangedLocked()
}

// Async takes an asynchronous event of the QP, or of any port of its device.
func (v *endpointEvents) Async(event verbs.AsyncEvent) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnAsyncEvent, e, &event)
	if event.Type == verbs.AsyncQPFatal {
		e.beginRepair(fmt.Errorf("the QP failed: %v", event))
	} else if event.Port == e.portNumber {
		e.portChanged()
	}
}

// Broke stops an endpoint whose QP is beyond repair.
func (v *endpointEvents) Broke(cause error) {
	if cause == nil {
		cause = errors.New("the device no longer takes the QP's work requests")
	}
	(*Endpoint)(v).stop(cause)
}
