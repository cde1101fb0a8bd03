package qpactor

import "github.com/rdmaloop/rdmaloop/internal/bufpool"

const (
	// Retain copies a message of up to retainByCopy bytes, which is cheaper than replacing its
	// receive buffer.
	retainByCopy = 512
	// Retain also copies a message that fills at most one part in retainWasteRatio of its receive
	// buffer, since keeping that buffer would waste most of it.
	retainWasteRatio = 16
)

// retain returns data as a pooled buffer that the user owns, for the Retain of a message or a
// datagram. It panics with the text misuse unless the delivery numbered serial is still running.
// c is nil for a message that was made by hand, as in a handler's unit test.
func (c *core) retain(data []byte, serial uint32, misuse string) Buffer {
	if c != nil {
		if kept := c.giveAway(data, serial, misuse); kept.raw != nil {
			return kept
		}
	}
	return lend(bufpool.Copy(data), len(data))
}

// giveAway makes the user the owner of the buffer in which data arrived. It returns the zero Buffer
// if data must be copied instead.
func (c *core) giveAway(data []byte, serial uint32, misuse string) Buffer {
	c.actor.Lock()
	defer c.actor.Unlock()
	if !c.inbox.delivering || c.inbox.serial != serial {
		panic(misuse)
	}
	a := &c.inbox.current
	buf := a.buf
	if len(data) <= max(retainByCopy, c.spec.RecvSize/retainWasteRatio) {
		return Buffer{}
	}
	// The buffer must be this message's alone, and an earlier Retain must not have taken it.
	if buf == nil || a.kind == arrivedPack || &buf.Mem[bufpool.Headroom] != &data[0] {
		return Buffer{}
	}
	// A receive is posted again after the callback, so it needs another buffer.
	var spare *bufpool.Buffer
	if a.inReceive {
		spare = c.device.TryReceiveBuffer(c.spec.RecvSize)
		if spare == nil {
			return Buffer{}
		}
	}
	kept := lend(buf, len(data))
	// The hold keeps data valid until the callback returns, even if the user releases kept at once.
	buf.Hold(kept.ticket)
	c.inbox.retained = buf
	a.buf = spare
	return kept
}
