package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// This file posts the messages whose bytes lie outside their outbox entry: those that are gathered
// from parts, and those that take several frames. All of it runs on the reactor.

// frameRequest is a work request for one frame, whose header has yet to be filled in.
type frameRequest struct {
	wr     *provider.SendWR
	header []byte
	// staging is the send buffer that was taken for the header and any copied bytes, or nil.
	staging *bufpool.Buffer
	// leftOver is how many of the bytes that were asked for must go in the next frame instead.
	leftOver int
}

// postFrameLocked posts a raw message, or the next frame of a managed one.
func (c *Conn) postFrameLocked(entry *outboxEntry) progress {
	outbox := &c.outbox
	total := entry.claim.Size
	offset := outbox.posted
	size := int(total - offset)
	if c.managed {
		if !c.session.MaySend(total, offset) {
			return mustWait
		}
		size = min(size, c.session.FrameSize())
	}
	isLast := offset+uint32(size) == total
	opcode := provider.OpSend
	if isLast {
		opcode = entry.extra.opcode()
	}

	request := c.addFrameLocked(entry, opcode, size)
	if request.wr == nil {
		return mustWait
	}
	size -= request.leftOver
	isLast = isLast && request.leftOver == 0
	// The opcode decides which of these two fields the device reads.
	request.wr.Immediate = entry.extra.value
	request.wr.RemoteKey = entry.extra.value
	switch {
	case !c.managed:
	case offset == 0 && request.leftOver > 0:
		c.session.StampShortStart(request.header, total)
	default:
		c.session.StampMessage(request.header, total, offset)
	}
	resources := queues.Resources{Own: request.staging}
	if isLast {
		// Requests finish in order, so the last one can hold the message's memory for all of them.
		resources.Held = entry.resources().Held
	}
	if resources.Own != nil || resources.Held != nil {
		c.link.Track(request.wr, resources)
	}

	if !isLast {
		outbox.posted += uint32(size)
		return postedSome
	}
	outbox.posted = 0
	outbox.next = cursor{}
	c.countSentLocked(1, int(total))
	return postedAll
}

// addFrameLocked adds a request for the next size bytes of a message, in the cheapest way that the
// device allows. The result has no request if the frame must wait for memory.
func (c *Conn) addFrameLocked(entry *outboxEntry, opcode provider.Opcode, size int) frameRequest {
	headerSize := c.headerSize()
	parts := entry.parts(entry.claim.Size)
	if entry.onDevice {
		return c.addDeviceFrameLocked(parts, size)
	}
	if c.mayGoInline(opcode, headerSize+size) {
		wr := c.link.AddInline(opcode, headerSize+size, nil)
		frame := c.link.Payload(wr)
		c.outbox.next.read(parts, frame[headerSize:])
		return frameRequest{wr: wr, header: frame}
	}

	// If the message is the library's own registered copy, its header fits in that copy's headroom.
	own := parts[0].raw
	if entry.own && size == int(entry.claim.Size) && c.device.Owns(own) {
		wr := c.link.AddSend(opcode)
		c.link.Gather(wr, spanWithHeader(own, headerSize, size))
		return frameRequest{wr: wr, header: headerIn(own, headerSize)}
	}
	return c.addGatheredFrameLocked(opcode, parts, size)
}

func (c *Conn) mayGoInline(opcode provider.Opcode, size int) bool {
	if opcode == provider.OpSendInvalidate && c.device.Has(provider.QuirkNoInlineInvalidate) {
		return false
	}
	return c.link.FitsInline(size)
}

// addGatheredFrameLocked adds a request for the next size bytes of parts. The device reads the
// final pieces in place, as far as they are registered and it has SGEs for them. The header and all
// earlier pieces are copied into one send buffer.
func (c *Conn) addGatheredFrameLocked(opcode provider.Opcode, parts []Buffer, size int) frameRequest {
	headerSize := c.headerSize()
	var inPlace [mostSGEs]queues.Span
	var spans, copied, unexpected int
	end := c.outbox.next
	for seen := 0; seen < size; {
		piece := end.next(parts, size-seen)
		seen += piece.Len()
		sgesUsed := spans
		if headerSize+copied > 0 {
			sgesUsed++
		}
		span, isRegistered := piece.asSource(c.device)
		if !isRegistered {
			if !c.mayCopyLocked(&piece) {
				return frameRequest{}
			}
			unexpected += unexpectedIn(&piece)
		}
		if isRegistered && sgesUsed < c.spec.SendSGE {
			inPlace[spans] = span
			spans++
		} else {
			// The copy is one SGE at the front, so it must take everything up to here.
			spans = 0
			copied = seen
		}
	}

	var request frameRequest
	if headerSize+copied > 0 {
		request.staging = c.link.Buffer(c.device.Sends, copied)
		if request.staging == nil {
			return frameRequest{}
		}
		request.header = headerIn(request.staging, headerSize)
		c.outbox.next.read(parts, request.staging.Payload(copied))
	}
	c.outbox.next = end
	c.countUnexpectedCopy(unexpected)
	request.wr = c.link.AddSend(opcode)
	if request.staging != nil {
		c.link.Gather(request.wr, spanWithHeader(request.staging, headerSize, copied))
	}
	for _, span := range inPlace[:spans] {
		c.link.Gather(request.wr, span)
	}
	return request
}

// mayCopyLocked reports whether to copy a piece that is not registered with the device. Otherwise
// the message must wait. If it can never leave, the connection ends, since later messages must not
// overtake it.
func (c *Conn) mayCopyLocked(piece *Buffer) bool {
	isPinning, err := c.pinLocked(piece)
	if err != nil {
		c.abortLocked(c.errorOf("send to", err))
	}
	return !isPinning && err == nil
}
