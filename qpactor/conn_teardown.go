package qpactor

import (
	"cmp"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/timeouts"
)

// This file takes a connection that has stopped to the point where only callbacks are left, in the
// order in which that happens. Package lifecycle chooses each step, and this file carries it out.
// It runs on the reactor, except for the functions that may block.

// teardownWaits has the longest that each of the teardown's waits may take.
var teardownWaits = [...]time.Duration{
	lifecycle.NoWait:       0,
	lifecycle.ForHandshake: 50 * time.Millisecond,
	lifecycle.ForPeerCM:    reactor.DisconnectWait,
	lifecycle.ForOneRepeat: reactor.OneRepeatWait,
	lifecycle.ForRepeats:   reactor.RepeatsWait,
	lifecycle.ForLastBytes: time.Minute,
}

// teardown is the evidence from which a connection works out why it ended.
type teardown struct {
	// disconnectErr is the reason that came with the CM's DISCONNECTED event, if one did.
	disconnectErr error
	// sendMetReset is set once a request has failed because the peer had reset the connection.
	sendMetReset bool
	// packets is queried only once the connection has failed.
	packets packetSizes
}

// fail stops the connection for something that the QP, the CM or a timeout has reported. It drops
// the cause if each side already has all of the other's data, because then only the last frame's
// acknowledgement was lost. A nil cause stops the connection without blaming anything.
func (c *Conn) fail(cause error) {
	if c.life.HasOpened() && c.session.Complete() {
		cause = nil
	}
	c.stop(cause)
}

func (c *Conn) beginTeardown() {
	if c.listener == nil && !c.life.HasOpened() {
		// The dial returns now, and must have an error even if nothing has given a cause.
		c.actor.Lock()
		c.life.SetCause(fmt.Errorf("%w during the handshake", ErrReset))
		c.actor.Unlock()
	}
	c.handshake.alarm.stop()
}

func (c *Conn) continueTeardown() {
	c.actor.Lock()
	// After AcceptWith the id belongs to the successor, and this connection never had a QP.
	handsOver := c.handshake.successor != nil && c.life.Stage() == lifecycle.Stopping
	action := c.handshake.cm.NextAction(&c.life, c.describeQPLocked())
	c.actor.Unlock()
	if handsOver {
		c.finishTeardown()
		return
	}
	switch action {
	case lifecycle.KeepWaiting:
	case lifecycle.AwaitAcks:
		c.awaitAcks()
	case lifecycle.AwaitEstablished:
		c.awaitEstablished()
	case lifecycle.BeginDisconnect:
		c.disconnect()
	case lifecycle.Destroy:
		c.destroy()
	}
}

func (c *Conn) describeQPLocked() lifecycle.QP {
	if c.link == nil {
		return lifecycle.QP{}
	}
	return lifecycle.QP{
		Exists:               true,
		Raw:                  !c.managed,
		DisconnectsOutOfBand: c.device.Info.Transport == provider.TransportIB,
		IsTheConnection:      c.device.Has(provider.QuirkConnectionIsQP),
		BuffersInProcess:     c.device.Has(provider.QuirkBuffersSends),
		Unacknowledged:       !c.outbox.holdsData() && !c.link.Confirmed(c.outbox.lastData),
	}
}

// awaitAcks waits for the last requests to complete, before it answers the peer's disconnect.
func (c *Conn) awaitAcks() {
	c.handshake.alarm.set(c.reactor, reactor.DisconnectWait/2, c.disconnect)
	c.link.AfterSends(queues.Resources{Work: (*lastAck)(c)})
	// An acknowledgement covers all earlier requests, so one more request makes up for a lost
	// acknowledgement. But such a request would keep a Soft-RoCE peer from repeating the answer to
	// a READ.
	if c.link.HasRoom() && c.outbox.reads == 0 {
		c.link.AddEmptyWrite()
	}
}

// lastAck is a Conn as the link sees it while it waits in awaitAcks.
type lastAck Conn

// Finish says that the last request has completed, or has failed.
func (a *lastAck) Finish(err error) {
	if err == nil {
		(*Conn)(a).continueTeardown()
	}
}

// awaitEstablished waits for the CM's event. Halfway through the wait it prompts the CM for it.
func (c *Conn) awaitEstablished() {
	alarm := &c.handshake.alarm
	alarm.set(c.reactor, reactor.DisconnectWait/2, func() {
		c.confirmHandshake()
		alarm.set(c.reactor, reactor.DisconnectWait/2, c.disconnect)
	})
}

// disconnect ends the connection with the peer.
func (c *Conn) disconnect() {
	c.handshake.alarm.stop()
	c.actor.Lock()
	plan := c.handshake.cm.PlanDisconnect(&c.life, c.describeQPLocked())
	var rejection []byte
	if plan.Reject {
		cause := cmp.Or(c.life.CauseOrAbort(), c.findCauseLocked())
		rejection = c.settings.rejectionFor(cause, c.handshake.reply)
		c.reactor.Counters.Refused.Add(1)
	}
	c.actor.Unlock()
	if c.link != nil {
		c.link.Stop()
	}
	var packets packetSizes
	c.runTeardownCall(func() { packets = c.carryOut(plan, rejection) }, func() {
		c.teardown.packets = packets
		c.awaitDisconnected(plan.Then)
	})
}

// carryOut makes a plan's calls, and returns what its diagnosis found. The calls fail only if the
// peer or the device has already gone. It may block.
func (c *Conn) carryOut(plan lifecycle.DisconnectPlan, rejection []byte) (packets packetSizes) {
	if plan.Reject {
		_ = c.id.Reject(rejection)
	}
	if plan.Diagnose {
		packets = c.queryPacketSizes()
	}
	if plan.FlushQP {
		c.flushQP()
	}
	if plan.TellPeer {
		if err := c.id.BeginDisconnect(); err != nil {
			c.flushQP()
		}
	}
	return packets
}

