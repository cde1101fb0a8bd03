package qpactor

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/reassembly"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

// placement is OnLargeMessage's choice of where a message goes. Until it has chosen, what
// comes is assembled in pooled memory, and the peer gets no more credits unless the connection's replies are stuck.
type placement struct {
	// pending counts the messages that it has yet to be asked about.
	pending int32
	// place is held for the next assembled message, and moveDue is set if the reactor has yet to continue there.
	place   Buffer
	moveDue bool
}

// assembleLocked takes a frame of a longer message. Reactor only.
func (c *Conn) assembleLocked(part managed.Meaning, payload []byte, a *arrival) {
	if c.intent == intentAbort {
		return
	}
	ledger := &c.reactor.Reassembly
	if part == managed.First {
		c.beginAssemblyLocked(payload)
	}
	// A turn that comes before the frame is copied saves copying it again.
	c.findRoomLocked()
	if err := ledger.Add(&c.partial, payload); err != nil {
		c.abortLocked(cannotAssemble(err))
		return
	}
	c.signs.active, c.signs.assembled = true, true
	if part == managed.Last {
		buf, size := ledger.End(&c.partial)
		a.kind, a.buf, a.size = arrivedAssembled, buf, uint32(size)
		c.inbox.assembled += int64(size)
		c.arriveLocked(a)
		c.settleLedgerLocked()
	}
}

func cannotAssemble(err error) error {
	return fmt.Errorf("assemble a message: %w; raise vm.max_map_count or the address-space limit, or lower loop.Config.ReassemblyLimit", err)
}

func (c *Conn) beginAssemblyLocked(first []byte) {
	total := c.session.Total()
	c.reactor.Reassembly.Begin(&c.partial, total)
	if c.session.Large() {
		// A mark is renewed when half of it is used, and a whole window should still be left then.
		c.reactor.Reassembly.RenewAdvance(&c.partial.Account, 2*c.windowBytes())
	}
	c.scheduleReviewLocked()
	if c.settings.OnLargeMessage != nil {
		c.placement.pending++
		c.arriveLocked(&arrival{kind: arrivedFirstPart, buf: bufpool.Copy(first), size: uint32(len(first)), immediate: uint32(total)})
	}
}

// windowBytes returns what a whole window of frames holds, up to an amount that a mark can always express.
func (c *Conn) windowBytes() int {
	return int(min(int64(c.depths.window)*int64(c.spec.RecvSize), 128<<20))
}

// expectedLocked returns how much of the unfinished message the peer is free to send.
func (c *Conn) expectedLocked() int { return c.session.Expected(c.spec.RecvSize) }

// peerIsSilentLocked reports whether the peer is late in answering a ping.
func (c *Conn) peerIsSilentLocked() bool { return c.session.Unanswered() >= reassembly.SlowAfter }

// handlerIsBehindLocked reports whether finished messages have piled up in front of the handler.
func (c *Conn) handlerIsBehindLocked() bool { return c.inbox.assembled >= int64(c.room.highWater) }

// deliveryHasStoppedLocked reports whether the handler has no message, and may be given none.
func (c *Conn) deliveryHasStoppedLocked() bool {
	return !c.inbox.delivering && (c.inbox.paused || c.heldBackLocked())
}

// inboxHasSpaceLocked reports whether one more message may arrive while the handler is behind: what waits
// for it is no more than a message of that size, or than a window of frames beyond the high-water mark.
func (c *Conn) inboxHasSpaceLocked() bool {
	return c.inbox.assembled <= int64(max(c.session.Total(), c.room.highWater+c.windowBytes()))
}

// repliesAreStuckLocked reports whether the handler is held back by replies that did not move between two sweeps. The
// peer may be in the same state, so waiting for the handler before taking its message could be a deadlock. Reactor only.
func (c *Conn) repliesAreStuckLocked() bool { return c.heldBackLocked() && c.clocks.stalled > 0 }

// awaitsPlaceLocked reports whether the peer must wait for OnLargeMessage. Reactor only.
func (c *Conn) awaitsPlaceLocked() bool { return c.placement.pending > 0 && !c.repliesAreStuckLocked() }

// findRoomLocked moves the unfinished message to the place that was chosen for it, or else sees to its turn. Reactor only.
func (c *Conn) findRoomLocked() {
	m, ledger := &c.partial, &c.reactor.Reassembly
	if c.placement.moveDue {
		c.placement.moveDue = false
		ledger.Move(m, c.placement.place.bytes())
	}
	ledger.SetHeldBack(&m.Account, c.deliveryHasStoppedLocked())
	needsTurn := c.session.Large() && !m.HasTurn() && !m.Moved()
	switch {
	case !needsTurn:
	case c.peerIsSilentLocked():
		// Its turn would go unused while others wait.
		ledger.LeaveLine(&m.Account)
	case c.mayJoinLineLocked():
		ledger.Ask(&m.Account, (*connEvents)(c))
	case c.mayStartEarlyLocked():
		ledger.TakeIfAmple(&m.Account)
	}
}

