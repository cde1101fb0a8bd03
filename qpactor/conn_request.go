package qpactor

import (
	"bytes"
	"cmp"
	"errors"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

var (
	errRejected = errors.New("rejected by OnRequest")
	errDecided  = errors.New("the request has already been answered; " +
		"call Accept or Reject once, before OnRequest returns")
)

// Request is a peer's request to connect. It is valid until OnRequest returns.
type Request struct {
	conn  *Conn
	event *cmevents.Event

	// The connection's lock guards these two.
	decided    bool
	gaveMemory bool
}

// LocalAddr returns the address that the peer dialled.
func (r *Request) LocalAddr() netip.AddrPort { return r.conn.local }

// RemoteAddr returns the peer's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.conn.remote }

// PrivateData returns what the peer sent with its request. On a raw connection, InfiniBand and
// RoCE pad it with zeros. The caller must not change it.
func (r *Request) PrivateData() []byte { return r.conn.peerData }

// Memory returns the source of buffers and regions for the connection that Accept would return.
// With it, a region's descriptor can travel in the acceptance's private data.
func (r *Request) Memory() Memory {
	r.conn.actor.Lock()
	owner := cmp.Or(r.conn.handshake.successor, r.conn)
	r.gaveMemory = true
	r.conn.actor.Unlock()
	return owner.Memory()
}

// Accept accepts the request. The answer, with a copy of privateData, is sent once OnRequest has
// returned. The connection can be given state and messages to send at once, and is sure to get its
// OnClose. After an error about the data's length, the request can still be answered.
func (r *Request) Accept(privateData []byte) (*Conn, error) {
	c := r.conn
	c.actor.Lock()
	defer c.actor.Unlock()
	if err := r.checkAnswerLocked(privateData, c.id.PrivateDataLimits().Accept); err != nil {
		return nil, c.errorOf("accept", err)
	}
	r.decided = true
	c.handshake.reply = bytes.Clone(privateData)
	c.life.HandToUser()
	return c, nil
}

// Reject refuses the peer, whose dial gets privateData in a [*cmevents.RejectError]. No other
// callback follows.
func (r *Request) Reject(privateData []byte) error {
	c := r.conn
	c.actor.Lock()
	defer c.actor.Unlock()
	if err := r.checkAnswerLocked(privateData, c.id.PrivateDataLimits().Reject); err != nil {
		return c.errorOf("reject", err)
	}
	r.decided = true
	c.handshake.reply = bytes.Clone(privateData)
	c.abortLocked(errRejected)
	return nil
}

// checkAnswerLocked fails if the request cannot be answered with that private data. rawLimit is how
// much of it the transport carries.
func (r *Request) checkAnswerLocked(privateData []byte, rawLimit int) error {
	if r.decided {
		return errDecided
	}
	c := r.conn
	var err error
	if c.managed {
		err = checkManagedData("the length of the private data", privateData)
	} else {
		err = checkDataLength("the length of the private data", privateData, rawLimit, "this transport")
	}
	if err != nil {
		return err
	}
	if c.room.Refusal() != nil {
		return &closedError{cause: c.life.Cause()}
	}
	return nil
}
