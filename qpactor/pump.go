package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// A send queue that has been this long is worth trimming when it falls idle.
const longQueue = 8

// Flush moves a connection's queued work into its device's batch.
func (v *connReactor) Flush() {
	c := (*Conn)(v)
	c.box.Lock()
	c.marked = false
	// Receives go first: a frame below may tell the peer about them.
	if len(c.in.spent) > 0 {
		c.link.RepostAll(c.in.spent)
		c.in.spent = c.in.spent[:0]
	}
	if c.phase == running && !c.life.halted && !c.out.muted {
		c.pump()
	}
	changed := c.changed || c.life.ending
	c.changed = false
	c.box.Unlock()
	if changed {
		c.advance()
	}
}

func (c *Conn) pump() {
	out, k := &c.out, c.link
	wasHeld := out.replies >= c.set.HighWater
	if out.items.Len() > longQueue && !c.clock.bloated {
		c.clock.bloated, c.changed = true, true
	}
	if c.managed {
		c.beforeMessages()
	}
	for c.postSmallMessages(); out.items.Len() > 0 && k.Room(); c.postSmallMessages() {
		it := out.items.At(0)
		if it.op != nil && !c.postOperation(it) || it.op == nil && !c.postMessage(it) {
			break
		}
		if out.posted == 0 {
			out.queued -= it.cost()
			if it.reply {
				out.replies -= it.cost()
			}
			out.items.Drop()
		}
		out.lastData = k.Sends()
	}
	out.wantsRoom = out.items.Len() > 0 || c.life.ending
	if c.managed {
		c.postControl()
	}
	k.EndSends()

	if out.blocked {
		c.noteRoom()
	}
	if wasHeld && c.held() || out.wantsRoom && k.Shortage() != nil {
		c.changed = true
	}
	if wasHeld && c.deliverable() || c.in.writableDue {
		c.box.WakeInBatch()
	}
}

// postSmallMessages posts the run of small messages at the front of the queue.
// postMessage would do the same, at twice the cost.
func (c *Conn) postSmallMessages() {
	out, k := &c.out, c.link
	lead, most := 0, min(out.items.Len(), k.Slots())
	if c.managed {
		lead, most = wire.HeaderSize, min(most, int(c.flow.credits))
	}
	n, bytes := 0, 0
	for ; n < most; n++ {
		it := out.items.At(0)
		if it.buf != nil || it.op != nil || !k.FitsInline(lead+int(it.size)) {
			break
		}
		if frame := k.AddSmall(lead, &it.small, it.size); lead > 0 {
			c.flow.stamp(frame, wire.Begin, it.size)
		}
		if bytes += int(it.size); it.reply {
			out.replies -= it.cost()
		}
		out.items.Skip()
	}
	if n > 0 {
		out.queued -= bytes + n*itemOverhead
		out.lastData = k.Sends()
		if c.managed {
			c.flow.credits -= int32(n)
		}
		c.countSent(n, bytes)
	}
}

func (c *Conn) countSent(messages, bytes int) {
	c.clock.active = true
	c.out.messages += uint64(messages)
	c.out.bytes += uint64(bytes)
	c.r.Traffic.MessagesOut += uint64(messages)
	c.r.Traffic.BytesOut += uint64(bytes)
}

// postMessage posts the next frame of a message, and reports false if it must
// wait. It leaves out.posted at 0 after the last.
func (c *Conn) postMessage(it *item) bool {
	k, from := c.link, c.out.posted
	size, lead := it.size-from, 0
	if c.managed {
		if c.flow.credits == 0 {
			return false
		}
		size, lead = min(size, c.flow.frameSize), wire.HeaderSize
	}
	last, op := from+size == it.size, provider.OpSend
	if last && it.hasImmediate {
		op = provider.OpSendImmediate
	}

	var wr *provider.SendWR
	var header []byte
	if data := it.bytes()[from : from+size]; k.FitsInline(lead + len(data)) {
		wr = k.AddSend(op)
		header = k.Inline(wr, lead, data)
		if last && it.buf != nil {
			k.Track(wr, it.cargo())
		}
	} else if wr, header = c.postFromBuffer(it, op, lead, data); wr == nil {
		return false
	}
	wr.Immediate = it.immediate

	if c.managed {
		c.flow.credits--
		if from == 0 {
			c.flow.stamp(header, wire.Begin, it.size)
		} else {
			c.flow.stamp(header, wire.More, from)
		}
	}
	c.out.posted = from + size
	if last {
		c.out.posted = 0
		c.countSent(1, int(it.size))
	}
	return true
}

// postFromBuffer posts data, the next part of it, from registered memory, after lead bytes that it returns.
func (c *Conn) postFromBuffer(it *item, op provider.Opcode, lead int, data []byte) (*provider.SendWR, []byte) {
	k, from := c.link, int(c.out.posted)
	last := from+len(data) == int(it.size)
	inPlace := it.buf != nil && c.device.Owns(it.buf)
	if inPlace && last && from == 0 && (lead == 0 || !it.held) {
		wr := k.AddSend(op)
		k.Gather(wr, it.buf, int(it.offset)-lead, lead+len(data))
		k.Track(wr, it.cargo())
		return wr, it.buf.Mem[int(it.offset)-lead : it.offset]
	}

	// A user's buffer has no room for a header, so that goes in an SGE of its own.
	inPlace = inPlace && it.held && c.shape.link.SendSGE > 1
	copied := data
	if inPlace {
		copied = nil
	}
	frame := k.Buffer(c.device.Sends, len(copied))
	if frame == nil {
		return nil, nil
	}
	copy(frame.Mem[bufpool.Headroom:], copied)
	wr := k.AddSend(op)
	k.Gather(wr, frame, bufpool.Headroom-lead, lead+len(copied))
	if inPlace {
		k.Gather(wr, it.buf, int(it.offset)+from, len(data))
	}
	cargo := reactor.Cargo{Own: frame}
	if last && it.held {
		cargo.Held = it.buf
	} else if last && it.buf != nil {
		it.buf.Put()
	}
	k.Track(wr, cargo)
	return wr, frame.Mem[bufpool.Headroom-lead : bufpool.Headroom]
}
