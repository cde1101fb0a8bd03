package qpactor

import (
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file is the reactor's visit to a connection that has queued work for it. That visit is
// called a flush, and has nothing to do with the public Flush. It moves work from the outbox into
// the device's batch, and acts on a close or an abort.

const (
	// An outbox that has had more entries than this is worth shrinking when it falls idle.
	longOutbox = 8
	// A longer message than this never bypasses the outbox, since a bypass copies the message under
	// the lock.
	largestDirectCopy = 8 << 10
)

// progress is what came of trying to post an entry's next request.
type progress uint8

const (
	mustWait progress = iota
	postedSome
	postedAll
)

// Flush does the work that other goroutines, and earlier callbacks, have left for the reactor.
func (v *connEvents) Flush() {
	c := (*Conn)(v)
	c.actor.Lock()
	c.repostSpentLocked()
	c.flushDue = false
	if c.life.IsWorking() && !c.outbox.awaitsDialler {
		c.flushLocked()
	}
	needsReview := c.reviewDue || c.life.Intent() != lifecycle.Stay
	c.reviewDue = false
	c.actor.Unlock()
	if needsReview {
		c.review()
	}
}

// flushLocked posts all that can be posted, and arranges for another flush if anything is left.
func (c *Conn) flushLocked() {
	outbox := &c.outbox
	wasHeldBack := c.heldBackLocked()
	if outbox.entries.Len() > longOutbox && !outbox.hasGrown {
		outbox.hasGrown = true
		c.reviewDue = true
	}
	// If not even an empty message may bypass the outbox, the bypass has yet to be allowed.
	if !c.room.MayBypass(0) {
		c.allowBypassLocked()
	}

	if c.managed {
		c.settleCreditsLocked()
	}
	c.postOutboxLocked()
	outbox.isWaiting = outbox.entries.Len() > 0 || c.life.Intent() != lifecycle.Stay
	if c.managed {
		if wasHeldBack && !c.heldBackLocked() {
			// The handler can take messages again, so the peer's large message may ask for memory.
			c.settleAssemblyLocked()
		}
		c.postControlLocked()
	}
	// Only a completion makes room, or shows that a control frame has arrived.
	endsWithControlFrame := outbox.lastData != c.link.Sends()
	if outbox.isWaiting || endsWithControlFrame {
		c.link.SignalLast()
	}

	c.offerRoomLocked()
	isStillHeldBack := wasHeldBack && c.heldBackLocked()
	if isStillHeldBack || (outbox.isWaiting && c.link.BufferError() != nil) {
		// StallTimeout applies from now on.
		c.reviewDue = true
	}
	if (wasHeldBack && c.deliverableLocked()) || c.room.WritableIsDue() {
		c.actor.WakeInPass()
	}
}

// allowBypassLocked lets short messages bypass the outbox, now that the QP takes sends.
func (c *Conn) allowBypassLocked() {
	largest := min(c.outbox.largestMessage, largestDirectCopy)
	if c.managed {
		largest = min(largest, c.session.FrameSize())
	}
	c.room.AllowBypass(largest)
}

// settleCreditsLocked counts the credits that the peer is owed. They normally go back in the header
// of the next data frame. If there may be no such frame soon, or a signal is waiting, it posts a
// control frame first, so that a full outbox cannot starve control frames.
func (c *Conn) settleCreditsLocked() {
	c.session.Consumed(int(c.inbox.spentCredits))
	c.inbox.spentCredits = 0
	c.settleAssemblyLocked()
	if c.outbox.entries.Len() == 0 {
		return
	}
	if c.session.Signalling() || c.session.Credits() == 0 || c.outbox.first().op != nil {
		c.postControlLocked()
	}
}

// postOutboxLocked posts entries in their order, until none is left or one must wait.
func (c *Conn) postOutboxLocked() {
	outbox := &c.outbox
	for outbox.entries.Len() > 0 && c.link.HasRoom() {
		entry := outbox.first()
		isData := entry.isData()
		result := c.postEntryLocked(entry)
		if result == mustWait {
			break
		}
		if result == postedAll {
			if entry.op == nil {
				c.room.Refund(entry.claim)
			}
			outbox.entries.Drop()
		}
		if isData {
			outbox.lastData = c.link.Sends()
		}
		if !outbox.readIsNext() {
			c.link.EndReads()
		}
	}
	c.link.EndReads()
}

// postEntryLocked posts the next request of the outbox's first entry.
func (c *Conn) postEntryLocked(entry *outboxEntry) progress {
	c.outbox.lastWasBatched = entry.claim.Packed > 0 || c.link.HasStagedSends()
	c.outbox.lastWasLongRun = entry.streamWrites > longestShortRun
	size := int(entry.claim.Size)
	switch {
	case entry.op != nil:
		return c.postOperationLocked(entry.op)
	case entry.pack != nil:
		return c.postPackLocked(entry)
	case entry.indirect || (c.managed && size > c.session.FrameSize()):
		return c.postFrameLocked(entry)
	}
	if !c.postCopyLocked(entry.small[:size]) {
		return mustWait
	}
	return postedAll
}

// postControlLocked posts a control frame, if the session has one to send.
func (c *Conn) postControlLocked() {
	intent := c.life.Intent()
	if intent != lifecycle.Stay && c.outbox.entries.Len() == 0 && c.outbox.reads == 0 {
		// Everything has been posted and every READ is answered, so this side's end can follow.
		c.session.End(intent == lifecycle.Close)
	}
	c.session.SetHeldBack(c.heldBackLocked())
	if !c.session.ControlDue() {
		return
	}
	header := c.addEmptyFrame()
	if header == nil {
		c.outbox.isWaiting = true
		return
	}
	c.session.StampControl(header)
}

// review stops a connection that was aborted or whose close is complete. For any other connection,
// it has the sweep keep the timeouts that now apply.
func (c *Conn) review() {
	c.actor.Lock()
	if c.closeIsCompleteLocked() {
		c.life.EndWell()
	}
	mustStop := c.life.MustStop()
	limit := c.shortestLimitLocked()
	c.actor.Unlock()
	if mustStop {
		c.stop(nil)
	} else {
		c.reactor.SweepWithin(&c.sweep, limit)
	}
}
