package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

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

	serial   uint32
	endpoint *Endpoint
}

// delivery is a datagram in the mailbox. Its network header is in buf's headroom.
type delivery struct {
	buf  *bufpool.Buffer
	wc   verbs.Completion
	slot uint32
	// copied means that buf is not the slot's, which has been posted again.
	copied bool
}

func (d *delivery) size() int { return int(d.wc.Length) - verbs.UDHeaderSize }

func headerOf(buf *bufpool.Buffer) []byte {
	return buf.Mem[bufpool.Headroom-verbs.UDHeaderSize : bufpool.Headroom]
}

// parseHeader gives the zero header to a datagram within an InfiniBand subnet, which has none.
func parseHeader(wc *verbs.Completion, buf *bufpool.Buffer) (header verbs.UDHeader) {
	if wc.Flags.Has(verbs.WithGRH) {
		header, _ = verbs.ParseUDHeader(headerOf(buf))
	}
	return header
}

type mailbox struct {
	arrivals fifo.Queue[delivery]
	spent    []reactor.Spent
	// lent counts the receives that are not with the device.
	lent    int
	current delivery
	// retained is the buffer that Retain gave away, held until OnDatagram has returned.
	retained *bufpool.Buffer
	// destination is current's, and belongs to the actor. header belongs to the reactor.
	destination verbs.GID
	header      verbs.UDHeader
	// deliverer is the goroutine in OnDatagram, while delivering.
	deliverer                        goroutine.ID
	serial                           uint32
	delivering, greeted, writableDue bool

	received, bytes, dropped uint64
}

func (v *endpointReactor) Received(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	e := (*Endpoint)(v)
	if e.set.OnCompletion != nil {
		e.showCompletion(wc)
	}
	wanted := true
	if guest := e.guest.Load(); guest != nil {
		e.in.header = parseHeader(wc, buf)
		wanted = (*guest).Wants(&e.in.header, wc.SourceQP)
	}
	size := int(wc.Length) - verbs.UDHeaderSize

	e.box.Lock()
	defer e.box.Unlock()
	e.in.lent++
	if wanted && (e.in.arrivals.Len() >= e.set.MailboxSize || size < 0 || size > e.spec.RecvSize) {
		wanted = false
		e.countDrop()
	}
	if !wanted {
		e.repost(slot, buf)
		return
	}
	d := e.in.arrivals.Add()
	d.buf, d.wc, d.slot = buf, *wc, slot
	// The device drops unseen when it has no receive, so a slow handler may keep only half of them.
	if 2*e.in.lent > e.spec.RecvDepth {
		d.buf, d.copied = bufpool.Copy(buf.Payload(size)), true
		copy(headerOf(d.buf), headerOf(buf))
		e.repost(slot, buf)
	}
	e.in.received++
	e.in.bytes += uint64(size)
	e.r.Traffic.MessagesIn++
	e.r.Traffic.BytesIn += uint64(size)
	e.box.WakeInBatch()
}

// repost runs on the reactor, with the lock held.
func (e *Endpoint) repost(slot uint32, buf *bufpool.Buffer) {
	if e.repair.active && e.phase < draining {
		e.in.spent = append(e.in.spent, reactor.Spent{Buf: buf, Slot: slot})
		return
	}
	e.in.lent--
	e.link.Repost(slot, buf)
}

// repostSpent runs on the reactor, with the lock held.
func (e *Endpoint) repostSpent() {
	if e.repair.active && e.phase < draining {
		return
	}
	for _, spent := range e.in.spent {
		e.repost(spent.Slot, spent.Buf)
	}
	clear(e.in.spent)
	e.in.spent = e.in.spent[:0]
}

func (e *Endpoint) countDrop() {
	e.in.dropped++
	e.r.Counters.Dropped.Add(1)
}

// held reports whether the endpoint's own replies hold back its next OnDatagram.
func (e *Endpoint) held() bool { return e.out.replies >= e.set.HighWater && e.phase < draining }

func (e *Endpoint) deliverable() bool {
	return e.in.arrivals.Len() > 0 && (e.discarding() || e.in.greeted && !e.held())
}

func (e *Endpoint) discarding() bool { return e.life.halted || e.phase == destroyed && !e.life.opened }

func (v *endpointActor) Deliver() bool {
	e := (*Endpoint)(v)
	e.in.deliverer = goroutine.Current()
	for n := actor.TurnBudget; n > 0 && e.deliverable(); n-- {
		e.in.current = e.in.arrivals.Pop()
		e.in.delivering = true
		e.in.serial++
		if e.discarding() {
			e.countDrop()
		} else if e.set.OnDatagram != nil {
			d, serial := e.in.current, e.in.serial
			e.box.Unlock()
			e.deliver(&d, serial)
			e.box.Lock()
		}
		e.consumed()
	}
	if e.out.blocked {
		e.noteRoom()
	}
	if e.in.writableDue && e.in.greeted {
		e.in.writableDue = false
		if e.out.refusal == nil {
			e.box.Unlock()
			e.set.OnWritable(e)
			e.box.Lock()
		}
	}
	if e.phase == destroyed && e.in.arrivals.Len() == 0 && e.life.unanswered == 0 && !e.life.over {
		if e.box.Seal(); e.box.Tasks() == 0 {
			e.sayGoodbye()
		}
	}
	return e.deliverable() || e.in.writableDue && e.in.greeted
}

func (e *Endpoint) deliver(d *delivery, serial uint32) {
	header := parseHeader(&d.wc, d.buf)
	e.in.destination = header.Destination
	datagram := Datagram{Data: d.buf.Payload(d.size()), From: e.sender(&d.wc, &header, headerOf(d.buf)), serial: serial, endpoint: e}
	if d.wc.Flags.Has(verbs.WithImmediate) {
		datagram.Immediate, datagram.HasImmediate = d.wc.Immediate, true
	}
	e.set.OnDatagram(e, datagram)
}

// consumed frees what the current datagram holds. The lock must be held.
func (e *Endpoint) consumed() {
	d := &e.in.current
	dropRetained(&e.in.retained)
	switch {
	case d.buf == nil:
	case d.copied || e.phase == destroyed:
		d.buf.Put()
	default:
		e.in.spent = append(e.in.spent, reactor.Spent{Buf: d.buf, Slot: d.slot})
		e.touch()
	}
	d.buf, e.in.delivering = nil, false
}

// Retain keeps the datagram's bytes beyond OnDatagram, as [Message.Retain] does.
// It panics unless OnDatagram is still running for this datagram.
func (d Datagram) Retain() Buffer {
	e := d.endpoint
	if e == nil {
		return Message{Data: d.Data}.Retain()
	}
	e.box.Lock()
	live := e.in.delivering && e.in.serial == d.serial
	var kept *bufpool.Buffer
	if now := &e.in.current; live && len(d.Data) > retainByCopy && now.buf != nil && &now.buf.Mem[bufpool.Headroom] == &d.Data[0] {
		if now.copied {
			kept, now.buf = now.buf, nil
		} else if spare := e.device.SpareReceive(e.spec.RecvSize); spare != nil {
			kept, now.buf = now.buf, spare
		}
	}
	e.box.Unlock()
	if !live {
		panic("qpactor: Datagram.Retain was called after OnDatagram had returned")
	}
	if kept == nil {
		return lend(bufpool.Copy(d.Data), len(d.Data))
	}
	return lendAndHold(kept, len(d.Data), &e.in.retained)
}
