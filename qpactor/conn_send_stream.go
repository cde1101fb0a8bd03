package qpactor

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

// This file sends bytes that need no boundaries. It cuts a long write into messages, and adds a
// short one to the message at the end of the outbox. The outbox is flushed as soon as it would be
// otherwise, so no byte ever waits for others to join it.

const (
	// A stream's message fills one frame, so that the peer need not assemble it. But if frames are
	// smaller than smallestFullMessage, it has that many bytes and spans several.
	smallestFullMessage = 8 << 10
	// streamGrowth is how many times its present size a message gets room for when it must grow.
	// Its buffer thus stays in proportion to what it counts against the high-water mark.
	streamGrowth = 8
	// A long write is pushed after each streamBurst bytes, so that the peer can start on them, and
	// so that they are still in the cache when they are posted.
	streamBurst = 256 << 10
	// longestShortRun is the most writes in a row that are each worth posting at once. It allows
	// for a header and a body.
	longestShortRun = 2
)

var errRawStream = fmt.Errorf("a raw connection cannot carry a stream: %w", errors.ErrUnsupported)

// SendStream sends a copy of data as part of a stream of bytes, for a peer that joins its messages
// end to end. It cuts long data into messages, and may put the data of several calls in one
// message. Any goroutine may call it, but the data of concurrent calls can interleave.
//
// It waits for room as [Conn.SendContext] does, and n says how many bytes it has sent even if it
// fails. It needs a managed connection.
func (c *Conn) SendStream(ctx context.Context, data []byte) (n int, err error) {
	if !c.managed {
		return 0, c.errorOf("send to", errRawStream)
	}
	for n < len(data) {
		if n > 0 && ctx.Err() != nil {
			return n, c.errorOf("send to", context.Cause(ctx))
		}
		queued, err := c.sendBurst(ctx, data[n:])
		n += queued
		if err != nil {
			return n, err
		}
	}
	return n, nil
}

// sendBurst queues the start of data, and sees to it that the bytes get posted.
func (c *Conn) sendBurst(ctx context.Context, data []byte) (n int, err error) {
	c.actor.Lock()
	n = c.joinStreamLocked(data)
	if n == len(data) {
		// Whoever queued the last entry has already asked for its flush.
		c.actor.Unlock()
		return n, nil
	}
	for n < min(len(data), streamBurst) && err == nil {
		size := min(len(data)-n, c.fullMessageLocked())
		err = c.queueCopyLocked(ctx, data[n:n+size], sendExtra{})
		if err == nil {
			c.outbox.last().streamWrites = 1
			n += size
		}
	}
	if c.outbox.lastWasLongRun && len(data) <= largestDirectCopy {
		// More writes are likely to follow before the reactor is awake, and they can share a post.
		c.actor.Unlock()
		c.reactor.Wake()
	} else {
		c.unlockAndPush()
	}
	return n, err
}

// fullMessageLocked returns the most bytes that one message of a stream has.
func (c *Conn) fullMessageLocked() int {
	return min(max(c.session.FrameSize(), smallestFullMessage), c.outbox.largestMessage)
}

// joinStreamLocked adds as much of a short write as it can to the outbox's last entry, and returns
// how many bytes that is.
func (c *Conn) joinStreamLocked(data []byte) int {
	if len(data) > largestDirectCopy || !c.outbox.endsWithOpenStream() {
		return 0
	}
	entry := c.outbox.last()
	oldSize := int(entry.claim.Size)
	newSize := min(oldSize+len(data), c.fullMessageLocked())
	claim := c.claimForLocked(newSize - oldSize)
	if newSize <= oldSize || !c.mayJoinLocked(entry, claim) {
		return 0
	}
	if !entry.indirect || bufpool.Headroom+newSize > len(entry.one[0].raw.Mem) {
		c.growStreamLocked(entry, min(streamGrowth*newSize, c.fullMessageLocked()))
	}
	message := &entry.one[0]
	message.length = newSize
	entry.streamWrites = min(entry.streamWrites, math.MaxUint8-1) + 1
	c.room.Extend(&entry.claim, claim.Size)
	return copy(message.bytes()[oldSize:], data)
}

// growStreamLocked moves an entry's message into a buffer that can take room bytes.
func (c *Conn) growStreamLocked(entry *outboxEntry, room int) {
	size := entry.claim.Size
	buf := c.copyBuffer(room, c.deservesRegisteredCopyLocked(room))
	copyParts(buf.Payload(room), entry.parts(size))
	entry.resources().Discard(nil)
	entry.adopt(buf, int(size))
}

// endsWithOpenStream reports whether the last entry is a message of a stream, and none of it has
// been posted.
func (o *outbox) endsWithOpenStream() bool {
	entries := o.entries.Len()
	if entries == 0 || (entries == 1 && o.posted > 0) {
		return false
	}
	return o.last().streamWrites > 0 && o.last().pack == nil
}
