package qpactor

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// But for what may block, this file runs on the reactor. It takes a connection from stageStopping to stageDelivering.

// handshakeLinger is how long an abandoned handshake's id waits for an answer that is already on its way.
const handshakeLinger = 50 * time.Millisecond

// fail is stop for what the QP or the CM reports. Once each side has all of
// the other's data, a last frame whose acknowledgement is lost is no failure.
func (c *Conn) fail(cause error) {
	if c.life.opened && c.session.Complete() {
		cause = nil
	}
	c.stop(cause)
}

func (c *Conn) stopping() {
	if !c.life.opened && c.listener == nil {
		c.actor.Lock()
		c.setCauseLocked(fmt.Errorf("%w during the handshake", ErrReset))
		c.actor.Unlock()
	}
	c.handshake.alarm.stop()
}

func (c *Conn) continueTeardown() {
	h := &c.handshake
	switch c.stage {
	case stageStopping:
		if h.successor != nil {
			c.finish()
			return
		}
		if c.lacksOnlyAcks() {
			c.awaitAcks()
			return
		}
		if !c.life.opened || h.state != cmConnecting || c.device.Has(provider.QuirkConnectionIsQP) {
			c.disconnect()
			return
		}
		// Before ESTABLISHED a disconnect sends nothing, and one right behind a notify
		// leaves Linux repeating the acceptance, and the id's destroy blocked, for a minute.
		c.enter(stageAwaitingEstablished)
		h.alarm.set(c.reactor, reactor.DisconnectWait/2, func() {
			c.confirmHandshake()
			h.alarm.set(c.reactor, reactor.DisconnectWait/2, c.disconnect)
		})
	case stageAwaitingEstablished:
		if h.state != cmConnecting {
			c.disconnect()
		}
	case stageAwaitingAcks:
		if !c.lacksOnlyAcks() {
			c.disconnect()
		}
	case stageAwaitingDisconnect:
		if h.state >= cmDisconnected || c.isAborted() {
			c.destroy()
		}
	default:
	}
}

func (c *Conn) isAborted() bool {
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.intent == intentAbort
}

// disconnectsOutOfBand reports whether a disconnect takes another way than the QP's packets, and so can overtake them.
func (c *Conn) disconnectsOutOfBand() bool {
	return c.link != nil && c.device.Info.Transport == provider.TransportIB
}

// lacksOnlyAcks reports whether a raw peer has left while requests that it may well have taken are unconfirmed.
// A managed peer confirms them in its own frames.
func (c *Conn) lacksOnlyAcks() bool {
	if c.managed || !c.life.opened || !c.handshake.peerLeft || !c.disconnectsOutOfBand() {
		return false
	}
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.life.cause == nil && c.intent != intentAbort && c.outbox.items.Len() == 0 && !c.link.Confirmed(c.outbox.lastData)
}

// awaitAcks puts off the answer to the peer's disconnect, since that would flush requests which have arrived.
func (c *Conn) awaitAcks() {
	c.enter(stageAwaitingAcks)
	c.handshake.alarm.set(c.reactor, reactor.DisconnectWait/2, c.disconnect)
	c.link.AfterSends(queues.Resources{Work: (*lastAck)(c)})
	// If an acknowledgement was lost, this one's stands in for it. But it would keep a Soft-RoCE peer from repeating a READ.
	if c.link.Room() && c.outbox.reads == 0 {
		c.link.PostEmptyWrite()
	}
}

// lastAck is a Conn that waits in stageAwaitingAcks.
type lastAck Conn

func (a *lastAck) Finish(err error) {
	if err == nil {
		(*Conn)(a).continueTeardown()
	}
}

// disconnect tells the peer, and puts the QP in the error state unless it is kept.
func (c *Conn) disconnect() {
	h := &c.handshake
	h.alarm.stop()
	h.connected = c.life.opened || h.state == cmEstablished || h.state == cmDisconnected
	reject, connected := h.state == cmRequested, h.connected
	var refusal []byte
	c.actor.Lock()
	c.enterLocked(stageDisconnecting)
	// With no cause so far, DISCONNECTED may bring one.
	graceful, awaitsCM := c.life.endedWell, c.life.endedWell || c.life.cause == nil && h.state == cmEstablished
	if reject {
		refusal = c.settings.refusal(cmp.Or(c.life.cause, c.life.lateCause, c.findCauseLocked()), h.reply)
		c.reactor.Counters.Refused.Add(1)
	}
	c.actor.Unlock()
	if c.link != nil {
		c.link.Stop()
	}
	// A message completes here before it is acknowledged, and a raw peer has no other proof that it arrived.
	keepQP := graceful && !c.managed && h.state == cmEstablished && c.disconnectsOutOfBand()
	h.qpIsKept = keepQP

	c.laneFor(c.reactor.Lanes.Teardown).Go(func() {
		// Each of these fails only if the peer or the device has already gone.
		if reject {
			_ = c.id.Reject(refusal)
		}
		var packets packetSizes
		if c.link != nil && connected && !graceful {
			packets = c.queryPacketSizes()
		}
		switch {
		case c.link == nil:
		case !connected || !graceful && c.device.Has(provider.QuirkConnectionIsQP):
			// Where the error state itself drops the connection, it does so without waiting for the peer.
			c.flushQP()
		default:
			if c.disconnectsOutOfBand() && !keepQP {
				c.flushQP()
			}
			if c.id.BeginDisconnect() != nil {
				c.flushQP()
			}
		}
		c.reactor.Post(func() {
			h.packets = packets
			if !awaitsCM {
				c.destroy()
				return
			}
			c.enter(stageAwaitingDisconnect)
			h.alarm.set(c.reactor, c.disconnectWait(graceful), c.destroy)
			c.continueTeardown()
		})
	})
}

