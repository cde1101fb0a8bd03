package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// arrivalOverhead is about what a datagram in the mailbox takes besides its bytes.
const arrivalOverhead = 256

// Datagram is one datagram from a peer.
type Datagram struct {
	// Data is the payload, without the network header. It is lent until
	// OnDatagram returns. To keep it, copy it or call Retain.
	Data []byte
	// From is the sender, to reply to or to keep.
	From Peer
	// Immediate is the sender's immediate data, if HasImmediate.
	Immediate    uint32
	HasImmediate bool

	serial uint32
	actor  *core
}

// Retain keeps the datagram's bytes beyond OnDatagram, as [Message.Retain] does.
// It panics unless OnDatagram is still running for this datagram.
func (d Datagram) Retain() Buffer {
	return d.actor.retain(d.Data, d.serial, "qpactor: Datagram.Retain was called after OnDatagram had returned")
}

// datagramSource is what a completion says of a datagram's sender. The rest is in the network header.
type datagramSource struct {
	qp                     uint32
	lid                    uint16
	serviceLevel, pathBits uint8
}

// headerOf returns a received datagram's network header, which lies in its buffer's headroom.
func headerOf(buf *bufpool.Buffer) []byte {
	return buf.Mem[bufpool.Headroom-verbs.UDHeaderSize : bufpool.Headroom]
}

// parseHeader gives the zero header to a datagram within an InfiniBand subnet, which has none.
func (a *arrival) parseHeader() (header verbs.UDHeader) {
	if a.hasHeader {
		header, _ = verbs.ParseUDHeader(headerOf(a.buf))
	}
	return header
}

func (v *endpointEvents) Received(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) (hasTurn bool) {
	e := (*Endpoint)(v)
	observe(&e.core, e.settings.OnCompletion, e, wc)
	size := int(wc.Length) - verbs.UDHeaderSize
	var a arrival
	a.setReceive(arrivedWhole, uint32(size), wc, buf, slot)
	a.hasHeader = wc.Flags.Has(verbs.WithGRH)
	a.source = datagramSource{wc.SourceQP, wc.SourceLID, wc.ServiceLevel, wc.PathBits}

	e.actor.Lock()
	e.lent++
	switch {
	case e.groups.filtered && !e.wantsLocked(&a):
	case e.mailboxIsFullLocked() || size < 0 || size > e.spec.RecvSize:
		e.countDropped(1)
	default:
		// The device drops unseen when it has no receive, so a slow handler may keep only half of them.
		a.inReceive = 2*e.lent <= e.spec.RecvDepth
		if !a.inReceive {
			a.buf = bufpool.Copy(buf.Payload(size))
			copy(headerOf(a.buf), headerOf(buf))
			e.repostLocked(slot, buf)
		}
		e.mailboxBytes += size + arrivalOverhead
		e.countReceivedLocked(1, size)
		if e.tryBeginDirectRunLocked() {
			e.inbox.current = a
			e.beginDeliveryLocked()
			e.deliverLocked(&e.inbox.current)
			e.endDeliveryLocked()
			return e.endDirectRunLocked()
		}
		*e.queueArrivalLocked() = a
		e.actor.Unlock()
		return true
	}
	e.repostLocked(slot, buf)
	e.actor.Unlock()
	return true
}

func (e *Endpoint) repostLocked(slot uint32, buf *bufpool.Buffer) {
	e.link.Repost(slot, buf)
	e.lent--
}

func (e *Endpoint) mailboxIsFullLocked() bool {
	return e.inbox.arrivals.Len() >= e.settings.MailboxSize && e.mailboxBytes >= e.settings.leastMailboxBytes
}

// countDropped may be called from any goroutine.
func (e *Endpoint) countDropped(count uint64) {
	e.dropped.Add(count)
	e.reactor.Counters.Dropped.Add(count)
}

func (e *Endpoint) deliverLocked(a *arrival) {
	e.mailboxBytes -= int(a.size) + arrivalOverhead
	if e.life.DropsArrivals() {
		e.countDropped(1)
		return
	}
	header := a.parseHeader()
	var d Datagram
	d.Data, d.Immediate, d.HasImmediate = a.buf.Payload(int(a.size)), a.immediate, a.hasImmediate
	d.From.Path, d.From.QPNumber, d.From.QKey = *e.pathBackLocked(a, &header), a.source.qp, e.qkey
	d.serial, d.actor = e.inbox.serial, &e.core
	if e.groups.filtered && header.Destination.IsMulticast() {
		if m := e.groups.heard[header.Destination]; m != nil && m.spec.OnDatagram != nil {
			m.callLocked(func() { m.spec.OnDatagram(d) })
		}
	} else if e.settings.OnDatagram != nil {
		e.actor.BeginCallback()
		e.settings.OnDatagram(e, d)
		e.actor.EndCallback()
	}
}
