package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

type arrivalKind uint8

const (
	// arrivedWhole is a datagram, or a message that came in one frame.
	arrivedWhole arrivalKind = iota
	// arrivedPack is messages that came in one frame. They are delivered one by one, and its buffer and credit are freed after the last.
	arrivedPack
	arrivedAssembled
	arrivedWrite
	// arrivedFirstPart is a copy of the first frame of a longer message, for OnLargeMessage. Its immediate is the whole length.
	arrivedFirstPart
	arrivedEnd
	arrivedLeave
)

// arrival is one thing to deliver.
type arrival struct {
	buf        *bufpool.Buffer
	size, slot uint32
	immediate  uint32
	source     datagramSource
	kind       arrivalKind
	// inReceive means that buf is the receive buffer of slot, and is posted again after the delivery.
	inReceive bool
	// hasHeader is for a datagram's network header.
	hasImmediate, hasHeader bool
}

// hold makes a the arrival of a receive, which keeps its buffer.
func (a *arrival) hold(kind arrivalKind, size uint32, wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	a.kind, a.size = kind, size
	a.buf, a.slot, a.inReceive = buf, slot, true
	a.immediate, a.hasImmediate = wc.Immediate, wc.Flags.Has(verbs.WithImmediate)
}

// inbox is what has arrived and is not yet delivered. The window bounds it on RC, and MailboxSize on UD.
type inbox struct {
	arrivals fifo.Queue[arrival]
	// spent is the receive buffers that workers have left for the reactor to post again. consumed
	// counts the other arrivals that they have finished with since the last flush, each of which frees a credit too.
	spent    []queues.Spent
	consumed int32
	// joined counts the messages that wait in packs behind their first.
	joined int32
	// serial tells the current delivery from earlier ones, and lastSerial is where the budget of the present run ends.
	serial, lastSerial uint32
	// nextPacked is where the current arrival goes on, if it is a pack that has been begun and not finished. Otherwise it is 0.
	nextPacked int
	current    arrival
	// retained holds the current arrival's bytes until the callback has returned, if they are in a buffer that the user has.
	retained                    holder
	delivering, greeted, paused bool
	// assembled is the bytes of messages of several frames that the handler has yet to finish with.
	assembled       int64
	messages, bytes uint64

	// The queues start here, so that one message at a time touches no other memory.
	firstArrival [1]arrival
	firstSpent   [1]queues.Spent
}

// waiting returns how many deliveries have yet to begin.
func (in *inbox) waiting() int { return in.arrivals.Len() + int(in.joined) }

// shrink moves the queues that are empty back to their start.
func (in *inbox) shrink() {
	if in.arrivals.Len() == 0 {
		in.arrivals = fifo.Over(in.firstArrival[:])
	}
	if len(in.spent) == 0 {
		in.spent = in.firstSpent[:0]
	}
}

// countReceivedLocked is for the reactor only.
func (c *core) countReceivedLocked(messages, bytes int) {
	c.inbox.messages += uint64(messages)
	c.inbox.bytes += uint64(bytes)
	c.reactor.Traffic.MessagesIn += uint64(messages)
	c.reactor.Traffic.BytesIn += uint64(bytes)
}

// mayRunLocked reports whether a new arrival has nothing to wait for, if the scheduler lets the reactor run the actor.
func (c *core) mayRunLocked() bool {
	return c.inbox.waiting() == 0 && c.stage == stageOpen && c.takesArrivalsLocked()
}

// beginRunIfFreeLocked begins a run on the reactor if a new arrival has nothing to wait for, and reports whether it did.
func (c *core) beginRunIfFreeLocked() bool {
	if !c.mayRunLocked() || !c.actor.IsReady() && !c.actor.Admit() {
		return false
	}
	c.actor.BeginRun()
	return true
}

// queueArrivalLocked returns a new entry of the inbox, to be filled in. Reactor only.
func (c *core) queueArrivalLocked() *arrival {
	if !c.inbox.paused {
		c.actor.WakeInPass()
	}
	return c.inbox.arrivals.Add()
}

// discardingLocked reports whether arrivals are dropped instead of delivered.
func (c *core) discardingLocked() bool {
	return c.intent == intentAbort || c.stage >= stageDelivering && !c.life.opened
}

func (c *core) takesArrivalsLocked() bool {
	return c.inbox.greeted && !c.inbox.paused && !c.heldBackLocked()
}

func (c *core) deliverableLocked() bool {
	return c.inbox.waiting() > 0 && (c.takesArrivalsLocked() || c.discardingLocked())
}

func (c *core) wakeIfDueLocked() {
	if c.deliverableLocked() {
		c.actor.Wake()
	}
}

// coreActor is the actor as the scheduler sees it.
type coreActor core

