package qpactor

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

const (
	// Queues that have been idle this long give their memory back.
	trimAfter = time.Second
	// A peer that keeps sending can draw a close out to this many times CloseTimeout.
	longestClose = 10
)

// clocks is how long a connection has been in each state that has a limit. It
// belongs to the reactor, whose sweep turns the flags into time.
type clocks struct {
	// active is set by a message either way, progressed by a send's completion, and assembling by part of a message.
	active, progressed, assembling bool
	enrolled, bloated, pinged      bool

	silent, idle, stalled, unfinished time.Duration
	closing, lingering                time.Duration
	lastData                          uint32
}

// shortestLimit returns the shortest limit that now applies, or 0. The lock must be held.
func (c *Conn) shortestLimit() (shortest time.Duration) {
	keep := func(applies bool, limit time.Duration) {
		if applies && limit > 0 && (shortest == 0 || limit < shortest) {
			shortest = limit
		}
	}
	if c.phase != running {
		return 0
	}
	keep(true, c.set.PeerTimeout)
	keep(!c.life.leaving, c.set.IdleTimeout)
	keep(c.held() || c.flow.partial.Missing() > 0 || c.link.Shortage() != nil, c.set.StallTimeout)
	keep(c.life.leaving, c.set.CloseTimeout)
	keep(c.clock.bloated, time.Minute)
	return shortest
}

func (c *Conn) keepLimit(limit time.Duration) {
	if limit == 0 {
		return
	}
	if c.clock.enrolled {
		c.r.SweepFor(limit)
		return
	}
	c.clock.enrolled = true
	c.r.Enrol((*connReactor)(c), limit)
}

// count adds elapsed to *waited while a state lasts, and resets it otherwise.
func count(waited *time.Duration, lasts bool, elapsed time.Duration) time.Duration {
	if *waited += elapsed; !lasts {
		*waited = 0
	}
	return *waited
}

func (v *connReactor) Sweep(elapsed time.Duration) time.Duration {
	c := (*Conn)(v)
	var cause error
	var over bool
	c.box.Lock()
	if c.phase == running {
		over, cause = c.checkLimits(elapsed)
	}
	limit := c.shortestLimit()
	c.box.Unlock()
	if over {
		c.stop(cause)
		limit = 0
	}
	if limit == 0 {
		c.clock = clocks{}
	}
	return limit
}

func (c *Conn) checkLimits(elapsed time.Duration) (over bool, cause error) {
	t, f := &c.clock, &c.flow
	// Pings complete too, so only a completion while the user's requests move is progress.
	moved := t.lastData != c.out.lastData || t.progressed && !c.link.Confirmed(c.out.lastData)
	active, assembling := t.active || moved, t.assembling
	t.active, t.progressed, t.assembling, t.lastData = false, false, false, c.out.lastData

	if c.managed && c.peerIsDead(elapsed) {
		return true, fmt.Errorf("%w: nothing heard for %v (Config.PeerTimeout), though it was pinged; "+
			"is its process stopped, or the link down?", ErrPeerDead, c.set.PeerTimeout)
	}
	shortage := c.link.Shortage()
	if reactor.Reached(count(&t.stalled, !moved && (c.held() || shortage != nil), elapsed), c.set.StallTimeout) {
		if shortage != nil {
			return true, fmt.Errorf("%w for %v (Config.StallTimeout): %w", ErrStalled, c.set.StallTimeout, shortage)
		}
		return true, fmt.Errorf("%w: the peer took none of %d bytes of replies for %v (Config.StallTimeout); "+
			"is it reading, or do both ends only reply?", ErrStalled, c.out.replies, c.set.StallTimeout)
	}
	peersTurn := f.partial.Missing() > 0 && f.granted > 0 && !c.link.RanDry()
	if reactor.Reached(count(&t.unfinished, peersTurn && !assembling, elapsed), c.set.StallTimeout) {
		return true, fmt.Errorf("%w: the peer left a message %d bytes short for %v (Config.StallTimeout)",
			ErrStalled, f.partial.Missing(), c.set.StallTimeout)
	}
	idle := count(&t.idle, !active, elapsed)
	if limit := c.set.IdleTimeout; limit > 0 && idle >= limit && !c.life.leaving {
		c.life.cause = cmp.Or(c.life.cause, fmt.Errorf("%w for %v (Config.IdleTimeout)", ErrIdle, limit))
		c.closeLocked(true)
	}
	if idle >= trimAfter {
		c.trim()
	}
	if !c.life.leaving {
		return false, nil
	}
	return c.checkClose(elapsed, moved, active)
}

func (c *Conn) peerIsDead(elapsed time.Duration) bool {
	t, f := &c.clock, &c.flow
	if f.heard {
		f.heard, f.everHeard, t.pinged, t.silent = false, true, false, 0
		return false
	}
	// While our receives have run out, the peer cannot be heard.
	if !c.link.RanDry() {
		t.silent += elapsed
	}
	if c.set.PeerTimeout > 0 && t.silent >= c.set.PeerTimeout/3 && !t.pinged {
		t.pinged = true
		f.signals |= wire.Ping
		c.touch()
	}
	return reactor.Reached(t.silent, c.set.PeerTimeout)
}

func (c *Conn) checkClose(elapsed time.Duration, moved, active bool) (over bool, cause error) {
	t, limit := &c.clock, c.set.CloseTimeout
	quiet, lingering := count(&t.closing, !active, elapsed), count(&t.lingering, !moved, elapsed)
	if !reactor.Reached(quiet, limit) && !reactor.Reached(lingering/longestClose, limit) {
		return false, nil
	}
	if c.flow.endSeen {
		// The peer has all that was sent. Only its own close is missing.
		c.life.settled = true
		return true, nil
	}
	return true, fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), and the peer has not confirmed "+
		"all that was sent (%d entries are still queued)", ErrStalled, limit, c.out.items.Len())
}

func (c *Conn) trim() {
	c.clock.bloated = false
	c.shrinkQueues()
	c.box.Trim()
	c.link.Trim()
}
