package qpactor

import (
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// handshakeLinger is how long an abandoned handshake's id waits for an answer that is already on its way.
const handshakeLinger = 50 * time.Millisecond

func (c *Conn) disconnected(detail error) {
	c.life.lastWord = detail
	c.life.disconnected, c.life.peerLeft = true, c.phase < draining
	c.stop(nil)
}

func (c *Conn) deviceRemoved() {
	c.box.Lock()
	d := c.device
	c.box.Unlock()
	c.stop(fmt.Errorf("%v: %w", c.id.Device(), cmevents.ErrDeviceRemoved))
	if d != nil {
		d.Removed()
	}
}

// stop begins the teardown. Messages that have arrived are still delivered.
func (c *Conn) stop(cause error) {
	c.box.Lock()
	// Once each side has confirmed the other's end, a last frame whose acknowledgement is lost is no failure.
	confirmed := c.flow.peerEnded && c.flow.endSeen
	if c.life.cause == nil && !c.life.settled && !confirmed && c.phase < destroyed {
		c.life.cause = cause
	}
	first := c.phase < draining
	if first {
		c.phase = draining
		if c.life.cause == nil && !c.life.opened && c.life.listener == nil {
			c.life.cause = fmt.Errorf("%w during the handshake", ErrReset)
		}
		c.refuseSends()
		c.wakeIfDue()
	}
	c.box.Unlock()
	if first {
		c.endHandshake()
		if c.life.opened && !c.life.established && !c.life.disconnected && !c.life.refused && !c.device.IsIWARP() {
			c.awaitEstablished()
		}
	}
	if c.life.busy == 0 && !c.life.tearingDown {
		c.life.tearingDown = true
		c.tearDown()
	}
}

// awaitEstablished holds the teardown of a connection that data opened until the
// CM has caught up. Before that a disconnect sends nothing, and one right behind
// a notify leaves Linux repeating the acceptance, and the id's destroy blocked, for a minute.
func (c *Conn) awaitEstablished() {
	c.life.busy++
	notify := c.r.After(reactor.DisconnectWait/2, c.confirm)
	c.awaitCM(func() {
		notify.Stop()
		c.stepDone(nil)
	})
}

// awaitCM runs then after the CM's next word on the connection's state, or after a second without one.
func (c *Conn) awaitCM(then func()) {
	var limit *time.Timer
	waiting := true
	resume := func() {
		if waiting {
			waiting, c.life.onCMWord = false, nil
			limit.Stop()
			then()
		}
	}
	c.life.onCMWord, limit = resume, c.r.After(reactor.DisconnectWait, resume)
}

func (c *Conn) tearDown() {
	var refusal []byte
	c.box.Lock()
	// With no cause so far, the CM's word may bring one.
	graceful, lastWordIsDue := c.life.settled, c.life.settled || c.life.cause == nil && c.life.established
	if c.life.unanswered {
		refusal = c.set.refusal(c.finalCause(), c.life.reply)
		c.r.Counters.Refused.Add(1)
	}
	c.box.Unlock()
	if c.link != nil {
		c.link.Stop()
	}
	reject := c.life.unanswered
	connected := c.life.established || c.life.opened || c.life.disconnected

	c.r.Lanes.Teardown.Go(func() {
		// Each of these fails only if the peer or the device has already gone.
		if reject {
			_ = c.id.Reject(refusal)
		}
		if c.link == nil {
			c.r.CloseID(c.id)
			c.r.Post(c.finish)
			return
		}
		// On iWARP the error state itself drops the connection, and unlike a disconnect never waits for the peer.
		if !connected || !graceful && c.device.IsIWARP() || c.id.Disconnect() != nil {
			_ = c.link.QP.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState)
		}
		c.r.Post(func() {
			if lastWordIsDue && !c.life.disconnected {
				c.awaitCM(func() { c.drain(true) })
			} else {
				c.drain(connected)
			}
		})
	})
}

func (c *Conn) drain(connected bool) {
	switch {
	case c.device.IsIWARP() && !connected:
		// Kernel iWARP waits here for the handshake to time out.
		c.link.Drain(func() { c.connectLane().Go(func() { c.r.CloseID(c.id) }) }, c.finish)
	case c.device.IsIWARP() || c.life.disconnected || c.life.refused || !c.life.asked:
		c.link.Drain(func() { c.r.CloseID(c.id) }, c.finish)
	default:
		c.link.Drain(func() {}, func() {
			limit := handshakeLinger
			if c.life.established && !connected {
				// The handshake finished during the drain.
				c.r.Lanes.Teardown.Go(func() { _ = c.id.Disconnect() })
			}
			if connected || c.life.established {
				limit = reactor.DisconnectWait
			}
			if c.life.disconnected || c.life.refused || c.device.Err() != nil {
				limit = 0
			}
			c.r.Linger(c.id, limit)
			c.finish()
		})
	}
}

