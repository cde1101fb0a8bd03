package qpactor

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"
)

// One failed send stops a device's UD QP, which would cut off every other peer too. This file
// repairs such a QP, in three steps during which nothing is posted:
//
//  1. beginRepair waits until the device has given back the sends in flight.
//  2. reviveQP takes the QP back to the state RTS, on a lane.
//  3. finishRepair starts posting again, first the datagrams that were only flushed.
//
// All of it runs on the reactor.

// repairDrainLimit bounds the wait for a failed QP's sends to come back.
const repairDrainLimit = 250 * time.Millisecond

var errLostInReset = errors.New("the QP had to be reset before the device had answered for this datagram")

// repair is the state of those steps. It belongs to the reactor, which changes active and count
// under the lock so that other goroutines can read them.
type repair struct {
	active bool
	// foundFailedSend is set once a datagram has been failed as the one that stopped the QP.
	foundFailedSend bool
	// drainLimit is set during the first step, and ends it if the sends do not all come back.
	drainLimit alarm
	// count is how many repairs have finished.
	count uint64
}

// beginRepair starts a repair or, if one is under way, moves it on.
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
		e.repair.drainLimit.set(e.reactor, repairDrainLimit, e.reviveQP)
	}
	e.reviveQPIfDrained()
}

func (e *Endpoint) reviveQPIfDrained() {
	if e.repair.drainLimit.isSet() && e.outbox.inFlight.Len() == 0 {
		e.reviveQP()
	}
}

// reviveQP takes the QP back to RTS, and stops the endpoint if that fails.
func (e *Endpoint) reviveQP() {
	e.repair.drainLimit.stop()
	if e.life.HasStopped() {
		return
	}
	isDrained := e.outbox.inFlight.Len() == 0
	var wasReset bool
	revive := func() (err error) {
		wasReset, err = e.link.Revive(e.portNumber, e.qkey, isDrained)
		if err != nil {
			return fmt.Errorf("the QP failed, and could not be brought back: %w", err)
		}
		return nil
	}
	finish := func() {
		e.link.AfterPolling(func() { e.finishRepair(wasReset) })
	}
	// Receives that are still in the batch must reach the QP before it is reset.
	e.link.AfterPolling(func() { e.runStep(e.reactor.Lanes.Setup, revive, finish) })
}

// finishRepair fails the datagrams that the device never gave back, and lets the others be posted.
func (e *Endpoint) finishRepair(wasReset bool) {
	if e.life.HasStopped() {
		return
	}
	e.link.Resume(wasReset)
	e.actor.Lock()
	defer e.actor.Unlock()
	e.failQueueLocked(&e.outbox.inFlight, errLostInReset)
	e.outbox.releaseExpiredHandles()
	e.repair.active = false
	e.repair.foundFailedSend = false
	e.repair.count++
	e.outboxChangedLocked()
	e.scheduleFlushLocked()
}
