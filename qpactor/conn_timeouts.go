package qpactor

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/reassembly"
)

// All of this file runs on the reactor, whose sweep turns signs of life into time.

const (
	// Queues that have been idle this long give their memory back.
	trimAfter = time.Second
	// A peer that keeps sending can draw a close out to this many times CloseTimeout.
	longestClose = 10
)

// signs is what the message path notes.
type signs struct {
	// The sweep clears these three. active is set by a message either way,
	// completed by a send's completion, and assembled by part of a message.
	active, completed, assembled bool
	// bloated is set while the send queue has memory to give back.
	bloated bool
	// heardOnce is set by the first receive, and receivesAreUsual too unless each must be shown to the handler.
	heardOnce, receivesAreUsual bool
	// sendMetReset is set once a request has failed because the peer had reset the connection.
	sendMetReset bool
}

// clocks is how long a connection has been in each state that has a limit.
type clocks struct {
	idle, stalled, unfinished time.Duration
	// closing counts from the last sign of either side, and lingering from this side's last progress.
	closing, lingering time.Duration
	// lastData is the outbox's at the last sweep.
	lastData uint32
	// aheadOfPing counts the link's requests that were posted before the ping, while pinged.
	aheadOfPing uint32
	pinged      bool
}

// shortestLimitLocked returns the shortest limit that now applies, or 0.
func (c *Conn) shortestLimitLocked() (shortest time.Duration) {
	keep := func(applies bool, limit time.Duration) {
		if applies && limit > 0 && (shortest == 0 || limit < shortest) {
			shortest = limit
		}
	}
	if c.stage != stageOpen {
		return 0
	}
	closing, assembling := c.intent >= intentClose, c.session.Missing() > 0
	keep(true, c.settings.PeerTimeout)
	keep(!closing, c.settings.IdleTimeout)
	keep(c.heldBackLocked() || assembling || c.link.Shortage() != nil, c.settings.StallTimeout)
	keep(c.partial.Busy() || c.placement.pending > 0, reassembly.StuckAfter)
	keep(closing, c.settings.CloseTimeout)
	keep(c.signs.bloated || c.partial.Sharing(), time.Minute)
	return shortest
}

// count adds elapsed to *waited while a state lasts, and resets it otherwise.
func count(waited *time.Duration, lasts bool, elapsed time.Duration) time.Duration {
	*waited += elapsed
	if !lasts {
		*waited = 0
	}
	return *waited
}

func (v *connEvents) Sweep(elapsed time.Duration) time.Duration {
	c := (*Conn)(v)
	var cause error
	c.actor.Lock()
	if c.stage == stageOpen && c.intent != intentAbort {
		cause = c.checkLimitsLocked(elapsed)
	} else {
		// A teardown can take long, and meanwhile nobody tells the budget what the handler has taken.
		c.reactor.Reassembly.Handled(&c.partial.Account, 0)
		c.settleLedgerLocked()
	}
	limit, endedWell := c.shortestLimitLocked(), c.life.endedWell
	c.actor.Unlock()
	if cause != nil || endedWell {
		c.fail(cause)
		limit = 0
	}
	if limit == 0 {
		c.clocks = clocks{lastData: c.clocks.lastData}
	}
	return limit
}

// checkLimitsLocked returns why the connection must end now, if it must.
func (c *Conn) checkLimitsLocked(elapsed time.Duration) error {
	t, was := &c.clocks, c.signs
	c.signs.active, c.signs.completed, c.signs.assembled = false, false, false
	// Pings complete too, so only a completion while the user's requests move is progress.
	moved := t.lastData != c.outbox.lastData || was.completed && !c.link.Confirmed(c.outbox.lastData)
	peerMoved := c.session.TakePeerTransferring()
	t.lastData = c.outbox.lastData
	// A message that waits for its turn, at either end, is making the progress that it can. So is a pack that the peer's handler works through.
	onlyPeerKnows := c.outbox.posted > 0 || c.session.MayHavePacksOut()
	moved = moved || onlyPeerKnows && peerMoved
	waiting := c.partial.Waiting()

	if err := cmp.Or(c.checkPaceLocked(elapsed), c.checkPeerLocked(elapsed, was), c.checkStallLocked(elapsed, moved || peerMoved)); err != nil {
		return err
	}
	idle := count(&t.idle, !was.active && !moved && !waiting, elapsed)
	if onlyPeerKnows {
		c.askPeerLocked(idle, c.settings.IdleTimeout)
	}
	if limit := c.settings.IdleTimeout; limit > 0 && idle >= limit && c.intent < intentClose {
		c.setCauseLocked(fmt.Errorf("%w for %v (Config.IdleTimeout)", ErrIdle, limit))
		c.askLocked(intentClose, nil)
	}
	if idle >= trimAfter {
		c.signs.bloated = false
		c.inbox.shrink()
		c.outbox.shrink()
		c.actor.Trim()
		c.link.Trim()
	}
	if c.intent < intentClose {
		return nil
	}
	return c.checkCloseLocked(elapsed, moved || waiting, was.active || peerMoved)
}

