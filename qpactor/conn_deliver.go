package qpactor

import "errors"

// Message is one message from the peer.
type Message struct {
	// Data is lent until OnMessage returns. To keep it, copy it or call Retain.
	Data []byte
	// Immediate is the sender's immediate data, if HasImmediate.
	Immediate    uint32
	HasImmediate bool

	actor  *core
	serial uint32
}

// Retain keeps the message's bytes beyond OnMessage, in a buffer that the
// caller must release or send. Data stays valid until OnMessage returns, whatever
// becomes of the buffer. The first call usually shares Data's memory; later ones, and
// those for a small message, one that shared its frame, or while receive buffers are short, copy it.
//
// It panics unless OnMessage is still running for this message.
func (m Message) Retain() Buffer {
	return m.actor.retain(m.Data, m.serial, "qpactor: Message.Retain was called after OnMessage had returned")
}

var errPeerClosed = errors.New("the peer has closed the connection")

// deliverLocked goes on through a pack for as long as nothing has to come between its messages.
func (c *Conn) deliverLocked(a *arrival) {
	for {
		var data []byte
		switch {
		case a.kind == arrivedWhole:
			data = a.buf.Payload(int(a.size))
		case a.kind == arrivedPack:
			data, c.inbox.nextPacked = packedIn(a.buf, a.size).At(c.inbox.nextPacked)
			// A slow handler can spend longer in one pack than either end's timeouts.
			c.signs.active = true
			c.session.SetUnpacking(c.inbox.nextPacked > 0)
		case a.kind != arrivedAssembled:
			c.deliverNoticeLocked(a)
			return
		case c.intent != intentAbort:
			data = c.bytesOfLocked(a)
		}
		if onMessage := c.settings.OnMessage; onMessage != nil && c.intent != intentAbort {
			c.actor.BeginCallback()
			onMessage(c, Message{data, a.immediate, a.hasImmediate, &c.core, c.inbox.serial})
			c.actor.EndCallback()
		}
		if c.inbox.nextPacked == 0 || !c.mayDeliverAtOnceLocked() {
			return
		}
		c.inbox.joined--
		c.beginDeliveryLocked()
	}
}

// deliverNoticeLocked delivers an arrival that is no message.
func (c *Conn) deliverNoticeLocked(a *arrival) {
	switch {
	case a.kind == arrivedFirstPart:
		c.askPlaceLocked(a)
	case c.intent == intentAbort:
	case a.kind == arrivedWrite && c.settings.OnWriteImmediate != nil:
		c.actor.BeginCallback()
		c.settings.OnWriteImmediate(c, WriteNotice{a.immediate, int(a.size)})
		c.actor.EndCallback()
	case a.kind == arrivedEnd && c.settings.OnEOF != nil && c.intent < intentClose:
		// After our own close, the peer's end is only its answer.
		c.actor.BeginCallback()
		c.settings.OnEOF(c)
		c.actor.EndCallback()
	case a.kind >= arrivedEnd:
		c.askLocked(intentClose, errPeerClosed)
	}
}
