package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// This file turns datagrams into work requests in the device's batch. All of it runs on the
// reactor.

// postDatagramLocked posts a datagram, and reports false if it must wait. The datagram must have
// its address handle, and the link must have room.
func (e *Endpoint) postDatagramLocked(d *outgoingDatagram) bool {
	link := e.link
	if !link.RoomForAddress() {
		// The batch can take more addresses once it has been posted.
		e.scheduleFlushLocked()
		return false
	}
	var wr *provider.SendWR
	if link.FitsInline(int(d.claim.Size)) && !d.onDevice {
		wr = link.AddInline(d.extra.opcode(), noHeader, d.payload())
	} else {
		span, ok := e.registeredSpanLocked(d)
		if !ok {
			return false
		}
		wr = link.AddSend(d.extra.opcode())
		link.Gather(wr, span)
	}
	wr.Immediate = d.extra.value
	wr.RemoteQP = d.to.QPNumber
	wr.RemoteKey = d.to.QKey
	link.Address(wr, handle.Get[provider.AH](d.handle.AH))
	return true
}

// registeredSpanLocked returns a datagram's bytes as one SGE. If they are not in registered memory,
// it first moves them to a send buffer. It reports false if there is no such buffer now, and
// BufferAvailable then says when to try again. It also reports false until their region is pinned.
func (e *Endpoint) registeredSpanLocked(d *outgoingDatagram) (queues.Span, bool) {
	if span, registered := d.one[0].asSource(e.device); registered {
		return span, true
	}
	isPinning, err := e.pinLocked(&d.one[0])
	if err != nil {
		// The flush fails the datagram.
		e.scheduleFlushLocked()
	}
	if isPinning || err != nil {
		return queues.Span{}, false
	}
	size := int(d.claim.Size)
	buf := e.link.Buffer(e.device.Sends, size)
	if buf == nil {
		return queues.Span{}, false
	}
	copy(buf.Payload(size), d.payload())
	e.countUnexpectedCopy(unexpectedIn(&d.one[0]))
	d.discardContent()
	d.adopt(buf, size)
	return queues.SpanOf(buf, bufpool.Headroom, size), true
}
