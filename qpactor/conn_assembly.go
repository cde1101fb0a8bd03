package qpactor

import (
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reassembly"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file assembles a managed peer's messages of several frames. All of it runs on the reactor.
//
// The memory for that comes from one budget for the whole loop (package reassembly). A large
// message may arrive in full only once the budget has set memory aside for it. That permission is
// the message's turn, which has nothing to do with the reactor's turn. Messages wait in line for
// their turns, and meanwhile the session lets the peer send only the start of the message.
//
// A sender that proves slow has its message parked: the message loses its turn, and keeps only the
// memory for what has come. An advance is room for later messages, which the peer may use without
// waiting for a turn.

// largestWindow caps windowBytes at an amount that the wire's marks can always express.
const largestWindow = 128 << 20

// assembleLocked takes one frame of a longer message. After its last frame, the message enters the
// inbox.
func (c *Conn) assembleLocked(part managed.Meaning, payload []byte, wc *verbs.Completion) {
	if c.life.IsAborted() {
		return
	}
	ledger := &c.reactor.Reassembly
	if part == managed.First {
		c.beginAssemblyLocked(payload)
	}
	// If the message gets its memory before this frame is copied, the frame is copied only once.
	c.findMemoryLocked()
	if err := ledger.Add(&c.partial, payload); err != nil {
		c.abortLocked(cannotAssemble(err))
		return
	}
	c.activity.message = true
	c.activity.partOfMessage = true
	if part != managed.Last {
		return
	}

	buf, size := ledger.End(&c.partial)
	*c.queueArrivalLocked() = arrival{
		kind:         arrivedAssembled,
		buf:          buf,
		size:         uint32(size),
		immediate:    wc.Immediate,
		hasImmediate: wc.Flags.Has(verbs.WithImmediate),
	}
	c.inbox.assembledBytes += int64(size)
	c.countReceivedLocked(1, size)
	c.settleLedgerLocked()
}

func cannotAssemble(err error) error {
	return fmt.Errorf("assemble a message: %w; raise vm.max_map_count or the address-space limit, "+
		"or lower loop.Config.ReassemblyLimit", err)
}

func (c *Conn) beginAssemblyLocked(firstFrame []byte) {
	total := c.session.Total()
	c.reactor.Reassembly.Begin(&c.partial, total)
	if c.session.Large() {
		// The peer is told of more room once it has used half, and should then still have a window.
		c.reactor.Reassembly.RenewAdvance(&c.partial.Account, 2*c.windowBytes())
	}
	// StallTimeout applies from now on.
	c.scheduleReviewLocked()
	if c.settings.OnLargeMessage != nil {
		c.queueOnLargeMessageLocked(firstFrame, total)
	}
}

// windowBytes returns how many bytes a whole window of frames holds.
func (c *Conn) windowBytes() int {
	return int(min(int64(c.depths.window)*int64(c.spec.RecvSize), largestWindow))
}

// findMemoryLocked moves the unfinished message into the buffer that OnLargeMessage has chosen for
// it, or else asks the budget for a turn, if it needs one.
func (c *Conn) findMemoryLocked() {
	message := &c.partial
	ledger := &c.reactor.Reassembly
	if c.placement.moveDue {
		c.placement.moveDue = false
		ledger.Move(message, c.placement.buffer.bytes())
	}
	ledger.SetHeldBack(&message.Account, c.deliveryHasStoppedLocked())
	if !c.session.Large() || message.HasTurn() || message.Moved() {
		return
	}
	switch {
	case c.peerIsSilentLocked():
		// The message's turn would go unused while others wait.
		ledger.LeaveLine(&message.Account)
	case c.mayJoinLineLocked():
		ledger.Ask(&message.Account, (*connEvents)(c))
	case c.mayStartEarlyLocked():
		ledger.StartIfRoomToSpare(&message.Account)
	}
}

// WaitEnded says that the unfinished message has left its line, usually because its turn has come.
// The flush tells the peer, or asks again.
func (v *connEvents) WaitEnded() { v.scheduleFlush() }

// mayJoinLineLocked reports whether the large message lacks nothing but a turn. Only then is it
// fair that others wait behind it.
func (c *Conn) mayJoinLineLocked() bool {
	switch {
	case c.bytesPeerMaySendLocked() > 0:
		// The peer has yet to use the room that it has.
		return false
	case c.awaitsPlacementLocked():
		// If OnLargeMessage gives the message a buffer, it needs no turn.
		return false
	case c.partial.Parked():
		// The message holds memory already, and only finishing it gives that back.
		return true
	case c.inbox.paused:
		return false
	case c.handlerIsBehindLocked():
		return c.repliesAreStuckLocked() && c.inboxHasSpaceLocked()
	}
	return true
}

// mayStartEarlyLocked reports whether a large message that may not join the line yet may take
// memory that nobody else wants. That keeps a stream moving: the next message gets its turn before
// its sender has to stop, and while the handler still has the previous message.
func (c *Conn) mayStartEarlyLocked() bool {
	switch {
	case c.partial.Parked():
		// A sender that has been slow gets turns only in the line for slow senders.
		return false
	case !c.session.Started() && c.bytesPeerMaySendLocked() > 0:
		// So far the peer has done little more than announce the message.
		return false
	case c.inbox.paused && c.handlerIsBehindLocked():
		return false
	}
	return c.inboxHasSpaceLocked()
}

// bytesPeerMaySendLocked returns how much more of the unfinished message the peer is free to send.
func (c *Conn) bytesPeerMaySendLocked() int { return c.session.Expected(c.spec.RecvSize) }

// peerIsSilentLocked reports whether the peer is late in answering a keepalive.
func (c *Conn) peerIsSilentLocked() bool {
	return !c.session.Heard() && c.clocks.Unanswered() >= reassembly.SlowAfter
}

// handlerIsBehindLocked reports whether finished messages have piled up in front of the handler.
func (c *Conn) handlerIsBehindLocked() bool {
	return c.inbox.assembledBytes >= int64(c.settings.HighWater)
}

// deliveryHasStoppedLocked reports whether the handler has no message, and may be given none.
func (c *Conn) deliveryHasStoppedLocked() bool {
	return !c.inbox.delivering && (c.inbox.paused || c.heldBackLocked())
}

// inboxHasSpaceLocked reports whether one more message may arrive while the handler is behind. The
// finished messages that wait for the handler may add up to the larger of two amounts: the size of
// the arriving message, and HighWater plus a window of frames.
func (c *Conn) inboxHasSpaceLocked() bool {
	limit := max(c.session.Total(), c.settings.HighWater+c.windowBytes())
	return c.inbox.assembledBytes <= int64(limit)
}

// repliesAreStuckLocked reports whether the handler is held back by replies that did not move
// between the last two sweeps. The peer may be in the same state. If both sides then waited for
// their handlers before taking the other's message, they would deadlock.
func (c *Conn) repliesAreStuckLocked() bool { return c.heldBackLocked() && c.clocks.SendsAreStalled() }

// isAssembling reports whether a long message of the peer's is unfinished, or has yet to be
// handled.
func (c *Conn) isAssembling() bool {
	return c.session.Missing() > 0 || c.session.Withholding() || c.partial.Busy()
}

// settleAssemblyLocked decides how much more of its long messages the peer may send.
func (c *Conn) settleAssemblyLocked() {
	if !c.isAssembling() {
		return
	}
	message := &c.partial
	c.reactor.Reassembly.Handled(&message.Account, c.inbox.assembledBytes)
	c.findMemoryLocked()
	switch {
	case c.awaitsPlacementLocked():
		// Whatever came now would have to be copied a second time.
	case message.HasTurn():
		c.session.Allow(message.Allowance())
	case message.Moved():
		c.session.Allow(c.session.Missing() + message.Advance())
	case !c.session.Large() && !c.handlerIsBehindLocked():
		// No message is unfinished, or only one that is too short to need a turn.
		c.session.Allow(message.Advance())
	}
	c.settleLedgerLocked()
}

// settleLedgerLocked must follow any change to the connection's account in the budget, since that
// may start another connection's turn.
func (c *Conn) settleLedgerLocked() {
	c.session.SetWaiting(c.partial.Waiting())
	ledger := &c.reactor.Reassembly
	if ledger.Settle() {
		c.reactor.Post(ledger.Notify)
	}
}

// sweepAssemblyLocked keeps a peer that is slow inside a message, or a slow handler, from holding
// memory that other connections need. It returns an error if the connection must end for that.
func (c *Conn) sweepAssemblyLocked(elapsed time.Duration) error {
	message := &c.partial
	if !message.Busy() && !message.Sharing() && c.placement.pending == 0 {
		return nil
	}
	defer c.settleLedgerLocked()
	if err := c.judgePaceLocked(elapsed); err != nil {
		return err
	}
	if c.session.Missing() == 0 && message.Advance() == 0 {
		c.session.TakeBackRoom()
	}
	// The handler's or the peer's state may have changed without causing a flush.
	c.settleAssemblyLocked()
	if c.session.ControlDue() {
		c.scheduleFlushLocked()
	}
	return nil
}

// judgePaceLocked has the budget judge how fast the peer sends, and carries out its verdict.
func (c *Conn) judgePaceLocked(elapsed time.Duration) error {
	ledger := &c.reactor.Reassembly
	maySend := c.bytesPeerMaySendLocked()
	// While this side has no receives posted, the peer cannot send and is not to blame.
	waitsForPeer := (maySend > 0 || c.peerIsSilentLocked()) && !c.link.RanDry()
	switch ledger.Tick(&c.partial.Account, elapsed, waitsForPeer) {
	case reassembly.Keep:
	case reassembly.Park:
		// The peer may start a frame anywhere within its room, so up to one frame more can arrive.
		if err := ledger.Park(&c.partial, maySend+c.spec.RecvSize); err != nil {
			return cannotAssemble(err)
		}
	case reassembly.Evict:
		return fmt.Errorf("%w: the peer left a message %d bytes short, and sent next to none of it for %v "+
			"while others needed the memory (loop.Config.ReassemblyLimit)",
			ErrStalled, c.session.Missing(), reassembly.StuckAfter)
	}
	return nil
}
