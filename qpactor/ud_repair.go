package qpactor

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// flushWait bounds the wait for a failed QP's sends to come back.
const flushWait = 250 * time.Millisecond

var errLostInReset = errors.New("the QP had to be reset before the device had answered for this datagram")

// repair is the way of a failed QP back to RTS. Meanwhile nothing is posted.
// It belongs to the reactor, which changes active and count under the lock.
type repair struct {
	active bool
	// blamed is set once a datagram has been given the failure.
	blamed bool
	// waiting is the time limit on the first step, in which the sends come back.
	waiting alarm
	count   uint64
}

func (v *endpointEvents) Failed(wc *verbs.Completion, receive bool) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnCompletion, e, wc)
	switch {
	case wc.Status == verbs.StatusRefusedByHost:
		e.link.CarryOn()
		e.sendFailed(wc)
	case !receive:
		e.sendFailed(wc)
		e.beginRepair(wc.Err())
	case wc.Status == verbs.StatusFlushed:
		if !e.repair.active {
			e.beginRepair(wc.Err())
		}
	default:
		e.countDropped(1)
	}
}

func (e *Endpoint) sendFailed(wc *verbs.Completion) {
	e.actor.Lock()
	defer e.actor.Unlock()
	q, after := &e.outbox, e.link.SendsAfter(wc)
	if q.flying.Len() <= after {
		return
	}
	e.landedLocked(after + 1)
	switch o := q.flying.Pop(); {
	case wc.Status == verbs.StatusRefusedByHost:
		e.settleLocked(&o, wc.Err())
	case wc.Status == verbs.StatusFlushed && (e.repair.blamed || e.life.HasStopped()):
		// A flushed datagram only stood behind the one that failed. But Soft-RoCE
		// calls that one flushed too, and posting it again would never end.
		q.flushed.Push(o)
	default:
		e.repair.blamed = true
		// If the path is at fault, its next datagrams fail with the making of their handle, which stops no QP.
		q.handles.Expire(o.handle)
		e.settleLocked(&o, wc.Err())
	}
	e.afterResultsLocked()
}

func (v *endpointEvents) Async(event verbs.AsyncEvent) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnAsyncEvent, e, &event)
	if event.Type == verbs.AsyncQPFatal {
		e.beginRepair(fmt.Errorf("the QP failed: %v", event))
	} else if event.Port == e.portNumber {
		e.portChanged()
	}
}

func (v *endpointEvents) Broke(cause error) {
	(*Endpoint)(v).stop(cmp.Or(cause, errors.New("the device no longer takes the QP's work requests")))
}

func (e *Endpoint) beginRepair(why error) {
	if e.life.HasStopped() {
		return
	}
	if !e.repair.active {
		e.reactor.Log.Debug("repairing a UD QP", zap.Stringer("actor", e), zap.Error(why))
		e.actor.Lock()
		e.repair.active = true
		e.actor.Unlock()
		e.link.Suspend()
		e.repair.waiting.set(e.reactor, flushWait, e.revive)
	}
	e.reviveWhenQuiet()
}

func (e *Endpoint) reviveWhenQuiet() {
	if e.repair.waiting.isSet() && e.outbox.flying.Len() == 0 {
		e.revive()
	}
}

func (e *Endpoint) revive() {
	e.repair.waiting.stop()
	if e.life.HasStopped() {
		return
	}
	answered, wasReset := e.outbox.flying.Len() == 0, false
	// Receives that are still in the batch must reach the QP before it is reset.
	e.link.AfterPolling(func() {
		e.runStep(e.reactor.Lanes.Setup, func() (err error) {
			if wasReset, err = e.link.Revive(e.portNumber, e.qkey, answered); err != nil {
				return fmt.Errorf("the QP failed, and could not be brought back: %w", err)
			}
			return nil
		}, func() { e.link.AfterPolling(func() { e.resume(wasReset) }) })
	})
}

func (e *Endpoint) resume(wasReset bool) {
	if e.life.HasStopped() {
		return
	}
	e.link.Resume(wasReset)
	e.actor.Lock()
	defer e.actor.Unlock()
	for flying := &e.outbox.flying; flying.Len() > 0; flying.Drop() {
		e.settleLocked(flying.At(0), errLostInReset)
	}
	e.outbox.releaseExpiredHandles()
	e.repair.active, e.repair.blamed = false, false
	e.repair.count++
	e.afterResultsLocked()
	e.scheduleFlushLocked()
}
