package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/reassembly"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Message is one message from the peer.
type Message struct {
	// Data is lent until OnMessage returns. To keep it, copy it or call Retain.
	Data []byte
	// Immediate is the sender's immediate data, if HasImmediate.
	Immediate    uint32
	HasImmediate bool

	conn   *Conn
	serial uint32
}

type arrivalKind uint8

const (
	// inReceive is a message that still sits in its receive buffer.
	inReceive arrivalKind = iota
	copied
	assembled
	written
	peerEnd
	peerLeave
)

// arrival is one thing to deliver. But for an end, each returns one credit.
type arrival struct {
	buf          *bufpool.Buffer
	parts        *reassembly.Parts
	size, slot   uint32
	immediate    uint32
	kind         arrivalKind
	hasImmediate bool
}

// inbox is bounded by the window: a peer sends only into receives, or credits, that were handed back.
type inbox struct {
	arrivals fifo.Queue[arrival]
	spent    []reactor.Spent
	current  arrival
	// retained is the buffer that Retain gave away, held until OnMessage has returned.
	retained *bufpool.Buffer
	// deliverer is the goroutine in OnMessage, while delivering.
	deliverer       goroutine.ID
	serial          uint32
	window          uint16
	delivering      bool
	greeted, paused bool
	writableDue     bool
	// plain belongs to the reactor. It is set once a receive needs no more than queueing.
	plain bool

	messages, bytes uint64
}

func (v *connReactor) Received(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	c := (*Conn)(v)
	if !c.in.plain || wc.Flags&verbs.WithImmediate != 0 {
		c.receivedWithMore(wc, buf, slot)
		return
	}
	size := wc.Length
	c.box.Lock()
	if c.managed {
		size -= wire.HeaderSize
		if !c.takeWholeMessage(buf, wc.Length) {
			c.box.Unlock()
			c.receivedWithMore(wc, buf, slot)
			return
		}
	}
	a := c.in.arrivals.Add()
	a.buf, a.size, a.slot = buf, size, slot
	c.countReceived(size)
	c.wakeForArrival()
	c.box.Unlock()
}

// receivedWithMore takes any receive. Received spares the usual ones its checks.
func (c *Conn) receivedWithMore(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	if !c.life.opened && !c.openOnData(wc, buf, slot) {
		return
	}
	if c.set.OnCompletion != nil {
		c.showCompletion(wc)
	}
	if c.out.muted {
		c.unmute()
	}
	c.in.plain = c.set.OnCompletion == nil
	a := arrival{buf: buf, slot: slot, size: wc.Length}
	if wc.Flags&verbs.WithImmediate != 0 {
		a.immediate, a.hasImmediate = wc.Immediate, true
		if wc.Opcode == verbs.CompletedWriteImmediate {
			a.kind = written
		}
	}
	if c.managed {
		c.receivedFrame(&a)
		return
	}
	c.box.Lock()
	c.arrived(&a)
	c.box.Unlock()
}

// openOnData handles data that beats the CM's word, and reports whether to go on with it.
func (c *Conn) openOnData(wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) bool {
	if c.life.listener == nil && c.phase == connecting {
		// A dialler needs the server's private data first.
		early := *wc
		c.life.stash = append(c.life.stash, func() { (*connReactor)(c).Received(&early, buf, slot) })
		return false
	}
	if c.life.listener != nil {
		c.open()
	}
	if !c.life.opened {
		c.link.Repost(slot, buf)
	}
	return c.life.opened
}

// arrived queues a message. It runs on the reactor with the lock held.
func (c *Conn) arrived(a *arrival) {
	if c.clock.active = true; a.kind != written {
		c.countReceived(a.size)
	}
	c.queueArrival(a)
}

func (c *Conn) countReceived(size uint32) {
	c.clock.active = true
	c.in.messages++
	c.in.bytes += uint64(size)
	c.r.Traffic.MessagesIn++
	c.r.Traffic.BytesIn += uint64(size)
}

func (c *Conn) queueArrival(a *arrival) {
	c.in.arrivals.Push(*a)
	c.wakeForArrival()
}

func (c *Conn) wakeForArrival() {
	if !c.in.paused || c.life.halted {
		c.box.WakeInBatch()
	}
}

// held reports whether the connection's own replies hold back its next OnMessage.
func (c *Conn) held() bool { return c.out.replies >= c.set.HighWater && c.phase < draining }

func (c *Conn) deliverable() bool {
	return c.in.arrivals.Len() > 0 && (c.life.halted || c.in.greeted && !c.in.paused && !c.held())
}

func (c *Conn) wakeIfDue() {
	if c.deliverable() {
		c.box.Wake()
	}
}

func (v *connActor) Deliver() bool {
	c := (*Conn)(v)
	c.in.deliverer = goroutine.Current()
	for n := actor.TurnBudget; n > 0 && c.deliverable(); n-- {
		a := &c.in.current
		*a = *c.in.arrivals.At(0)
		c.in.arrivals.Drop()
		c.in.delivering = true
		c.in.serial++
		switch {
		case c.life.halted:
		case a.kind <= copied && c.set.OnMessage != nil:
			data := a.buf.Payload(int(a.size))
			c.box.Unlock()
			c.set.OnMessage(c, Message{data, a.immediate, a.hasImmediate, c, c.in.serial})
			c.box.Lock()
		default:
			c.deliverOther(a)
		}
		if a.kind == inReceive {
			c.consumedReceive()
		} else {
			c.consumed()
		}
	}
	if c.out.blocked {
		c.noteRoom()
	}
	if c.in.writableDue && c.in.greeted {
		c.in.writableDue = false
		if c.set.OnWritable != nil && c.out.refusal == nil {
			c.box.Unlock()
			c.set.OnWritable(c)
			c.box.Lock()
		}
	}
	if c.phase == destroyed && c.in.arrivals.Len() == 0 && !c.life.over {
		// Tasks that renew themselves must not keep OnClose away.
		if c.box.Seal(); c.box.Tasks() == 0 {
			c.sayGoodbye()
		}
	}
	return c.deliverable() || c.in.writableDue && c.in.greeted
}

