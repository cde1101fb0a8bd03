package qpactor

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// This file runs a connection's callbacks for the arrivals that have waited in its inbox.

// Message is one message from the peer.
type Message struct {
	// Data is lent until OnMessage returns. To keep it, copy it or call Retain.
	Data []byte
	// Immediate is the sender's immediate data, if HasImmediate is set.
	Immediate    uint32
	HasImmediate bool

	actor  *core
	serial uint32
}

// Retain keeps the message's bytes after OnMessage has returned. The caller must release or send
// the buffer. Data stays valid until OnMessage returns, whatever becomes of the buffer.
//
// The first call usually hands over the memory that Data lies in. Retain returns a copy instead in
// these cases:
//
//   - It has already been called for this message.
//   - The message has at most 512 bytes, or at most a sixteenth of Config.RecvSize.
//   - The message shared a frame with others.
//   - No spare buffer is at hand to replace the receive buffer.
//
// It panics unless OnMessage is still running for this message.
func (m Message) Retain() Buffer {
	return m.actor.retain(m.Data, m.serial, "qpactor: Message.Retain was called after OnMessage had returned")
}

// messageOf returns the Message for the delivery that has begun, whose bytes are data.
func (c *Conn) messageOf(a *arrival, data []byte) Message {
	return Message{
		Data:         data,
		Immediate:    a.immediate,
		HasImmediate: a.hasImmediate,
		actor:        &c.core,
		serial:       c.inbox.serial,
	}
}

var errPeerClosed = errors.New("the peer has closed the connection")

// deliverLocked runs the callback for one arrival. If that is a pack, a frame that small messages
// share, it goes on to the following messages for as long as nothing has to come between them.
func (c *Conn) deliverLocked(a *arrival) {
	for {
		var data []byte
		switch a.kind {
		case arrivedWhole:
			data = a.buf.Payload(int(a.size))
		case arrivedPack:
			data, c.inbox.nextInPack = packedIn(a.buf, a.size).At(c.inbox.nextInPack)
			// A slow handler can spend longer in one pack than either end's timeouts allow, so each
			// message counts as progress.
			c.activity.message = true
			c.session.SetUnpacking(c.inbox.nextInPack > 0)
		case arrivedAssembled:
			if !c.life.IsAborted() {
				data = c.assembledBytesLocked(a)
			}
		default:
			c.deliverNoticeLocked(a)
			return
		}

		if onMessage := c.settings.OnMessage; onMessage != nil && !c.life.IsAborted() {
			c.actor.BeginCallback()
			onMessage(c, c.messageOf(a, data))
			c.actor.EndCallback()
		}
		if c.inbox.nextInPack == 0 || !c.mayContinuePackLocked() {
			return
		}
		c.inbox.packed--
		c.beginDeliveryLocked()
	}
}

// deliverNoticeLocked runs the callback for an arrival that is not a message.
func (c *Conn) deliverNoticeLocked(a *arrival) {
	if c.life.IsAborted() {
		return
	}
	switch a.kind {
	case arrivedFirstPart:
		c.runOnLargeMessageLocked(a)
	case arrivedWrite:
		c.runOnWriteImmediateLocked(a)
	case arrivedEnd:
		c.runOnEOFLocked()
	case arrivedLeave:
		c.askLocked(lifecycle.Close, errPeerClosed)
	default:
	}
}

func (c *Conn) runOnWriteImmediateLocked(a *arrival) {
	if c.settings.OnWriteImmediate == nil {
		return
	}
	c.actor.BeginCallback()
	c.settings.OnWriteImmediate(c, WriteNotice{Immediate: a.immediate, Length: int(a.size)})
	c.actor.EndCallback()
}

// wantsEOFLocked reports whether the peer's end is to run OnEOF. It is not after this side's own
// Close, since the peer's end is then only the answer to that.
func (c *Conn) wantsEOFLocked() bool {
	return c.settings.OnEOF != nil && c.life.Intent() < lifecycle.Close
}

// runOnEOFLocked closes the connection if OnEOF is not wanted.
func (c *Conn) runOnEOFLocked() {
	if !c.wantsEOFLocked() {
		c.askLocked(lifecycle.Close, errPeerClosed)
		return
	}
	c.actor.BeginCallback()
	c.settings.OnEOF(c)
	c.actor.EndCallback()
}

// Pause stops OnMessage, OnWriteImmediate and OnEOF until Resume. The peer's sends soon have to
// wait too, except on a raw connection over kernel iWARP, where they can overrun the receive queue
// and end the connection. If the connection ends meanwhile, OnClose waits behind the messages that
// are left. After Close, Pause does nothing.
func (c *Conn) Pause() {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.inbox.paused = c.life.Intent() < lifecycle.Close
}

// Resume undoes Pause.
func (c *Conn) Resume() {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.inbox.paused = false
	c.wakeIfDeliverableLocked()
	if c.session.Missing() > 0 {
		// The peer's unfinished message may now ask for memory to arrive in.
		c.scheduleFlushLocked()
	}
}
