package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file takes an endpoint's completed receives, on the reactor, and runs OnDatagram for them.

// arrivalOverhead is about how much memory a datagram in the inbox takes besides its bytes.
const arrivalOverhead = 256

// Datagram is one datagram from a peer.
type Datagram struct {
	// Data is the payload, without the network header. It is valid only until OnDatagram returns.
	// To keep it, copy it or call Retain.
	Data []byte
	// From is the sender. You may reply to it at once, or keep it for later.
	From Peer
	// Immediate is the sender's immediate data, if HasImmediate is set.
	Immediate    uint32
	HasImmediate bool

	serial uint32
	actor  *core
}

// Retain returns the datagram's bytes in a buffer that outlives OnDatagram. The caller owns that
// buffer, and must release or send it. Retain panics unless OnDatagram is still running for this
// datagram. [Message.Retain] has the details.
func (d Datagram) Retain() Buffer {
	return d.actor.retain(d.Data, d.serial, "qpactor: Datagram.Retain was called after OnDatagram had returned")
}

// datagramSource is what a completion says about a datagram's sender. The rest of the sender's
// address is in the network header.
type datagramSource struct {
	qpNumber     uint32
	lid          uint16
	serviceLevel uint8
	pathBits     uint8
}

// Received takes one completed receive, and reports whether the caller still holds the loop's turn,
// which is the right to act as the reactor. If the datagram has nothing to wait for, Received runs
// OnDatagram itself.
func (v *endpointEvents) Received(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) (hasTurn bool) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnCompletion, e, wc)
	size := int(wc.Length) - verbs.UDHeaderSize
	var a arrival
	a.setReceive(arrivedWhole, uint32(size), wc, buf, slot)
	a.hasHeader = wc.Flags.Has(verbs.WithGRH)
	a.source = datagramSource{
		qpNumber:     wc.SourceQP,
		lid:          wc.SourceLID,
		serviceLevel: wc.ServiceLevel,
		pathBits:     wc.PathBits,
	}
	e.actor.Lock()
	e.heldReceives++

	// A datagram that nobody has asked for is no loss, and so is not counted as dropped.
	if e.groups.filtered && !e.wantsLocked(&a) {
		e.dropDatagramAndUnlock(buf, slot)
		return true
	}
	if e.inboxIsFullLocked() || size < 0 || size > e.spec.RecvSize {
		e.countDropped(1)
		e.dropDatagramAndUnlock(buf, slot)
		return true
	}

	// A device that has no receive drops datagrams without counting them. So a slow handler may
	// hold only half of the receives, and further datagrams wait as copies.
	if 2*e.heldReceives > e.spec.RecvDepth {
		a.inReceive = false
		a.buf = bufpool.Copy(buf.Payload(size))
		copy(networkHeaderIn(a.buf), networkHeaderIn(buf))
		e.repostLocked(slot, buf)
	}
	e.inboxBytes += size + arrivalOverhead
	e.countReceivedLocked(1, size)

	// Leave the datagram in the inbox, unless the reactor can run the callback here and now.
	if !e.tryBeginDirectRunLocked() {
		*e.queueArrivalLocked() = a
		e.actor.Unlock()
		return true
	}
	e.inbox.current = a
	e.beginDeliveryLocked()
	e.deliverLocked(&e.inbox.current)
	e.endDeliveryLocked()
	return e.endDirectRunLocked()
}

func (e *Endpoint) inboxIsFullLocked() bool {
	return e.inbox.arrivals.Len() >= e.settings.MailboxSize && e.inboxBytes >= e.settings.minInboxBytes
}

func (e *Endpoint) dropDatagramAndUnlock(buf *bufpool.Buffer, slot uint32) {
	e.repostLocked(slot, buf)
	e.actor.Unlock()
}

func (e *Endpoint) repostLocked(slot uint32, buf *bufpool.Buffer) {
	e.link.Repost(slot, buf)
	e.heldReceives--
}

// deliverLocked runs the callback for one datagram, on the reactor or on a worker. On an endpoint
// of package mcast, a datagram that was sent to a group goes to that group's own callback.
func (e *Endpoint) deliverLocked(a *arrival) {
	e.inboxBytes -= int(a.size) + arrivalOverhead
	if e.life.DropsArrivals() {
		e.countDropped(1)
		return
	}
	header := a.parseHeader()
	var d Datagram
	d.Data = a.buf.Payload(int(a.size))
	d.From.Path = *e.replyPathLocked(a, &header)
	d.From.QPNumber = a.source.qpNumber
	d.From.QKey = e.qkey
	d.Immediate = a.immediate
	d.HasImmediate = a.hasImmediate
	d.serial = e.inbox.serial
	d.actor = &e.core

	if e.groups.filtered && header.Destination.IsMulticast() {
		member := e.groups.heard[header.Destination]
		if member != nil && member.spec.OnDatagram != nil {
			member.callLocked(func() { member.spec.OnDatagram(d) })
		}
		return
	}
	if e.settings.OnDatagram != nil {
		e.actor.BeginCallback()
		e.settings.OnDatagram(e, d)
		e.actor.EndCallback()
	}
}

// parseHeader returns a datagram's network header. A datagram that has stayed within an InfiniBand
// subnet has none, and gets the zero value.
func (a *arrival) parseHeader() (header verbs.UDHeader) {
	if a.hasHeader {
		header, _ = verbs.ParseUDHeader(networkHeaderIn(a.buf))
	}
	return header
}

// networkHeaderIn returns the bytes of a datagram's network header. They lie in the buffer's
// headroom, just in front of the payload.
func networkHeaderIn(buf *bufpool.Buffer) []byte {
	return buf.Mem[bufpool.Headroom-verbs.UDHeaderSize : bufpool.Headroom]
}