// checkPeerLocked looks for a managed peer that is silent, or that has stopped inside a message.
func (c *Conn) checkPeerLocked(elapsed time.Duration, was signs) error {
	if !c.managed {
		return nil
	}
	t, s := &c.clocks, &c.session
	// While our receives have run out, the peer cannot be heard.
	unheard := c.link.RanDry()
	unfinished := count(&t.unfinished, c.expectedLocked() > 0 && !unheard && !was.assembled, elapsed)
	if limit := c.settings.StallTimeout; reactor.Reached(unfinished, limit) {
		return fmt.Errorf("%w: the peer left a message %d bytes short for %v (Config.StallTimeout)", ErrStalled, s.Missing(), limit)
	}
	limit := c.settings.PeerTimeout
	if limit == 0 {
		return nil
	}
	// Nor can it answer a ping that still waits behind data, as long as that data moves.
	if unheard || t.pinged && was.completed && !c.link.Confirmed(t.aheadOfPing) {
		elapsed = 0
	}
	pingAfter := limit / 3
	if c.partial.Waiting() && c.reactor.Reassembly.TurnsGoUnused() {
		// Silent senders often come together, and would each waste a turn.
		pingAfter = min(pingAfter, reassembly.SlowAfter)
	}
	silence := s.Tick(elapsed, pingAfter)
	if silence.Pinged && !t.pinged {
		t.aheadOfPing = c.link.Sends()
		c.scheduleFlushLocked()
	}
	t.pinged = silence.Pinged
	if reactor.Reached(silence.Total, limit) && silence.Unanswered >= limit/3 {
		return fmt.Errorf("%w: nothing heard for %v (Config.PeerTimeout), though it was pinged; is its process stopped, or the link down?",
			ErrPeerDead, limit)
	}
	return nil
}

func (c *Conn) checkStallLocked(elapsed time.Duration, moved bool) error {
	shortage, limit := c.link.Shortage(), c.settings.StallTimeout
	switch {
	case !c.outwaitedLocked(count(&c.clocks.stalled, !moved && (c.heldBackLocked() || shortage != nil), elapsed), limit):
		return nil
	case shortage != nil:
		return fmt.Errorf("%w for %v (Config.StallTimeout): %w", ErrStalled, limit, shortage)
	}
	return fmt.Errorf("%w: the peer took none of %d bytes of replies for %v (Config.StallTimeout); "+
		"is it reading, or do both ends only reply?", ErrStalled, c.room.replies, limit)
}

func (c *Conn) checkCloseLocked(elapsed time.Duration, moved, peerMoved bool) error {
	t, limit := &c.clocks, c.settings.CloseTimeout
	quiet, lingering := count(&t.closing, !moved && !peerMoved, elapsed), count(&t.lingering, !moved, elapsed)
	if !c.outwaitedLocked(quiet, limit) && !reactor.Reached(lingering/longestClose, limit) {
		return nil
	}
	if c.session.Delivered() {
		// The peer has all that was sent. Only its own close is missing.
		c.life.endedWell = true
		return nil
	}
	return fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), and the peer has not confirmed "+
		"all that was sent (%d entries are still queued)", ErrStalled, limit, c.outbox.items.Len()+c.outbox.joined)
}

// outwaitedLocked reports whether a wait for the peer has reached its limit, and asks the peer before it does.
func (c *Conn) outwaitedLocked(waited, limit time.Duration) bool {
	c.askPeerLocked(waited, limit)
	return reactor.Reached(waited, limit)
}

// askPeerLocked pings the peer from a third of a limit on. The answer tells of progress that
// this side cannot see: the peer's READs and WRITEs, its handler's way through a pack, or a line in which this side's message waits.
func (c *Conn) askPeerLocked(waited, limit time.Duration) {
	if c.managed && limit > 0 && waited >= limit/3 {
		c.session.Ping()
		c.scheduleFlushLocked()
	}
}
