package qpactor

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

const (
	smallMessage = len(reactor.Small{})
	// itemOverhead is what an entry costs besides its bytes, so that empty messages are bounded too.
	itemOverhead = 64
	// A handler's replies may reach this many times the high-water mark.
	replyCapFactor = 4
)

// item is a message or an operation in the send queue.
type item struct {
	// buf holds a message from offset on. A small one is in small instead.
	buf          *bufpool.Buffer
	op           *operation
	size, offset uint32
	immediate    uint32
	hasImmediate bool
	// held means that buf came from the user, and reply that OnMessage queued it.
	held, reply bool
	small       reactor.Small
}

func (it *item) cost() int { return int(it.size) + itemOverhead }

func (it *item) bytes() []byte {
	if it.buf == nil {
		return it.small[:it.size]
	}
	return it.buf.Mem[it.offset : it.offset+it.size]
}

func (it *item) cargo() (cargo reactor.Cargo) {
	if it.op != nil {
		cargo.Work = it.op
	}
	if it.held {
		cargo.Held = it.buf
	} else {
		cargo.Own = it.buf
	}
	return cargo
}

// outbox is the send queue. Any goroutine adds to it, and the reactor posts from it.
type outbox struct {
	items fifo.Queue[item]
	// queued is the cost of the items, and replies that of those that are replies.
	queued, replies int
	limit           int
	// refusal is set once nothing more is accepted.
	refusal error
	// posted is how much of the first item the device already has.
	posted uint32
	// lastData counts the link's requests up to the latest that was the user's.
	lastData   uint32
	unanswered int32
	// blocked is set from an ErrWouldBlock until there is room.
	blocked          bool
	reads, readDepth uint8
	// These two belong to the reactor.
	wantsRoom, muted bool

	messages, bytes uint64
	room            chan struct{}
}

func (o *outbox) wakeWaiters() {
	if o.room != nil {
		close(o.room)
		o.room = nil
	}
}

func (o *outbox) takeAll() (all []reactor.Cargo) {
	for o.items.Len() > 0 {
		all = append(all, o.items.At(0).cargo())
		o.items.Drop()
	}
	o.items.Trim()
	o.queued, o.replies = 0, 0
	return all
}

// admit decides whether a message of size bytes may be queued. The lock must be held.
func (c *Conn) admit(size int) (reply bool, err error) {
	if reply = c.isReply(); !c.hasRoom(size, reply) {
		return false, c.refusal(size)
	}
	return reply, nil
}

func (c *Conn) isReply() bool { return c.in.delivering && c.in.deliverer == goroutine.Current() }

func (c *Conn) hasRoom(size int, reply bool) bool {
	used := c.out.queued
	if reply {
		used = c.out.replies / replyCapFactor
	}
	return used < c.set.HighWater && size <= c.out.limit && c.out.refusal == nil
}

// refusal says why there is no room.
func (c *Conn) refusal(size int) error {
	switch {
	case c.out.refusal != nil:
		return c.out.refusal
	case size > c.out.limit:
		return c.tooLarge(size)
	}
	c.out.blocked = true
	return ErrWouldBlock
}

func (c *Conn) tooLarge(size int) error {
	whose := "the lower Config.MaxMessageSize of the two ends"
	if !c.managed {
		whose = "the least of Config.MaxMessageSize, the port's limit and half the memory that can be registered"
	}
	return c.errorOf("send to", fmt.Errorf("%w: %d bytes, and the limit is %d, %s", ErrTooLarge, size, c.out.limit, whose))
}

// enqueue adds an admitted item. The lock must be held.
func (c *Conn) enqueue(size int, reply bool) *item {
	it := c.out.items.Add()
	it.size, it.reply = uint32(size), reply
	c.out.queued += it.cost()
	if reply {
		c.out.replies += it.cost()
	}
	c.touch()
	return it
}

// noteRoom ends a would-block if the queues have drained enough. The lock must be held.
func (c *Conn) noteRoom() {
	if c.out.queued > c.set.HighWater/2 {
		return
	}
	// A waiter may be the very callback that the backlog is stuck behind.
	c.out.wakeWaiters()
	if c.backlog() <= actor.MaxTasks/2 {
		c.out.blocked = false
		c.in.writableDue = c.set.OnWritable != nil
	}
}

