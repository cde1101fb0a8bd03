package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// This file turns messages into work requests. To post one here is to add it to the device's batch,
// which the reactor hands to the device soon afterwards. All of it runs on the reactor.
//
// A managed frame is a header and a payload. The functions that add a request leave room for the
// header and return that room, so that the session can fill it in once the request is sure to go.
// On a raw connection the header's size is 0.

// noHeader is the size of the header of a WRITE or a datagram, neither of which is a frame.
const noHeader = 0

// postCopyLocked posts a copy of a message that fits one frame, and reports false if it must wait.
// A reply comes here straight from Send, and a small message that has waited comes from the outbox.
func (c *Conn) postCopyLocked(data []byte) bool {
	if !c.link.HasRoom() || (c.managed && c.session.Credits() == 0) {
		return false
	}
	headerSize := c.headerSize()
	if c.link.FitsInline(headerSize + len(data)) {
		wr := c.link.AddInline(provider.OpSend, headerSize, data)
		if c.managed {
			c.session.StampMessage(c.link.Payload(wr), uint32(len(data)), 0)
		}
	} else if !c.postBufferedCopyLocked(headerSize, data) {
		return false
	}
	c.outbox.lastData = c.link.Sends()
	c.countSentLocked(1, len(data))
	return true
}

// postBufferedCopyLocked posts a message that is too long to go inline, from a send buffer. It
// reports false if there is no buffer now.
func (c *Conn) postBufferedCopyLocked(headerSize int, data []byte) bool {
	header := c.addCopy(headerSize, data)
	if header == nil {
		return false
	}
	if c.managed {
		c.session.StampMessage(header, uint32(len(data)), 0)
	}
	return true
}

func (c *Conn) headerSize() int {
	if c.managed {
		return wire.HeaderSize
	}
	return 0
}

// countSentLocked adds to the connection's and the loop's totals.
func (c *Conn) countSentLocked(messages, bytes int) {
	c.activity.message = true
	c.outbox.messages += uint64(messages)
	c.outbox.bytes += uint64(bytes)
	traffic := &c.reactor.Traffic
	traffic.MessagesOut += uint64(messages)
	traffic.BytesOut += uint64(bytes)
}

// addCopy adds a SEND of a copy of data, which it makes in a send buffer. It returns the header,
// or nil if there is no buffer now. The link must have room.
func (c *Conn) addCopy(headerSize int, data []byte) (header []byte) {
	buf := c.link.Buffer(c.device.Sends, len(data))
	if buf == nil {
		return nil
	}
	copy(buf.Payload(len(data)), data)
	return c.addBuffer(headerSize, buf, len(data))
}

// addBuffer adds a SEND of the first size bytes of a send buffer, which it takes over. It returns
// the header. The link must have room.
func (c *Conn) addBuffer(headerSize int, buf *bufpool.Buffer, size int) (header []byte) {
	wr := c.link.AddSend(provider.OpSend)
	c.link.Gather(wr, spanWithHeader(buf, headerSize, size))
	c.link.Track(wr, queues.Resources{Own: buf})
	return headerIn(buf, headerSize)
}

// addEmptyFrame adds a managed frame with no payload. It returns the header, or nil if the frame
// must wait.
func (c *Conn) addEmptyFrame() (header []byte) {
	if !c.link.HasRoom() {
		return nil
	}
	if !c.link.FitsInline(wire.HeaderSize) {
		return c.addCopy(wire.HeaderSize, nil)
	}
	wr := c.link.AddInline(provider.OpSend, wire.HeaderSize, nil)
	return c.link.Payload(wr)
}

// headerIn returns where a header goes in a buffer's headroom, just in front of its payload.
func headerIn(buf *bufpool.Buffer, headerSize int) []byte {
	return buf.Mem[bufpool.Headroom-headerSize:]
}

// spanWithHeader returns that header and the first size bytes of the payload, as one SGE.
func spanWithHeader(buf *bufpool.Buffer, headerSize, size int) queues.Span {
	return queues.SpanOf(buf, bufpool.Headroom-headerSize, headerSize+size)
}
