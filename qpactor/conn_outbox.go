package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

// outbox is a connection's send queue. Any goroutine adds to it, and the reactor posts from it.
// The actor's lock guards it.
type outbox struct {
	entries        fifo.Queue[outboxEntry]
	largestMessage int
	// posted is how many bytes of the first message the device already has. The rest begins at
	// next.
	posted uint32
	next   cursor
	// lastData is the number of the link's latest request that was the user's data, and not a
	// flush, a ping or another control frame.
	lastData uint32
	// reads counts the READs and atomics that the device has, and readDepth is their limit.
	reads     uint8
	readDepth uint8

	// isWaiting and awaitsDialler belong to the reactor. isWaiting is set if a completion, or a
	// frame from the peer, may let a flush get further. awaitsDialler holds back an acceptor that
	// must not send first.
	isWaiting     bool
	awaitsDialler bool
	// lastWasBatched is set if the latest message to leave the queue was posted together with
	// others.
	lastWasBatched bool
	// lastWasLongRun is set if that message joined a long run of a stream's writes.
	lastWasLongRun bool
	// hasGrown is set while the queue has memory to give back once it falls idle.
	hasGrown bool

	// messages and bytes count all that has been sent.
	messages uint64
	bytes    uint64

	// The queue begins in this array, so that one message at a time touches no other memory.
	firstEntry [1]outboxEntry
	transfers  transfers
	// withdrawn counts the entries whose operation has been given up. They hold nothing.
	withdrawn int
	// packed counts the messages that share the entry of an earlier one.
	packed int
}

// outboxEntry is a message, a pack of messages, or a one-sided operation.
type outboxEntry struct {
	// op is set for an operation. It keeps its own claim, because it can be withdrawn.
	op    *operation
	claim flow.Claim
	// pack is set if the entry is a pack (conn_pack.go), and then holds the bytes in place of
	// content. The buffer can take packRoom bytes.
	pack     *bufpool.Buffer
	packRoom uint32
	// streamWrites counts the calls of SendStream whose bytes the message has, up to its type's
	// limit.
	streamWrites uint8
	extra        sendExtra
	content
}

func (e *outboxEntry) isWithdrawn() bool { return e.op != nil && !e.op.queued }

// isData reports whether the peer misses something if the entry never leaves. A flush only waits
// for the entries before it.
func (e *outboxEntry) isData() bool { return e.op == nil || (e.op.queued && e.op.kind != opFlush) }

// resources returns the memory that a message holds, for a work request to take over.
func (e *outboxEntry) resources() queues.Resources {
	if e.pack != nil {
		return queues.Resources{Own: e.pack}
	}
	return e.content.resources()
}

func (o *outbox) first() *outboxEntry { return o.entries.At(0) }
func (o *outbox) last() *outboxEntry  { return o.entries.At(o.entries.Len() - 1) }

// queued returns how many messages and operations wait.
func (o *outbox) queued() int { return o.entries.Len() - o.withdrawn + o.packed }

// holdsData reports whether any entry is data.
func (o *outbox) holdsData() bool {
	for i := range o.entries.Len() {
		if o.entries.At(i).isData() {
			return true
		}
	}
	return false
}

func (o *outbox) readIsNext() bool {
	return o.entries.Len() > 0 && o.first().op != nil && o.first().op.kind == opRead
}

// shrink frees the memory that the queues have grown into, if they are empty.
func (o *outbox) shrink() {
	if o.entries.Len() == 0 {
		o.entries = fifo.Over(o.firstEntry[:])
	}
	o.transfers.slices.Trim()
}

// enqueueLocked adds an entry, for the caller to fill in. The caller must end with unlockAndPush.
func (c *Conn) enqueueLocked(claim flow.Claim) *outboxEntry {
	entry := c.outbox.entries.Add()
	entry.claim = claim
	c.markForPushLocked()
	return entry
}

// withdrawLocked gives up an operation that is still in the outbox. It frees the operation's room
// and memory at once, since the peer may never let the queue move again.
func (c *Conn) withdrawLocked(op *operation) {
	outbox := &c.outbox
	op.queued = false
	c.unclaimLocked(op.claim)
	op.finishLocked(nil)

	// Removing the entries only once half are withdrawn keeps the cost of each withdrawal constant.
	outbox.withdrawn++
	if 2*outbox.withdrawn > outbox.entries.Len() {
		outbox.entries.DeleteFunc((*outboxEntry).isWithdrawn)
		outbox.withdrawn = 0
	}
	// What was behind the operation may be able to go now.
	c.markForPushLocked()
}

// takeUnsentLocked empties the outbox of a connection that has ended. The caller must discard what
// it returns, without the lock.
func (c *Conn) takeUnsentLocked() (unsent []queues.Resources) {
	outbox := &c.outbox
	for outbox.entries.Len() > 0 {
		entry := outbox.first()
		switch {
		case entry.op == nil:
			c.room.Refund(entry.claim)
			unsent = append(unsent, entry.resources())
		case entry.op.queued:
			entry.op.leaveQueueLocked()
			unsent = append(unsent, queues.Resources{Work: entry.op})
		}
		outbox.entries.Drop()
	}
	outbox.withdrawn = 0
	outbox.packed = 0
	outbox.shrink()
	return unsent
}