// endDirectRunLocked follows the delivery of the current arrival straight from its completion, and unlocks the actor.
// It reports whether the caller still holds the turn.
func (c *core) endDirectRunLocked() (hasTurn bool) {
	if c.inbox.waiting() > 0 || c.hasMoreToTellLocked() {
		c.wakeForFlushLocked()
		return c.actor.Run()
	}
	return c.actor.EndRun(false)
}

// hasMoreToTellLocked reports whether Deliver would have anything to do besides messages.
func (c *core) hasMoreToTellLocked() bool {
	return c.room.isAwaited() || c.room.writableDue || c.stage != stageOpen
}

func (v *coreActor) Deliver() (more bool) {
	c, in := (*core)(v), &v.inbox
	taskBudget := actor.RunBudget
	in.lastSerial = in.serial + actor.RunBudget
	for in.serial != in.lastSerial && c.takeArrivalLocked() {
		c.beginDeliveryLocked()
		c.transport.deliverLocked(&in.current)
		c.consumeLocked()
		if in.waiting() == 0 {
			break
		}
		c.wakeForFlushLocked()
		// What has come due meanwhile goes before the next message. Past the budget, tasks and messages take turns.
		if c.actor.MayHaveTasks() || c.room.writableDue {
			taskBudget -= c.actor.RunTasks(max(taskBudget, 1))
			c.tellWritableLocked()
		}
	}
	c.offerRoomLocked()
	if c.room.writableDue || c.stage >= stageDelivering {
		c.wakeForFlushLocked()
		c.tellWritableLocked()
		c.closeIfDueLocked()
	}
	return c.deliverableLocked() || c.room.writableDue && in.greeted
}

func (c *core) beginDeliveryLocked() {
	c.inbox.delivering, c.room.repliedNow = true, 0
	c.inbox.serial++
}

// mayDeliverAtOnceLocked reports whether Deliver would do nothing between the present message and the next.
func (c *core) mayDeliverAtOnceLocked() bool {
	return c.inbox.serial != c.inbox.lastSerial && c.takesArrivalsLocked() && !c.actor.MayHaveTasks() && !c.room.writableDue
}

// takeArrivalLocked goes on to the next message of a pack, or makes the oldest arrival that waits the current one, if it may be delivered.
func (c *core) takeArrivalLocked() bool {
	if !c.deliverableLocked() {
		return false
	}
	in := &c.inbox
	if in.nextPacked > 0 {
		in.joined--
		return true
	}
	in.current = in.arrivals.Pop()
	if in.waiting() > 0 && c.actor.HasTurn() {
		c.reactor.ExpectMore()
	}
	return true
}

// wakeForFlushLocked comes before a further callback of a run. That may block, so what earlier ones have freed cannot wait for the run's end.
func (c *core) wakeForFlushLocked() {
	if c.flushDue {
		c.reactor.Wake()
	}
}

// tellWritableLocked runs OnWritable, if it is due.
func (c *core) tellWritableLocked() {
	if !c.room.writableDue || !c.inbox.greeted {
		return
	}
	c.room.writableDue = false
	if c.room.refusal == nil {
		c.actor.BeginCallback()
		c.transport.onWritable()
		c.actor.EndCallback()
	}
}

// consumeLocked ends a delivery, and after the current arrival's last frees what that holds. The end of the run has that flushed.
func (c *core) consumeLocked() {
	in, a := &c.inbox, &c.inbox.current
	in.delivering = false
	if in.nextPacked > 0 {
		return
	}
	if in.retained != nil {
		in.retained.Drop()
		in.retained = nil
	}
	buf := a.buf
	a.buf = nil
	switch {
	case a.inReceive && c.actor.HasTurn():
		c.transport.repostLocked(a.slot, buf)
		return
	case a.inReceive:
		in.spent = append(in.spent, queues.Spent{Buf: buf, Slot: a.slot})
	case a.kind <= arrivedWrite:
		in.consumed++
	}
	if buf != nil && !a.inReceive {
		buf.Put()
	}
	if a.kind == arrivedAssembled {
		in.assembled -= int64(a.size)
	}
	c.markForPushLocked()
}

// repostSpentLocked is for the reactor only.
func (c *core) repostSpentLocked() {
	for _, s := range c.inbox.spent {
		c.transport.repostLocked(s.Slot, s.Buf)
	}
	c.inbox.spent = c.inbox.spent[:0]
}

func (v *coreActor) Crashed(value any, stack []byte) {
	c, cause := (*core)(v), &PanicError{value, stack}
	c.actor.Lock()
	if c.inbox.delivering {
		c.consumeLocked()
	}
	c.abortLocked(cause)
	kept, _ := c.life.cause.(*PanicError) //nolint:errorlint // Unwrapping could run a user's code.
	takenByOnClose := kept == cause && c.life.owesClose && c.has.onClose
	c.actor.Unlock()
	c.reactor.ReportPanic(v, value, stack, takenByOnClose)
}

func (v *coreActor) String() string { return v.transport.String() }
