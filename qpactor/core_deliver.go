package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file empties the inbox. A message that has nothing to wait for never enters it: the
// transport's Received delivers it directly, with the helpers at the end of this file. A run is a
// series of one actor's callbacks on one goroutine (see package actor).

// coreActor is the core as the scheduler sees it.
type coreActor core

// Deliver runs the callbacks for what waits in the inbox, up to the budget of one run, and then
// OnWritable and OnClose if they are due. It reports whether more is left. It is called with the
// lock held, on a worker or on the reactor.
func (v *coreActor) Deliver() (more bool) {
	c := (*core)(v)
	inbox := &c.inbox
	taskBudget := actor.RunBudget
	inbox.lastSerial = inbox.serial + actor.RunBudget
	for inbox.serial != inbox.lastSerial && c.takeArrivalLocked() {
		c.beginDeliveryLocked()
		c.transport.deliverLocked(&inbox.current)
		c.endDeliveryLocked()
		if inbox.waiting() == 0 {
			break
		}
		c.wakeForFlushLocked()
		// Tasks that have come due meanwhile go before the next message. Once their budget is
		// used up, one task and one message take turns.
		if c.actor.MayHaveTasks() || c.room.WritableIsDue() {
			taskBudget -= c.actor.RunTasks(max(taskBudget, 1))
			c.runOnWritableLocked()
		}
	}

	c.offerRoomLocked()
	if c.room.WritableIsDue() || c.life.IsTornDown() {
		c.wakeForFlushLocked()
		c.runOnWritableLocked()
		c.closeIfDueLocked()
	}
	return c.deliverableLocked() || (c.room.WritableIsDue() && inbox.pastOnOpen)
}

// takeArrivalLocked moves on to the next message of the current pack, or else to the oldest
// arrival. It reports false if there is nothing that may be delivered.
func (c *core) takeArrivalLocked() bool {
	if !c.deliverableLocked() {
		return false
	}
	inbox := &c.inbox
	if inbox.nextInPack > 0 {
		inbox.packed--
		return true
	}
	inbox.current = inbox.arrivals.Pop()
	if inbox.waiting() > 0 && c.actor.HasTurn() {
		c.reactor.ExpectMore()
	}
	return true
}

// deliverableLocked reports whether an arrival waits that may now be delivered, or dropped.
func (c *core) deliverableLocked() bool {
	return c.inbox.waiting() > 0 && (c.handlerIsReadyLocked() || c.life.DropsArrivals())
}

// handlerIsReadyLocked reports whether the handler may be given a message.
func (c *core) handlerIsReadyLocked() bool {
	return c.inbox.pastOnOpen && !c.inbox.paused && !c.heldBackLocked()
}

func (c *core) wakeIfDeliverableLocked() {
	if c.deliverableLocked() {
		c.actor.Wake()
	}
}

func (c *core) beginDeliveryLocked() {
	c.inbox.delivering = true
	c.inbox.serial++
	c.room.BeginDelivery()
}

// mayContinuePackLocked reports whether the next message of a pack may follow at once, because
// Deliver would have nothing to do between the two.
func (c *core) mayContinuePackLocked() bool {
	return c.inbox.serial != c.inbox.lastSerial && c.handlerIsReadyLocked() &&
		!c.actor.MayHaveTasks() && !c.room.WritableIsDue()
}

// endDeliveryLocked follows each callback for an arrival. Unless a pack has more messages, it frees
// the arrival's buffer and credit. Only the reactor may post a receive or return a credit, so any
// other goroutine leaves that for the next flush.
func (c *core) endDeliveryLocked() {
	inbox := &c.inbox
	inbox.delivering = false
	if inbox.nextInPack > 0 {
		return
	}
	if inbox.retained != nil {
		inbox.retained.Drop()
		inbox.retained = nil
	}
	a := &inbox.current
	buf := a.buf
	a.buf = nil

	if a.inReceive && c.actor.HasTurn() {
		c.transport.repostLocked(a.slot, buf)
		return
	}
	if a.inReceive {
		inbox.spent = append(inbox.spent, queues.SpentReceive{Buf: buf, Slot: a.slot})
		c.markForPushLocked()
		return
	}
	if buf != nil {
		buf.Put()
	}
	if a.kind.usedCredit() {
		inbox.spentCredits++
	}
	if a.kind == arrivedAssembled {
		inbox.assembledBytes -= int64(a.size)
	}
	c.markForPushLocked()
}

// wakeForFlushLocked is called between two callbacks of a run. The next callback may block, so the
// flush that returns the buffers and credits of earlier messages cannot wait for the end of the
// run.
func (c *core) wakeForFlushLocked() {
	if c.flushDue {
		c.reactor.Wake()
	}
}

// runOnWritableLocked runs OnWritable, if it is due.
func (c *core) runOnWritableLocked() {
	if c.inbox.pastOnOpen && c.room.TakeWritable() {
		c.actor.BeginCallback()
		c.transport.onWritable()
		c.actor.EndCallback()
	}
}

// Crashed aborts the actor after one of its callbacks has panicked or called runtime.Goexit.
func (v *coreActor) Crashed(value any, stack []byte) {
	c := (*core)(v)
	cause := &PanicError{Value: value, Stack: stack}
	c.actor.Lock()
	if c.inbox.delivering {
		c.endDeliveryLocked()
	}
	c.abortLocked(cause)
	kept, _ := c.life.Cause().(*PanicError) //nolint:errorlint // Unwrapping could run the user's code.
	onCloseWillReport := kept == cause && c.life.OwesClose() && c.hasOnClose
	wasOnClose := c.life.Stage() == lifecycle.Closed
	c.actor.Unlock()
	c.reactor.ReportPanic(v, value, stack, onCloseWillReport)
	if wasOnClose {
		// This follows the report, because the program may exit as soon as its loop is empty.
		c.leaveLoop()
	}
}

// String names the actor in logs.
func (v *coreActor) String() string { return v.transport.String() }

// isFirstInLineLocked reports whether a new arrival has nothing to wait for in the actor. The
// scheduler must still agree to run the actor on the reactor.
func (c *core) isFirstInLineLocked() bool {
	return c.inbox.waiting() == 0 && c.life.IsOpen() && c.handlerIsReadyLocked()
}

// tryBeginDirectRunLocked begins a run of the actor on the reactor, if a new arrival has nothing to
// wait for and the scheduler agrees. It reports whether it did.
func (c *core) tryBeginDirectRunLocked() bool {
	if !c.isFirstInLineLocked() || (!c.actor.IsReady() && !c.actor.Admit()) {
		return false
	}
	c.actor.BeginRun()
	return true
}

// endDirectRunLocked ends such a run, after Deliver if that has anything to do. It unlocks the
// actor, and reports whether the caller still holds the loop's turn.
func (c *core) endDirectRunLocked() (hasTurn bool) {
	if c.inbox.waiting() > 0 || c.mayHaveOtherCallbacksLocked() {
		c.wakeForFlushLocked()
		return c.actor.Run()
	}
	const hasMore = false
	return c.actor.EndRun(hasMore)
}

// mayHaveOtherCallbacksLocked reports whether Deliver may have work besides messages: senders to
// wake, OnWritable or OnClose.
func (c *core) mayHaveOtherCallbacksLocked() bool {
	return c.room.IsAwaited() || c.room.WritableIsDue() || !c.life.IsOpen()
}