// mayJoinLineLocked reports whether the large message lacks nothing but a turn, so that others may have to wait behind it.
func (c *Conn) mayJoinLineLocked() bool {
	switch {
	case c.expectedLocked() > 0:
		// The peer has yet to use what it was allowed.
		return false
	case c.awaitsPlaceLocked():
		// A message with a place of its own needs no turn.
		return false
	case c.partial.Parked():
		// It holds memory already, which only its end gives back.
		return true
	case c.inbox.paused:
		return false
	case c.handlerIsBehindLocked():
		return c.repliesAreStuckLocked() && c.inboxHasSpaceLocked()
	}
	return true
}

// mayStartEarlyLocked reports whether a large message that may not join the line may have room that nobody else wants.
// That keeps a stream moving: the next message begins before its sender has to stop, and while the handler has the last.
func (c *Conn) mayStartEarlyLocked() bool {
	switch {
	case c.partial.Parked():
		// Slow senders get their turns only in their own lanes.
		return false
	case !c.session.Started() && c.expectedLocked() > 0:
		// So far it is little more than a claim.
		return false
	case c.inbox.paused && c.handlerIsBehindLocked():
		return false
	}
	return c.inboxHasSpaceLocked()
}

// isAssembling reports whether a long message of the peer's is unfinished or unhandled. Reactor only.
func (c *Conn) isAssembling() bool {
	return c.session.Missing() > 0 || c.session.Withholding() || c.partial.Busy()
}

// settleAssemblyLocked decides how much more of its long messages the peer may send. Reactor only.
func (c *Conn) settleAssemblyLocked() {
	if !c.isAssembling() {
		return
	}
	s, m := &c.session, &c.partial
	c.reactor.Reassembly.Handled(&m.Account, c.inbox.assembled)
	c.findRoomLocked()
	switch {
	case c.awaitsPlaceLocked():
		// What came now would have to be copied again.
	case m.HasTurn():
		s.Allow(m.Allowance())
	case m.Moved():
		s.Allow(s.Missing() + m.Advance())
	case !s.Large() && !c.handlerIsBehindLocked():
		// No message is unfinished, or only one that needs no turn.
		s.Allow(m.Advance())
	}
	c.settleLedgerLocked()
}

// settleLedgerLocked follows any change to the connection's account. Reactor only.
func (c *Conn) settleLedgerLocked() {
	c.session.SetWaiting(c.partial.Waiting())
	if ledger := &c.reactor.Reassembly; ledger.Settle() {
		c.reactor.Post(ledger.Notify)
	}
}

// checkPaceLocked keeps a peer that dawdles inside a message, or a handler that does, from holding up other connections. Reactor only.
func (c *Conn) checkPaceLocked(elapsed time.Duration) error {
	m, ledger := &c.partial, &c.reactor.Reassembly
	if !m.Busy() && !m.Sharing() && c.placement.pending == 0 {
		return nil
	}
	defer c.settleLedgerLocked()
	expected := c.expectedLocked()
	// While our receives have run out, the peer cannot send.
	peerOwes := (expected > 0 || c.peerIsSilentLocked()) && !c.link.RanDry()
	switch ledger.Tick(&m.Account, elapsed, peerOwes) {
	case reassembly.Keep:
	case reassembly.Park:
		// The last frame that starts before the mark ends beyond it.
		if err := ledger.Park(m, expected+c.spec.RecvSize); err != nil {
			return cannotAssemble(err)
		}
	case reassembly.Evict:
		return fmt.Errorf("%w: the peer left a message %d bytes short, and sent next to none of it for %v while others "+
			"needed the memory (loop.Config.ReassemblyLimit)", ErrStalled, c.session.Missing(), reassembly.StuckAfter)
	}
	if c.session.Missing() == 0 && m.Advance() == 0 {
		c.session.TakeBackRoom()
	}
	// A change of the handler's or the peer's state need not bring a flush.
	c.settleAssemblyLocked()
	if c.session.ControlDue() {
		c.scheduleFlushLocked()
	}
	return nil
}

func (c *Conn) askPlaceLocked(a *arrival) {
	p, size := &c.placement, int(a.immediate)
	if c.intent == intentAbort {
		return
	}
	c.actor.BeginCallback()
	place := c.settings.OnLargeMessage(c, size, a.buf.Payload(int(a.size)))
	c.actor.EndCallback()
	p.pending--
	if place.isZero() {
		return
	}
	err := place.checkWritable()
	if place.Len() < size {
		err = fmt.Errorf("it has %d bytes, and the message %d", place.Len(), size)
	}
	if err != nil || !place.hold() {
		c.abortLocked(fmt.Errorf("the buffer from OnLargeMessage is of no use: %w", cmp.Or(err, ErrReleased)))
		return
	}
	// A later message would be pending, so an unfinished one is this one.
	p.place, p.moveDue = place.Slice(0, size), p.pending == 0 && c.session.Missing() > 0 && c.stage == stageOpen
}

// bytesOfLocked returns the bytes of the assembled message that is being delivered.
func (c *Conn) bytesOfLocked(a *arrival) []byte {
	if c.placement.place.Len() == 0 {
		return a.buf.Payload(int(a.size))
	}
	place := c.placement.place
	c.placement.place, c.inbox.retained = Buffer{}, place.holder()
	if a.buf != nil {
		// It had all arrived before its place was chosen.
		c.unlocked(func() { copy(place.bytes(), a.buf.Payload(int(a.size))) })
	}
	return place.bytes()
}