// finalCause is why the connection ended, judged from all that its teardown brought in. The lock must be held.
func (c *Conn) finalCause() error {
	switch {
	case c.life.cause != nil || c.life.settled:
		return c.life.cause
	case !c.life.opened:
		return fmt.Errorf("%w before the connection opened", ErrReset)
	}
	lost := c.out.items.Len() > 0 || !c.link.Confirmed(c.out.lastData)
	switch {
	case c.managed && c.flow.peerEnded && (c.flow.endSeen || c.flow.peerLeaving && !lost):
		return nil
	case !c.life.peerLeft && !c.device.IsIWARP():
		// Here a peer's disconnect flushes nothing, so the QP stopped by itself. Soft-RoCE's does when it cannot transmit.
		return fmt.Errorf("%w: the QP on %v stopped without giving a reason; is the link down, or dropping packets?",
			ErrPeerDead, c.device.Verbs)
	case c.life.lastWord != nil:
		return fmt.Errorf("%w: %w", ErrReset, c.life.lastWord)
	case c.managed && !c.flow.peerEnded:
		return fmt.Errorf("%w, which aborted or crashed without closing", ErrReset)
	case !c.managed && !c.device.Can(provider.CapWaitsForReceive) && c.link.NoReceiveWasLeft():
		return protocolErrorf("receive overrun: the peer sent more than Config.RecvDepth (%d) messages ahead of the handler, "+
			"which ends an iWARP connection; raise it, or use the managed protocol", c.shape.window)
	case c.managed || lost:
		return fmt.Errorf("%w, which left before it had confirmed all that was sent", ErrReset)
	}
	return nil
}

// finish runs once the QP and the id are gone, and with them the device's hold on any buffer.
func (c *Conn) finish() {
	c.box.Lock()
	c.life.cause = c.finalCause()
	failure := &closedError{c.life.cause}
	if c.life.cause != nil {
		c.out.refusal = c.errorOf(refusedOp, failure)
	}
	midMessage, unsent := !c.flow.peerEnded && c.life.asked, c.out.takeAll()
	c.r.Reassembly.End(&c.flow.partial).Discard()
	c.box.Unlock()

	c.r.Reassembly.Notify()
	if c.link != nil {
		c.link.Reclaim(failure, midMessage)
	}
	for _, cargo := range unsent {
		cargo.Discard(failure)
	}
	if c.device != nil {
		c.device.Release()
	}

	c.box.Lock()
	defer c.box.Unlock()
	c.phase = destroyed
	if c.life.owesClose {
		c.releaseEarlyTasks()
	} else if c.life.listener == nil {
		// Nobody has seen a failed dial, so it needs no worker to end.
		c.box.Seal()
		c.life.over = true
		c.leave()
		return
	}
	c.box.Wake()
}

// sayGoodbye runs OnClose. It is called, and returns, with the lock held.
func (c *Conn) sayGoodbye() {
	c.life.over = true
	c.timers.StopAll()
	cause, owed := c.life.cause, c.life.owesClose
	c.box.Unlock()
	func() {
		defer c.leave()
		if !owed {
			return
		}
		ending := endingOf(cause)
		c.r.Counters.Closed[ending].Add(1)
		c.logEnd(ending, cause)
		if cause != nil {
			cause = c.errorOf("connection with", cause)
		}
		if c.set.OnClose != nil {
			c.set.OnClose(c, cause)
		}
	}()
	c.box.Lock()
}

func (c *Conn) leave() {
	if ln := c.life.listener; ln != nil {
		if !c.life.opened {
			ln.halfOpen.Add(-1)
		}
		ln.conns.Add(-1)
	}
	c.r.Counters.Conns.Add(-1)
	c.r.Leave((*connMember)(c))
}

func (c *Conn) logEnd(ending reactor.Ending, cause error) {
	level := zap.WarnLevel
	switch ending {
	case reactor.EndClean, reactor.EndIdle:
		level = zap.DebugLevel
	case reactor.EndAborted, reactor.EndReset:
		level = zap.InfoLevel
	default:
	}
	if entry := c.r.Log.Check(level, "connection closed"); entry != nil {
		entry.Write(c.logFields(zap.Error(cause))...)
	}
}
