package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// FrameSize returns the largest message that goes to a managed peer in one piece, and so need not be
// assembled: the peer's Config.RecvSize, which is followed up to this side's own, or else 8 to 64 KiB as memory allows.
// It is 0 on a raw connection. Any goroutine may call it once the connection is open.
func (c *Conn) FrameSize() int {
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.session.FrameSize()
}

// The rest of this file runs on the reactor. It turns a message that is not small into work requests.

// postFrameLocked posts a raw message, or the next frame of a managed one.
func (c *Conn) postFrameLocked(it *item) progress {
	out, k, from := &c.outbox, c.link, c.outbox.posted
	size, lead := int(it.size-from), 0
	if c.managed {
		if !c.session.MaySend(it.size, from) {
			return mustWait
		}
		size, lead = min(size, c.session.FrameSize()), wire.HeaderSize
	}
	last, op := from+uint32(size) == it.size, provider.OpSend
	if last {
		op = it.extra.opcode()
	}

	var wr *provider.SendWR
	var header []byte
	var resources queues.Resources
	inline := k.FitsInline(lead+size) && (op != provider.OpSendInvalidate || !c.device.Has(provider.QuirkNoInlineInvalidate))
	if parts := it.parts(it.size); inline {
		wr = k.AddInline(op, lead+size, nil)
		header = k.Payload(wr)
		out.next.read(parts, header[lead:])
	} else if own := parts[0].raw; it.own && from == 0 && last && c.device.Owns(own) {
		wr, header = k.AddSend(op), own.Mem[bufpool.Headroom-lead:]
		k.Gather(wr, queues.SpanOf(own, bufpool.Headroom-lead, lead+size))
	} else if wr, resources.Own = c.gatherFrameLocked(op, parts, lead, size); wr == nil {
		return mustWait
	} else if resources.Own != nil {
		header = resources.Own.Mem[bufpool.Headroom-lead:]
	}
	wr.Immediate, wr.RemoteKey = it.extra.value, it.extra.value
	if c.managed {
		c.session.StampMessage(header, it.size, from)
	}
	if last {
		resources.Held = it.resources().Held
	}
	if resources.Own != nil || resources.Held != nil {
		k.Track(wr, resources)
	}
	if out.posted += uint32(size); !last {
		return postedSome
	}
	out.posted, out.next = 0, cursor{}
	c.countSentLocked(1, int(it.size))
	return postedAll
}

// gatherFrameLocked adds a request for the next size bytes of parts, after lead bytes
// for a header. The header, and all up to the last piece that the device cannot take
// in place, go into a pool buffer, which it returns. The request is nil if it must wait.
func (c *Conn) gatherFrameLocked(op provider.Opcode, parts []Buffer, lead, size int) (*provider.SendWR, *bufpool.Buffer) {
	var spans [mostSGEs]queues.Span
	k, after, inPlace, copied := c.link, c.outbox.next, 0, 0
	for seen := 0; seen < size; {
		piece := after.next(parts, size-seen)
		seen += piece.Len()
		if span, ok := piece.asSource(c.device); ok && inPlace+min(lead+copied, 1) < c.spec.SendSGE {
			spans[inPlace] = span
			inPlace++
		} else {
			inPlace, copied = 0, seen
		}
	}
	var frame *bufpool.Buffer
	if lead+copied > 0 {
		if frame = k.Buffer(c.device.Sends, copied); frame == nil {
			return nil, nil
		}
		c.outbox.next.read(parts, frame.Payload(copied))
	}
	c.outbox.next = after
	wr := k.AddSend(op)
	if frame != nil {
		k.Gather(wr, queues.SpanOf(frame, bufpool.Headroom-lead, lead+copied))
	}
	for _, span := range spans[:inPlace] {
		k.Gather(wr, span)
	}
	return wr, frame
}
