package qpactor

import (
	"bytes"
	"errors"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

var (
	errRejected = errors.New("rejected by OnRequest")
	errDecided  = errors.New("the request has already been answered; call Accept or Reject once, before OnRequest returns")
)

// Request is a peer that asks to connect. It is good until OnRequest returns.
type Request struct {
	conn *Conn
	// The connection's lock guards these.
	decided, accepted bool
}

// LocalAddr returns the address that the peer dialled.
func (r *Request) LocalAddr() netip.AddrPort { return r.conn.local }

// RemoteAddr returns the peer's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.conn.remote }

// PrivateData is [Conn.PrivateData].
func (r *Request) PrivateData() []byte { return r.conn.peerData }

// Memory is [Conn.Memory], so that a region's descriptor can go with the acceptance.
func (r *Request) Memory() Memory { return r.conn.Memory() }

// Accept answers with privateData once OnRequest has returned. The connection
// takes state and sends at once, and is sure to get its OnClose. After an error
// about the data's length, the request can still be answered.
func (r *Request) Accept(privateData []byte) (*Conn, error) {
	if err := r.decide(true, privateData, r.conn.id.PrivateDataLimits().Accept); err != nil {
		return nil, r.conn.errorOf("accept", err)
	}
	return r.conn, nil
}

// Reject refuses the peer, whose dial gets privateData in a [*cmevents.RejectError]. No other callback follows.
func (r *Request) Reject(privateData []byte) error {
	if err := r.decide(false, privateData, r.conn.id.PrivateDataLimits().Reject); err != nil {
		return r.conn.errorOf("reject", err)
	}
	return nil
}

func (r *Request) decide(accept bool, data []byte, rawLimit int) error {
	c := r.conn
	err := checkManagedData("the private data", data)
	if !c.managed {
		err = checkDataLength("the private data", data, rawLimit, "this transport")
	}
	c.box.Lock()
	defer c.box.Unlock()
	switch {
	case r.decided:
		return errDecided
	case err != nil:
		return err
	case c.room.refusal != nil:
		return &closedError{c.life.cause}
	}
	r.decided, r.accepted = true, accept
	c.handshake.reply, c.life.owesClose = bytes.Clone(data), accept
	if !accept {
		c.abortLocked(errRejected)
	}
	return nil
}

func (ln *Listener) admitConn(l *loop.Loop, set *settings, request cmevents.Event) {
	var agreement managed.Agreement
	err := ln.overLimit(set.MaxConns, set.MaxHalfOpen)
	if err == nil {
		agreement, err = set.readHandshake(request.PrivateData)
	}
	var c *Conn
	if err == nil {
		c, err = newConn(l, set, request.ID, request.ID.RemoteAddr(), func(c *Conn) {
			c.handshake = handshake{state: cmRequested, agreement: agreement, peerDepth: request.Conn.InitiatorDepth, reply: set.PrivateData}
			c.listener, c.local, c.peerData = ln, request.ID.LocalAddr(), agreement.UserData
			// The step is the id's way to the connection's own loop.
			c.life.owesClose, c.steps = set.OnRequest == nil, 1
		})
	}
	switch {
	case err != nil:
		ln.refuse("refused a connection", request, err, set.refusal(err, nil))
	case c.r == ln.r:
		c.requested(request, nil)
	default:
		// The listener's loop waits for its own lanes, and so outlives the id's stay on its channel.
		ln.r.Lanes.Setup.Go(func() {
			err := c.id.Migrate(c.r.Channel())
			c.r.Post(func() { c.requested(request, err) })
		})
	}
}

// refusal is the private data that tells a peer why it was turned away.
func (s *settings) refusal(cause error, userData []byte) []byte {
	refusal := wire.Refusal{Reason: wire.Overloaded, Data: []byte(cause.Error())}
	_, panicked := errors.AsType[*PanicError](cause)
	switch {
	case errors.Is(cause, errRejected):
		refusal = wire.Refusal{Reason: wire.ByApplication, Data: userData}
	case errors.Is(cause, loop.ErrClosed):
		refusal = wire.Refusal{Reason: wire.ShuttingDown, Data: []byte("shutting down")}
	case panicked || errors.Is(cause, ErrAborted):
		// The application's errors are not the peer's to read.
		refusal = wire.Refusal{Reason: wire.ByApplication}
	case errors.Is(cause, ErrNotManaged):
		refusal.Reason = wire.NotManaged
	case errors.Is(cause, ErrProtocol):
		refusal.Reason = wire.BadHello
	}
	if !s.Raw {
		return refusal.Encode()
	}
	if refusal.Reason == wire.ByApplication {
		return refusal.Data
	}
	return nil
}

// requested starts an accepting connection, on its own reactor.
func (c *Conn) requested(request cmevents.Event, err error) {
	show(&c.core, c.set.OnCMEvent, c, &request)
	switch {
	case !c.stepDone(err):
	case c.set.OnRequest == nil:
		c.runStep(c.r.Lanes.Setup, c.prepare, c.accept)
	default:
		c.runStep(c.r.Lanes.Setup, c.fitToDevice, func() {
			c.box.Lock()
			defer c.box.Unlock()
			c.box.Post(c.askHandler)
		})
	}
}

func (c *Conn) askHandler() {
	r := &Request{conn: c}
	c.set.OnRequest(r)
	c.box.Lock()
	defer c.box.Unlock()
	if !r.decided {
		r.decided, c.handshake.reply = true, nil
		c.abortLocked(errRejected)
	}
	if r.accepted {
		c.r.Post(func() { c.runStep(c.r.Lanes.Setup, c.createQP, c.accept) })
	}
}

func (c *Conn) accept() {
	if !c.startLink() {
		return
	}
	param := c.connParam(c.handshake.reply)
	if c.managed {
		param.PrivateData = c.ownLimits().Accept(c.handshake.agreement, c.handshake.reply)
	}
	c.enterCM(cmConnecting)
	c.runStep(c.r.Lanes.Setup, func() error { return c.id.Accept(param) }, nil)
}