// deliverOther is called, and returns, with the lock held.
func (c *Conn) deliverOther(a *arrival) {
	switch {
	case a.kind == assembled && c.set.OnMessage != nil:
		if a.parts != nil {
			c.box.Unlock()
			whole := a.parts.Join(int(a.size))
			c.box.Lock()
			a.buf, a.parts = whole, nil
		}
		m := Message{a.buf.Payload(int(a.size)), a.immediate, a.hasImmediate, c, c.in.serial}
		c.box.Unlock()
		c.set.OnMessage(c, m)
		c.box.Lock()
	case a.kind == written && c.set.OnWriteImmediate != nil:
		c.box.Unlock()
		c.set.OnWriteImmediate(c, WriteNotice{a.immediate, int(a.size)})
		c.box.Lock()
	case a.kind == peerEnd && c.set.OnEOF != nil && !c.life.leaving:
		// After our own close, the peer's end is only its answer.
		c.box.Unlock()
		c.set.OnEOF(c)
		c.box.Lock()
	case a.kind >= peerEnd:
		c.refuseSendsWith(errPeerClosed)
		c.closeLocked(true)
	}
}

// consumedReceive is consumed for an arrival that has kept its receive buffer.
func (c *Conn) consumedReceive() {
	dropRetained(&c.in.retained)
	c.in.delivering = false
	c.in.spent = append(c.in.spent, reactor.Spent{Buf: c.in.current.buf, Slot: c.in.current.slot})
	c.flow.owed++
	c.touch()
}

// consumed frees what the current arrival holds. The lock must be held.
func (c *Conn) consumed() {
	a := &c.in.current
	c.in.delivering = false
	dropRetained(&c.in.retained)
	switch {
	case a.kind >= peerEnd:
		return
	case a.kind == inReceive || a.kind == written && a.buf != nil:
		c.consumedReceive()
		return
	case a.parts != nil:
		a.parts.Discard()
	case a.buf != nil:
		a.buf.Put()
	}
	if a.kind == assembled {
		c.flow.assembled -= int64(a.size)
	}
	a.buf, a.parts = nil, nil
	c.flow.owed++
	c.touch()
}

// Messages up to this size are cheaper to copy than to give a new receive buffer for.
const retainByCopy = 512

// Retain keeps the message's bytes beyond OnMessage, in a buffer that the
// caller must release or send. It copies them only if they are few or receive
// buffers are short; either way, use the buffer's bytes from then on.
//
// It panics unless OnMessage is still running for this message.
func (m Message) Retain() Buffer {
	c := m.conn
	if c == nil {
		// A message made by hand, as in a handler's unit test.
		return lend(bufpool.Copy(m.Data), len(m.Data))
	}
	c.box.Lock()
	live := c.in.delivering && c.in.serial == m.serial
	var kept *bufpool.Buffer
	if live && len(m.Data) > retainByCopy {
		kept = c.detachCurrent(m.Data)
	}
	c.box.Unlock()
	if !live {
		panic("qpactor: Message.Retain was called after OnMessage had returned")
	}
	if kept == nil {
		return lend(bufpool.Copy(m.Data), len(m.Data))
	}
	return lendAndHold(kept, len(m.Data), &c.in.retained)
}

func lendAndHold(kept *bufpool.Buffer, size int, holder **bufpool.Buffer) Buffer {
	b := lend(kept, size)
	kept.Hold(b.ticket)
	*holder = kept
	return b
}

func dropRetained(holder **bufpool.Buffer) {
	if *holder != nil {
		(*holder).Drop()
		*holder = nil
	}
}

// detachCurrent takes the current message's buffer, if data is its payload and it can be spared.
func (c *Conn) detachCurrent(data []byte) *bufpool.Buffer {
	a := &c.in.current
	kept := a.buf
	if kept == nil || &kept.Mem[bufpool.Headroom] != &data[0] {
		return nil
	}
	if a.kind != inReceive {
		a.buf = nil
		return kept
	}
	spare := c.device.SpareReceive(c.shape.link.RecvSize)
	if spare == nil {
		return nil
	}
	a.buf = spare
	return kept
}

// Pause stops OnMessage, OnWriteImmediate and OnEOF until Resume. The peer is soon held
// back too; on a raw kernel iWARP connection it overruns instead. If the
// connection ends meanwhile, OnClose waits behind the messages that are left.
// After Close it does nothing.
func (c *Conn) Pause() {
	c.box.Lock()
	defer c.box.Unlock()
	c.in.paused = !c.life.leaving
}

// Resume undoes Pause.
func (c *Conn) Resume() {
	c.box.Lock()
	defer c.box.Unlock()
	c.in.paused = false
	c.wakeIfDue()
}
