package qpactor

import (
	"bytes"
	"cmp"
	"errors"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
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
	decided, gaveMemory bool
	event               *cmevents.Event
}

// LocalAddr returns the address that the peer dialled.
func (r *Request) LocalAddr() netip.AddrPort { return r.conn.local }

// RemoteAddr returns the peer's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.conn.remote }

// PrivateData is [Conn.PrivateData].
func (r *Request) PrivateData() []byte { return r.conn.peerData }

// Memory is [Conn.Memory], so that a region's descriptor can go with the acceptance.
func (r *Request) Memory() Memory {
	r.conn.actor.Lock()
	owner := cmp.Or(r.conn.handshake.successor, r.conn)
	r.gaveMemory = true
	r.conn.actor.Unlock()
	return owner.Memory()
}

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
	c.actor.Lock()
	defer c.actor.Unlock()
	if err := r.mayDecideLocked(data, rawLimit); err != nil {
		return err
	}
	r.decided = true
	c.handshake.reply, c.life.owesClose = bytes.Clone(data), accept
	if !accept {
		c.abortLocked(errRejected)
	}
	return nil
}

func (r *Request) mayDecideLocked(data []byte, rawLimit int) error {
	c := r.conn
	err := checkManagedData("the private data", data)
	if !c.managed {
		err = checkDataLength("the private data", data, rawLimit, "this transport")
	}
	switch {
	case r.decided:
		return errDecided
	case err == nil && c.room.refusal != nil:
		return &closedError{c.life.cause}
	}
	return err
}

// newAcceptor makes a connection for a request. It waits for a step, the id's way to its loop, which ends with arrived.
func newAcceptor(ln *Listener, l *loop.Loop, set *settings, request cmevents.Event, agreement managed.Agreement) *Conn {
	c := newConn(l, set, request.ID, request.ID.RemoteAddr())
	c.handshake = handshake{state: cmRequested, agreement: agreement, peerDepth: request.Conn.InitiatorDepth, reply: set.PrivateData}
	c.listener, c.local, c.peerData, c.steps = ln, request.ID.LocalAddr(), agreement.UserData, 1
	show(&c.core, set.OnCMEvent, c, &request)
	return c
}

func (ln *Listener) admitConn(l *loop.Loop, set *settings, request cmevents.Event) {
	var agreement managed.Agreement
	place, err := ln.takePlace(set, request.ID)
	if err == nil {
		agreement, err = set.readHandshake(request.PrivateData)
	}
	var c *Conn
	if err == nil {
		c = newAcceptor(ln, l, set, request, agreement)
		c.place, c.life.owesClose = place, set.OnRequest == nil
		err = c.join()
	}
	if err != nil {
		leavePlace(place)
		ln.refuse("refused a connection", request, err, set.refusal(err, nil))
		return
	}
	ln.actors.Add(1)
	ln.halfOpen.Add(1)
	if c.reactor == ln.reactor {
		c.requested(request, nil)
	} else {
		c.moveIDFrom(ln.reactor, func(err error) { c.requested(request, err) })
	}
}

// moveIDFrom brings the id to the connection's loop, and runs then on its reactor.
func (c *Conn) moveIDFrom(from *reactor.Reactor, then func(error)) {
	// The other loop waits for its own lanes, and so outlives the id's stay on its channel.
	from.Lanes.Setup.Go(func() {
		var err error
		if from != c.reactor {
			from.Unroute(c.id)
			err = c.id.Migrate(c.reactor.Channel())
		}
		c.reactor.Post(func() { then(err) })
	})
}

// arrived starts an acceptor's time limit, once its id is on its loop, and reports whether the opening can go on.
func (c *Conn) arrived(err error) bool {
	goOn := c.stepDone(err)
	if goOn && c.settings.HandshakeTimeout > 0 {
		c.handshake.alarm.set(c.reactor, c.settings.HandshakeTimeout, c.requestTimedOut)
	}
	return goOn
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
	return s.RefusalData
}

// requested starts an accepting connection, on its own reactor.
func (c *Conn) requested(request cmevents.Event, err error) {
	switch {
	case !c.arrived(err):
	case c.settings.OnRequest == nil:
		c.runStep(c.reactor.Lanes.Setup, c.prepare, c.accept)
	default:
		// Only this copy goes to the heap, so a listener with no OnRequest pays nothing for it.
		event := request
		r := &Request{conn: c, event: &event}
		c.runStep(c.reactor.Lanes.Setup, c.fitToDevice, func() {
			c.actor.Lock()
			defer c.actor.Unlock()
			c.actor.Post(func() { c.askHandler(r) })
		})
	}
}

func (c *Conn) askHandler(r *Request) {
	c.settings.OnRequest(r)
	c.actor.Lock()
	defer c.actor.Unlock()
	switch {
	case !r.decided:
		r.decided, c.handshake.reply = true, nil
		c.abortLocked(errRejected)
	case c.handshake.successor != nil:
		c.abortLocked(errHandedOver)
	case c.life.owesClose:
		c.reactor.Post(c.answer)
	}
}

// answer accepts a request that OnRequest has accepted.
func (c *Conn) answer() {
	c.runStep(c.reactor.Lanes.Setup, func() error {
		// AcceptWith leaves this to the lane.
		if err := c.device.Open(); err != nil {
			return err
		}
		return c.createQP()
	}, c.accept)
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
	c.runStep(c.reactor.Lanes.Setup, func() error { return c.id.Accept(param) }, c.expectMore)
}

// expectMore follows the acceptance, so that making the next connection's QP does not delay this one.
func (c *Conn) expectMore() { c.listener.demand.Accepted(c.id, c.spec, c.link) }
