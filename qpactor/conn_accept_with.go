package qpactor

import (
	"bytes"
	"cmp"
	"errors"

	"github.com/rdmaloop/rdmaloop/loop"
)

// A Conn's loop and settings never change, so AcceptWith makes a second Conn, the successor. The
// temporary one on which OnRequest ran then ends without callbacks, and hands its id over.

var errHandedOver = errors.New("handed over to the connection that AcceptWith made")

// AcceptOptions is what OnRequest can choose for one connection. If Loop, Config or Handler is nil,
// the connection uses the listener's loop, config or handler.
type AcceptOptions struct {
	// PrivateData goes to the peer with the acceptance.
	PrivateData []byte
	// Loop runs the connection. Loops share no memory and no keys, so this keeps tenants apart even
	// though they use one port.
	Loop *loop.Loop
	// Config replaces the listener's whole Config, and must have the same Raw. The listener's
	// admission limits, TOS and RefusalData still hold, and this Config's PrivateData is not used.
	Config *Config
	// Handler replaces the listener's whole Handler. Its OnRequest is not used.
	Handler *Handler
}

// AcceptWith accepts the request as [Request.Accept] does, but gives the connection a loop, a
// config or a handler of its own. It never waits. After an error the request can still be answered.
// If the chosen loop later fails to open the device, the peer is refused and OnClose gets the
// cause.
//
// It is an error to choose another loop after calling [Request.Memory], since buffers and regions
// from that Memory would not work there. Use [MemoryOn] or [Register] instead.
func (r *Request) AcceptWith(options AcceptOptions) (*Conn, error) {
	next, err := r.newSuccessor(options)
	if err != nil {
		return nil, r.conn.errorOf("accept", err)
	}
	return next, nil
}

// newSuccessor makes the Conn that AcceptWith returns. It may run on the reactor, so it only
// reserves the device. A lane opens it later, before the acceptance is sent.
func (r *Request) newSuccessor(options AcceptOptions) (*Conn, error) {
	c := r.conn
	s, err := c.settings.with(options)
	if err != nil {
		return nil, err
	}
	next := newAcceptor(c.listener, cmp.Or(options.Loop, c.loop), s, *r.event, c.handshake.agreement)
	next.handshake.reply = bytes.Clone(options.PrivateData)
	next.share = c.share
	next.life.HandToUser()
	next.device, err = next.reactor.Queues.Reserve(c.device)
	if err != nil {
		return nil, err
	}

	err = next.sizeQueues()
	if err == nil {
		err = r.decideFor(next)
	}
	if err != nil {
		next.device.Release()
		return nil, err
	}
	return next, nil
}

// with returns the settings of a connection that is accepted with those options.
func (s *settings) with(options AcceptOptions) (*settings, error) {
	handler := s.Handler
	if options.Handler != nil {
		handler = *options.Handler
	}
	if options.Config == nil {
		return &settings{Config: s.Config, Handler: handler}, nil
	}
	if options.Config.Raw != s.Raw {
		return nil, errors.New("AcceptOptions.Config.Raw differs from the listener's; use a listener for each protocol")
	}
	own, err := newSettings(*options.Config, handler)
	if err != nil {
		return nil, err
	}
	own.RefusalData = s.RefusalData
	return own, nil
}

// decideFor makes the successor the answer to the request, if that can still be answered.
func (r *Request) decideFor(next *Conn) error {
	c := r.conn
	c.actor.Lock()
	defer c.actor.Unlock()
	if err := r.checkAnswerLocked(next.handshake.reply, c.id.PrivateDataLimits().Accept); err != nil {
		return err
	}
	if r.gaveMemory && next.loop != c.loop {
		return errors.New("another loop was chosen after Request.Memory, " +
			"whose buffers and regions belong to this one; use MemoryOn")
	}
	// No code may hold two actors' locks. The successor has a step out, and so needs none to join.
	if err := next.joinWithoutLock(); err != nil {
		return err
	}
	r.decided = true
	c.handshake.successor = next
	return nil
}

// handOver starts the successor, once the temporary connection has ended. If anything other than
// the hand-over ended it, such as a panic in OnRequest, that ends the successor too.
func (c *Conn) handOver() {
	next := c.handshake.successor
	cause := c.life.Cause()
	if errors.Is(cause, errHandedOver) {
		cause = nil
	}
	next.moveIDFrom(c.reactor, func(moveErr error) {
		if next.idHasArrived(cmp.Or(cause, moveErr)) {
			next.prepareAcceptance()
		}
	})
}