// Send queues a copy of data as one message, and never waits. Messages arrive
// in order, or the connection ends with an error.
//
// Once Config.HighWater bytes are queued it gives [ErrWouldBlock], and
// OnWritable follows. Replies, which the connection's own OnMessage or OnWriteImmediate
// sends, are taken until they alone reach four times that; while they exceed
// it, the next OnMessage is held back. So a handler that replies need not
// expect ErrWouldBlock. A connection that is ending gives [net.ErrClosed].
func (c *Conn) Send(data []byte) error {
	if len(data) > smallMessage {
		return c.sendCopy(data, 0, false)
	}
	c.box.Lock()
	reply := c.isReply()
	if !c.hasRoom(len(data), reply) {
		err := c.refusal(len(data))
		c.box.Unlock()
		return err
	}
	copy(c.enqueue(len(data), reply).small[:], data)
	c.box.Unlock()
	return nil
}

// SendImmediate is [Conn.Send] with 32 bits of immediate data. Kernel iWARP gives [errors.ErrUnsupported].
func (c *Conn) SendImmediate(data []byte, immediate uint32) error {
	if err := c.require(provider.CapSendImmediate, "immediate data"); err != nil {
		return c.errorOf("send to", err)
	}
	return c.sendCopy(data, immediate, true)
}

func (c *Conn) require(capability provider.Capabilities, what string) error {
	c.box.Lock()
	link := c.link
	c.box.Unlock()
	if !c.device.Can(capability) || link != nil && !link.Can(capability) {
		return fmt.Errorf("%s or its peer has no %s: %w", c.device.Info.Name, what, errors.ErrUnsupported)
	}
	return nil
}

func (c *Conn) sendCopy(data []byte, immediate uint32, hasImmediate bool) error {
	c.box.Lock()
	_, err := c.admit(len(data))
	// A message that will go out soon, and in one piece, is copied just once: into registered memory.
	direct := err == nil && c.out.queued < c.device.LinkShare && (!c.managed || len(data) <= int(c.flow.frameSize))
	c.box.Unlock()
	if err != nil {
		return err
	}
	var buf *bufpool.Buffer
	if direct && c.device.Budgets.Roomy() {
		buf = c.device.Sends.TryGet(len(data))
	}
	if buf == nil {
		buf = bufpool.Plain(len(data))
	}
	copy(buf.Payload(len(data)), data)

	c.box.Lock()
	reply, err := c.admit(len(data))
	if err == nil {
		it := c.enqueue(len(data), reply)
		it.buf, it.offset, it.immediate, it.hasImmediate = buf, bufpool.Headroom, immediate, hasImmediate
	}
	c.box.Unlock()
	if err != nil {
		buf.Put()
	}
	return err
}

// SendBuffer is [Conn.Send] without the copy. If it succeeds it takes the
// whole buffer, even given a slice of it, and releases it when the device is
// done. After an error the buffer is still the caller's. One from another loop
// or device works too, by a copy.
func (c *Conn) SendBuffer(b Buffer) error {
	c.box.Lock()
	defer c.box.Unlock()
	reply, err := c.admit(b.Len())
	if err != nil {
		return err
	}
	if b.raw == nil || !b.raw.Take(b.ticket) {
		return c.errorOf("send to", ErrReleased)
	}
	it := c.enqueue(b.Len(), reply)
	it.buf, it.offset, it.held = b.raw, b.offset, true
	return nil
}

// SendContext is [Conn.Send] that waits for room instead of giving
// [ErrWouldBlock]. If ctx ends first, nothing has been sent.
// An inline callback cannot wait, and gets an error where it would have to.
func (c *Conn) SendContext(ctx context.Context, data []byte) error {
	for {
		err := c.Send(data)
		if !errors.Is(err, ErrWouldBlock) {
			return err
		}
		if err := c.awaitRoom(ctx); err != nil {
			return c.errorOf("send to", err)
		}
	}
}

// awaitRoom follows an ErrWouldBlock, and returns when it is worth trying again.
func (c *Conn) awaitRoom(ctx context.Context) error {
	if err := c.r.MayWait(); err != nil {
		return err
	}
	c.box.Lock()
	if !c.out.blocked || c.out.queued <= c.set.HighWater/2 {
		c.box.Unlock()
		return nil
	}
	if c.out.room == nil {
		c.out.room = make(chan struct{})
	}
	room := c.out.room
	c.box.Unlock()
	select {
	case <-room:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("waiting for the peer to take what is queued: %w", context.Cause(ctx))
	}
}
