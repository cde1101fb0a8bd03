package qpactor

import (
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reassembly"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/timeouts"
)

// This file joins the rules of package timeouts to an open connection. The sweep, which is the
// reactor's periodic visit to each actor, calls this code. So the message path never reads a clock:
// it only sets the flags of activity.

// A connection that holds spare memory is swept as if it had a limit of this length, so that it
// gives the memory back even if it has no real limit.
const spareMemoryLimit = time.Minute

// activity is what has happened since the last sweep.
type activity struct {
	// message is set by a message in either direction.
	message bool
	// sendCompleted is set by the completion of any request, which may be a ping.
	sendCompleted bool
	// partOfMessage is set by a frame of a longer message.
	partOfMessage bool
}

// connClocks is a connection's timeouts, with what it takes to tell them of progress.
type connClocks struct {
	timeouts.Conn
	// lastData is what outbox.lastData was at the last sweep.
	lastData uint32
	// aheadOfKeepalive is the number of the last request that was posted before the keepalive.
	aheadOfKeepalive uint32
}

func (s *settings) limits() timeouts.Limits {
	return timeouts.Limits{Peer: s.PeerTimeout, Idle: s.IdleTimeout, Stall: s.StallTimeout, Close: s.CloseTimeout}
}

// Sweep keeps the connection's time limits. It returns the shortest one that still applies, or 0.
func (v *connEvents) Sweep(elapsed time.Duration) (limit time.Duration) {
	c := (*Conn)(v)
	var cause error
	c.actor.Lock()
	if c.life.IsWorking() {
		cause = c.sweepLocked(elapsed)
	} else {
		// A teardown can take long, and has no flushes that would release the memory of finished
		// messages. So the sweep releases all of it from the budget.
		c.reactor.Reassembly.Handled(&c.partial.Account, 0)
		c.settleLedgerLocked()
	}
	limit = c.shortestLimitLocked()
	endedWell := c.life.EndedWell()
	c.actor.Unlock()

	// A stalled close that giveUpCloseLocked has found harmless stops here too, with a nil cause.
	if cause != nil || endedWell {
		c.fail(cause)
		limit = 0
	}
	if limit == 0 {
		// The connection leaves the sweep, and its clocks must not go on from here if it returns.
		c.clocks.Conn = timeouts.Conn{}
	}
	return limit
}

// sweepLocked ticks the clocks and does what they ask. It returns an error if the connection must
// fail now.
func (c *Conn) sweepLocked(elapsed time.Duration) error {
	if err := c.sweepAssemblyLocked(elapsed); err != nil {
		return err
	}
	verdict := c.clocks.Tick(elapsed, c.settings.limits(), c.takeObservationLocked())
	if verdict.SendKeepalive {
		c.clocks.aheadOfKeepalive = c.link.Sends()
	}
	if c.managed && (verdict.SendKeepalive || verdict.AskForProgress) {
		c.session.Ping()
		c.scheduleFlushLocked()
	}
	if verdict.Trim {
		c.trimLocked()
	}
	return c.expireLocked(verdict.Expired)
}

// takeObservationLocked returns what has happened since the last sweep, and starts a new period.
func (c *Conn) takeObservationLocked() timeouts.Observation {
	// Pings complete too, so a completion is progress only while requests of the user's are out.
	completedData := c.activity.sendCompleted && !c.link.Confirmed(c.outbox.lastData)
	seen := timeouts.Observation{
		State:                 c.timeoutStateLocked(),
		MessageMoved:          c.activity.message,
		SendsMoved:            completedData || c.clocks.lastData != c.outbox.lastData,
		PeerReportedProgress:  c.session.TakePeerTransferring(),
		OnlyPeerSeesProgress:  c.outbox.posted > 0 || c.session.MayHavePacksOut(),
		PeerOwesBytes:         c.bytesPeerMaySendLocked() > 0 && !c.activity.partOfMessage,
		PeerWaitsForTurn:      c.partial.Waiting(),
		HeardPeer:             c.session.TakeHeard(),
		OutOfReceives:         c.link.RanDry(),
		KeepaliveIsBehindData: c.activity.sendCompleted && !c.link.Confirmed(c.clocks.aheadOfKeepalive),
	}
	if seen.PeerWaitsForTurn && c.reactor.Reassembly.TurnsGoUnused() {
		// Silent senders often come in numbers. Finding them early keeps each from wasting a turn.
		seen.PingWithin = reassembly.SlowAfter
	}
	c.activity = activity{}
	c.clocks.lastData = c.outbox.lastData
	return seen
}

func (c *Conn) timeoutStateLocked() timeouts.State {
	return timeouts.State{
		Closing:      c.life.Intent() >= lifecycle.Close,
		SendsBlocked: c.heldBackLocked() || c.link.BufferError() != nil,
		Assembling:   c.session.Missing() > 0,
	}
}

// shortestLimitLocked returns the shortest limit that applies now, or 0 if none does.
func (c *Conn) shortestLimitLocked() time.Duration {
	if !c.life.IsOpen() {
		return 0
	}
	limit := c.settings.limits().Shortest(c.timeoutStateLocked())
	if c.partial.Busy() || c.placement.pending > 0 {
		limit = timeouts.Shortest(limit, reassembly.StuckAfter)
	}
	if c.outbox.hasGrown || c.partial.Sharing() {
		limit = timeouts.Shortest(limit, spareMemoryLimit)
	}
	return limit
}

// trimLocked gives back the memory that a burst has left in the connection's queues.
func (c *Conn) trimLocked() {
	c.outbox.hasGrown = false
	c.inbox.shrink()
	c.outbox.shrink()
	c.actor.Trim()
	c.link.Trim()
}

// expireLocked acts on a limit that has run out. It returns an error if the connection must fail.
func (c *Conn) expireLocked(expired timeouts.Expiry) error {
	switch expired {
	case timeouts.None:
	case timeouts.Idle:
		c.closeIdleLocked(c.settings.IdleTimeout)
	case timeouts.MessageUnfinished:
		return fmt.Errorf("%w: the peer left a message %d bytes short for %v (Config.StallTimeout)",
			ErrStalled, c.session.Missing(), c.settings.StallTimeout)
	case timeouts.PeerSilent:
		return fmt.Errorf("%w: nothing heard for %v (Config.PeerTimeout), though it was pinged; "+
			"is its process stopped, or the link down?", ErrPeerDead, c.settings.PeerTimeout)
	case timeouts.SendsStalled:
		return c.stallErrorLocked()
	case timeouts.CloseStalled:
		return c.giveUpCloseLocked()
	}
	return nil
}

func (c *Conn) stallErrorLocked() error {
	limit := c.settings.StallTimeout
	if shortage := c.link.BufferError(); shortage != nil {
		return fmt.Errorf("%w for %v (Config.StallTimeout): %w", ErrStalled, limit, shortage)
	}
	return fmt.Errorf("%w: the peer took none of %d bytes of replies for %v (Config.StallTimeout); "+
		"is it reading, or do both ends only reply?", ErrStalled, c.room.Replies(), limit)
}

// giveUpCloseLocked ends a close that has stalled. That is no failure if the peer has confirmed all
// that was sent, since only the peer's own close is missing then.
func (c *Conn) giveUpCloseLocked() error {
	if c.session.Delivered() {
		c.life.EndWell()
		return nil
	}
	return fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), and the peer has not confirmed "+
		"all that was sent (%d entries are still queued)", ErrStalled, c.settings.CloseTimeout, c.outbox.queued())
}