func (c *Conn) awaitDisconnected(wait lifecycle.Wait) {
	// The event may have come already.
	if wait == lifecycle.NoWait || c.handshake.cm.State() >= lifecycle.Disconnected {
		c.destroy()
		return
	}
	c.enter(lifecycle.AwaitingDisconnect)
	if wait == lifecycle.ForOneRepeat {
		c.awaitRepeat(timeouts.Shortest(teardownWaits[wait], c.settings.CloseTimeout))
	} else {
		c.handshake.alarm.set(c.reactor, teardownWaits[wait], c.destroy)
	}
	// An abort may have come already.
	c.continueTeardown()
}

// awaitRepeat waits in steps, and stops early once the loop is shutting down. The shutdown's
// deadline would otherwise abort a connection that has delivered everything.
func (c *Conn) awaitRepeat(left time.Duration) {
	step := min(left, reactor.DisconnectWait)
	c.handshake.alarm.set(c.reactor, step, func() {
		if left == step || c.reactor.Closing() {
			c.destroy()
			return
		}
		c.awaitRepeat(left - step)
	})
}

// destroy destroys the QP, and then disposes of the id.
func (c *Conn) destroy() {
	cm := &c.handshake.cm
	c.handshake.alarm.stop()
	// A QP that has worked on since the disconnect must first be moved to the error state. destroy
	// then runs a second time, and TakeKeptQP is false.
	if cm.TakeKeptQP() {
		c.enter(lifecycle.Draining)
		c.reactor.Lanes.Teardown.Go(func() {
			c.flushQP()
			c.reactor.Post(c.destroy)
		})
		return
	}

	c.actor.Lock()
	disposal := cm.DisposalOfID(c.describeQPLocked())
	c.actor.Unlock()
	closeID := func() { c.reactor.CloseID(c.id) }
	switch disposal {
	case lifecycle.CloseID:
		c.destroyQP(closeID, c.reclaim)
	case lifecycle.CloseIDInBackground:
		c.destroyQP(func() { c.reactor.Lanes.Blocking.Go(closeID) }, c.reclaim)
	case lifecycle.LingerID:
		// The id stays open, so there is nothing to close after the QP.
		c.destroyQP(nil, func() {
			c.lingerID()
			c.reclaim()
		})
	}
}

// lingerID leaves the id with the loop until the peer's CM has answered.
func (c *Conn) lingerID() {
	plan := c.handshake.cm.PlanLinger(c.device.Err() != nil)
	if plan.TellPeer {
		c.reactor.Lanes.Teardown.Go(func() { _ = c.id.BeginDisconnect() })
	}
	c.reactor.Linger(c.id, teardownWaits[plan.Wait], teardownWaits[plan.InShutdown])
}

// reclaim frees all buffers and fails all unfinished work. It runs once the QP is gone, since the
// device may touch that memory until then.
func (c *Conn) reclaim() {
	c.actor.Lock()
	c.life.SetCause(c.findCauseLocked())
	c.life.ExplainCause(c.suspectMTULocked(c.life.Cause()))
	unfinished := c.settleCauseLocked()
	unsent := c.takeUnsentLocked()
	c.reactor.Reassembly.Discard(&c.partial)
	c.actor.Unlock()

	c.reactor.Reassembly.Notify()
	if c.link != nil {
		mayBeInsideMessage := !c.session.PeerEnded() && c.handshake.cm.State() >= lifecycle.Connecting
		if mayBeInsideMessage {
			c.link.MakeUpForPartialReceive()
		}
		c.link.Reclaim(unfinished)
	}
	for _, resources := range unsent {
		resources.Discard(unfinished)
	}
	c.finishTeardown()
}

// findCauseLocked works out why a connection ended that nothing has given a cause. It returns nil
// if there is a cause already, or if the end was clean.
func (c *Conn) findCauseLocked() error {
	if c.life.Cause() != nil || c.life.EndedWell() {
		return nil
	}
	if !c.life.HasOpened() {
		return fmt.Errorf("%w before the connection opened", ErrReset)
	}
	lostData := c.outbox.holdsData() || !c.link.Succeeded(c.outbox.lastData)
	switch {
	case c.session.Complete() || (c.session.PeerLeaving() && !lostData):
		return nil
	case !c.handshake.cm.PeerLeft() && !c.device.Has(provider.QuirkConnectionIsQP):
		// On this transport a peer's disconnect flushes nothing, so the QP has stopped by itself. A
		// Soft-RoCE QP does that when it cannot transmit.
		return fmt.Errorf("%w: the QP on %v stopped without giving a reason; is the link down, or dropping packets?",
			ErrPeerDead, c.device.Verbs)
	case c.teardown.disconnectErr != nil:
		return fmt.Errorf("%w: %w", ErrReset, c.teardown.disconnectErr)
	case c.managed && !c.session.PeerEnded():
		return fmt.Errorf("%w, which aborted, crashed, or closed with data unread", ErrReset)
	case !c.managed && !c.device.Can(provider.CapWaitsForReceive) && c.link.NoReceiveWasLeft():
		return protocolErrorf("receive overrun: the peer sent more than Config.RecvDepth (%d) messages ahead of the "+
			"handler, which ends an iWARP connection; raise it, or use the managed protocol", c.depths.window)
	case c.managed || lostData:
		return fmt.Errorf("%w, which left before it had confirmed all that was sent", ErrReset)
	}
	return nil
}
