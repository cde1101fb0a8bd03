package qpactor

import (
	"fmt"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

// This file is the acceptor's side of a connection's handshake, in the order in which it happens.
// It runs on the reactor, except for runOnRequest.

// Kernel iWARP drops a connection whose acceptor sends right behind its acceptance. So a raw
// acceptor there waits for the dialler to send first, but no longer than this.
const firstSendDelay = 100 * time.Millisecond

// admitConn makes a connection on l for a request, or refuses it. It runs on the listener's loop.
func (ln *Listener) admitConn(l *loop.Loop, s *settings, request cmevents.Event) {
	c, err := ln.newAdmittedConn(l, s, request)
	if err != nil {
		ln.refuse("refused a connection", request, err, s.rejectionFor(err, nil))
		return
	}
	ln.actors.Add(1)
	ln.halfOpen.Add(1)
	if c.reactor == ln.reactor {
		c.considerRequest(request, nil)
	} else {
		c.moveIDFrom(ln.reactor, func(err error) { c.considerRequest(request, err) })
	}
}

// newAdmittedConn checks the listener's limits and the peer's private data. If both are in order it
// returns a connection that has joined l.
func (ln *Listener) newAdmittedConn(l *loop.Loop, s *settings, request cmevents.Event) (*Conn, error) {
	share, err := ln.reserveShare(s, request.ID)
	if err != nil {
		return nil, err
	}
	agreement, err := s.readHandshake(request.PrivateData)
	if err != nil {
		releaseShare(share)
		return nil, err
	}
	c := newAcceptor(ln, l, s, request, agreement)
	c.share = share
	if s.OnRequest == nil {
		c.life.HandToUser()
	}
	if err := c.join(); err != nil {
		releaseShare(share)
		return nil, err
	}
	return c, nil
}

// newAcceptor makes a connection for a request. The id's move to the connection's loop counts as a
// step, which is a slow call that the teardown waits for (core_step.go). idHasArrived ends the
// step.
func newAcceptor(ln *Listener, l *loop.Loop, s *settings, request cmevents.Event, agreement managed.Agreement) *Conn {
	c := newConn(l, s, request.ID, request.ID.RemoteAddr())
	c.listener = ln
	c.local = request.ID.LocalAddr()
	c.peerData = agreement.UserData
	c.steps = 1
	c.handshake = handshake{agreement: agreement, peerDepth: request.Conn.InitiatorDepth, reply: s.PrivateData}
	c.handshake.cm.Advance(lifecycle.Requested)
	c.observeCMEvents(request)
	return c
}

// moveIDFrom moves the id from another loop's channel to that of the connection's loop. It then
// calls arrived on the connection's reactor.
func (c *Conn) moveIDFrom(from *reactor.Reactor, arrived func(error)) {
	// A loop's shutdown waits for its lanes. Using the other loop's lane therefore keeps its
	// channel open until the id has left it.
	from.Lanes.Setup.Go(func() {
		var err error
		if from != c.reactor {
			from.UnrouteCM(c.id)
			err = c.id.Migrate(c.reactor.Channel())
		}
		c.reactor.Post(func() { arrived(err) })
	})
}

// idHasArrived starts the handshake's time limit, and reports whether the opening can go on.
func (c *Conn) idHasArrived(moveErr error) bool {
	if !c.stepDone(moveErr) {
		return false
	}
	if c.settings.HandshakeTimeout > 0 {
		c.handshake.alarm.set(c.reactor, c.settings.HandshakeTimeout, c.requestTimedOut)
	}
	return true
}

// considerRequest asks OnRequest, or accepts the request if the handler has no such callback.
func (c *Conn) considerRequest(request cmevents.Event, moveErr error) {
	if !c.idHasArrived(moveErr) {
		return
	}
	if c.settings.OnRequest == nil {
		c.runSetupStep(c.prepare, c.sendAcceptance)
		return
	}
	// Only this copy escapes to the heap, so a listener with no OnRequest pays nothing for it.
	event := request
	r := &Request{conn: c, event: &event}
	// The device is opened first, so that OnRequest can use Request.Memory.
	c.runSetupStep(c.fitToDevice, func() {
		c.actor.Lock()
		defer c.actor.Unlock()
		c.actor.Post(func() { c.runOnRequest(r) })
	})
}

// runOnRequest is the actor's first task. It asks the handler, and acts on its decision.
func (c *Conn) runOnRequest(r *Request) {
	c.settings.OnRequest(r)
	c.actor.Lock()
	defer c.actor.Unlock()
	switch {
	case !r.decided:
		r.decided = true
		c.handshake.reply = nil
		c.abortLocked(errRejected)
	case c.handshake.successor != nil:
		c.abortLocked(errHandedOver)
	case c.life.OwesClose():
		c.reactor.Post(c.prepareAcceptance)
	}
}

// prepareAcceptance makes the QP for a request that OnRequest has accepted.
func (c *Conn) prepareAcceptance() {
	c.runSetupStep(func() error {
		// After AcceptWith, the new loop may not have opened the device yet.
		if err := c.device.Open(); err != nil {
			return err
		}
		return c.createQP()
	}, c.sendAcceptance)
}

func (c *Conn) sendAcceptance() {
	if !c.startLink() {
		return
	}
	privateData := c.handshake.reply
	if c.managed {
		privateData = c.ownLimits().Accept(c.handshake.agreement, privateData)
	}
	param := c.connParam(privateData)
	c.handshake.cm.Advance(lifecycle.Connecting)
	c.runCMStep(c.reactor.Lanes.Setup, func() error { return c.id.Accept(param) }, c.orderSpareQP)
}

// orderSpareQP lets the listener make a QP ahead for its next request. That comes after the
// acceptance, so as not to delay it.
func (c *Conn) orderSpareQP() { c.listener.demand.Accepted(c.id, c.spec, c.link) }

// acceptEstablished opens a raw connection, unless its first message has done so already. A managed
// connection always opens on the dialler's first frame.
func (c *Conn) acceptEstablished() {
	if c.managed || c.life.HasOpened() {
		return
	}
	if !c.device.Can(provider.CapAcceptorSendsFirst) {
		c.outbox.awaitsDialler = true
		c.reactor.After(firstSendDelay, c.stopAwaitingDialler)
	}
	c.announce()
}

func (c *Conn) stopAwaitingDialler() {
	c.outbox.awaitsDialler = false
	c.scheduleFlush()
}

// confirmHandshake makes the CM finish a handshake whose last message was lost.
func (c *Conn) confirmHandshake() {
	if c.listener != nil && c.handshake.cm.State() == lifecycle.Connecting {
		c.reactor.Lanes.Setup.Go(func() { _ = c.id.NotifyEstablished() })
	}
}

// requestTimedOut ends an acceptor that has not opened within HandshakeTimeout.
func (c *Conn) requestTimedOut() {
	limit := handshakeLimitError(c.settings.HandshakeTimeout)
	if c.handshake.cm.State() == lifecycle.Established {
		c.abort(protocolErrorf("the peer connected and then sent nothing (%w): %w", limit, os.ErrDeadlineExceeded))
	} else {
		c.abort(fmt.Errorf("the connection did not open in time (%w): %w", limit, os.ErrDeadlineExceeded))
	}
}