// flushQP puts the QP in the error state, which fails only if the device has gone. It may block.
func (c *Conn) flushQP() {
	_ = c.link.QP.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState)
}

// disconnectWait bounds stageAwaitingDisconnect. A provider that keeps the last bytes in this
// process reports DISCONNECTED when they have left it, and the program must not exit before.
func (c *Conn) disconnectWait(graceful bool) time.Duration {
	if graceful && c.device.Has(provider.QuirkConnectionIsQP) && !c.device.Has(provider.QuirkCMCallsWaitForPeer) {
		return time.Minute
	}
	return reactor.DisconnectWait
}

// destroy sees to the QP, and then to the id.
func (c *Conn) destroy() {
	h := &c.handshake
	h.alarm.stop()
	if h.qpIsKept {
		h.qpIsKept = false
		c.enter(stageDraining)
		c.reactor.Lanes.Teardown.Go(func() {
			c.flushQP()
			c.reactor.Post(c.destroy)
		})
		return
	}
	closeID := func() { c.reactor.CloseID(c.id) }
	switch isQP := c.link != nil && c.device.Has(provider.QuirkConnectionIsQP); {
	case isQP && !h.connected:
		// Kernel iWARP waits here for the handshake to time out, which OnClose need not.
		c.drain(func() { c.reactor.Lanes.Blocking.Go(closeID) }, c.reclaim)
	case isQP || h.state != cmConnecting && h.state != cmEstablished:
		c.drain(closeID, c.reclaim)
	default:
		c.drain(nil, func() {
			c.lingerID()
			c.reclaim()
		})
	}
}

// lingerID leaves the id with the loop until the peer's CM has answered, so that a lost disconnect request is repeated.
func (c *Conn) lingerID() {
	h, limit := &c.handshake, handshakeLinger
	if h.state == cmEstablished && !h.connected {
		// The handshake finished during the drain.
		c.reactor.Lanes.Teardown.Go(func() { _ = c.id.BeginDisconnect() })
	}
	if h.state >= cmDisconnected || c.device.Err() != nil {
		limit = 0
	} else if h.connected || h.state == cmEstablished {
		limit = reactor.DisconnectWait
	}
	c.reactor.Linger(c.id, limit)
}

// reclaim runs once the QP is gone, and with it the device's hold on any buffer.
func (c *Conn) reclaim() {
	c.actor.Lock()
	c.life.cause = c.suspectMTULocked(cmp.Or(c.life.cause, c.findCauseLocked()))
	unfinished := c.settleCauseLocked()
	unsent := c.takeUnsentLocked()
	c.reactor.Reassembly.Discard(&c.partial)
	c.actor.Unlock()

	c.reactor.Reassembly.Notify()
	if c.link != nil {
		c.link.Reclaim(unfinished, !c.session.PeerEnded() && c.handshake.state >= cmConnecting)
	}
	for _, resources := range unsent {
		resources.Discard(unfinished)
	}
	c.finish()
}

// findCauseLocked says why a connection ended that was given no cause, from all that its teardown brought in.
func (c *Conn) findCauseLocked() error {
	switch {
	case c.life.cause != nil || c.life.endedWell:
		return nil
	case !c.life.opened:
		return fmt.Errorf("%w before the connection opened", ErrReset)
	}
	s, lost := &c.session, c.outbox.items.Len() > 0 || !c.link.Succeeded(c.outbox.lastData)
	switch {
	case s.Complete() || s.PeerLeaving() && !lost:
		return nil
	case !c.handshake.peerLeft && !c.device.Has(provider.QuirkConnectionIsQP):
		// Here a peer's disconnect flushes nothing, so the QP stopped by itself. Soft-RoCE's does when it cannot transmit.
		return fmt.Errorf("%w: the QP on %v stopped without giving a reason; is the link down, or dropping packets?",
			ErrPeerDead, c.device.Verbs)
	case c.handshake.disconnectErr != nil:
		return fmt.Errorf("%w: %w", ErrReset, c.handshake.disconnectErr)
	case c.managed && !s.PeerEnded():
		return fmt.Errorf("%w, which aborted, crashed, or closed with data unread", ErrReset)
	case !c.managed && !c.device.Can(provider.CapWaitsForReceive) && c.link.NoReceiveWasLeft():
		return protocolErrorf("receive overrun: the peer sent more than Config.RecvDepth (%d) messages ahead of the handler, "+
			"which ends an iWARP connection; raise it, or use the managed protocol", c.depths.window)
	case c.managed || lost:
		return fmt.Errorf("%w, which left before it had confirmed all that was sent", ErrReset)
	}
	return nil
}
