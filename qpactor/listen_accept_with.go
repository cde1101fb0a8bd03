package qpactor

import (
	"bytes"
	"cmp"
	"errors"

	"github.com/rdmaloop/rdmaloop/loop"
)

var errHandedOver = errors.New("handed over to the connection that AcceptWith made")

// AcceptOptions is what OnRequest can choose for one connection. A nil Loop, Config or Handler is the listener's.
type AcceptOptions struct {
	// PrivateData goes to the peer with the acceptance.
	PrivateData []byte
	// Loop runs the connection. Loops share no memory or keys, so this keeps tenants apart on one port.
	Loop *loop.Loop
	// Config replaces the listener's, whole, and must have the same Raw. The listener's
	// admission limits, type of service and refusal data still hold, and its PrivateData is not used.
	Config *Config
	// Handler replaces the listener's, whole. Its OnRequest is not used.
	Handler *Handler
}

// AcceptWith is [Request.Accept] with a loop, a config or a handler of the connection's own.
// Choosing another loop after [Request.Memory] is an error, since what came from that Memory would not
// work there; use [MemoryOn] or [Register]. After an error the request can still be answered.
// It never waits. If the loop then cannot open the device, the peer is refused and OnClose gets the cause.
func (r *Request) AcceptWith(options AcceptOptions) (*Conn, error) {
	next, err := r.newSuccessor(options)
	if err != nil {
		return nil, r.conn.errorOf("accept", err)
	}
	return next, nil
}

// newSuccessor makes the Conn that AcceptWith returns. The one on which OnRequest runs ends without callbacks.
// This may be the reactor, so nothing here waits: the device is opened on a lane, with the answer.
func (r *Request) newSuccessor(o AcceptOptions) (*Conn, error) {
	c := r.conn
	set, err := c.settings.with(o)
	if err != nil {
		return nil, err
	}
	next := newAcceptor(c.listener, cmp.Or(o.Loop, c.loop), set, *r.event, c.handshake.agreement)
	next.handshake.reply, next.life.owesClose, next.place = bytes.Clone(o.PrivateData), true, c.place
	if next.device, err = next.reactor.Queues.Reserve(c.device); err != nil {
		return nil, err
	}
	if err = next.sizeQueues(); err == nil {
		err = r.decideFor(next)
	}
	if err != nil {
		next.device.Release()
		return nil, err
	}
	return next, nil
}

func (s *settings) with(o AcceptOptions) (*settings, error) {
	handler := *cmp.Or(o.Handler, &s.Handler)
	if o.Config == nil {
		return &settings{s.Config, handler}, nil
	}
	if o.Config.Raw != s.Raw {
		return nil, errors.New("AcceptOptions.Config.Raw differs from the listener's; use a listener for each protocol")
	}
	set, err := newSettings(*o.Config, handler)
	if err == nil {
		set.RefusalData = s.RefusalData
	}
	return set, err
}

func (r *Request) decideFor(next *Conn) error {
	c := r.conn
	c.actor.Lock()
	defer c.actor.Unlock()
	if err := r.mayDecideLocked(next.handshake.reply, c.id.PrivateDataLimits().Accept); err != nil {
		return err
	}
	if r.gaveMemory && next.loop != c.loop {
		return errors.New("another loop was chosen after Request.Memory, whose buffers and regions belong to this one; use MemoryOn")
	}
	if err := next.enrol(); err != nil {
		return err
	}
	r.decided, c.handshake.successor = true, next
	return nil
}

// handOver starts the successor, once OnRequest has returned. Whatever else ended this connection ends that too.
func (c *Conn) handOver() {
	next, cause := c.handshake.successor, c.life.cause
	if errors.Is(cause, errHandedOver) {
		cause = nil
	}
	next.moveIDFrom(c.reactor, func(err error) {
		if next.arrived(cmp.Or(cause, err)) {
			next.answer()
		}
	})
}
