package qpactor

import "github.com/rdmaloop/rdmaloop/internal/bufpool"

// Messages up to this size are cheaper to copy than to give a new receive buffer for. Those that would leave most of a large one unused are copied too.
const retainByCopy = 512

// retain is Retain for the delivery with that serial. c is nil for a message made by hand, as in a handler's unit test.
func (c *core) retain(data []byte, serial uint32, misuse string) Buffer {
	if c != nil {
		if kept := c.giveAway(data, serial, misuse); kept.raw != nil {
			return kept
		}
	}
	return lend(bufpool.Copy(data), len(data))
}

// giveAway lends the user the buffer that holds data, if it can be spared.
func (c *core) giveAway(data []byte, serial uint32, misuse string) Buffer {
	c.actor.Lock()
	defer c.actor.Unlock()
	if !c.inbox.delivering || c.inbox.serial != serial {
		panic(misuse)
	}
	a := &c.inbox.current
	buf := a.buf
	if len(data) <= max(retainByCopy, c.spec.RecvSize/16) || buf == nil || a.kind == arrivedPack || &buf.Mem[bufpool.Headroom] != &data[0] {
		return Buffer{}
	}
	var spare *bufpool.Buffer
	if a.inReceive {
		spare = c.device.SpareReceive(c.spec.RecvSize)
		if spare == nil {
			return Buffer{}
		}
	}
	kept := lend(buf, len(data))
	buf.Hold(kept.ticket)
	a.buf, c.inbox.retained = spare, buf
	return kept
}
