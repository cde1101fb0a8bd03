package qpactor

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

// placement is OnLargeMessage's choice of the buffer that a long message goes into. Until the
// handler has chosen, whatever arrives is assembled in pooled memory, and the peer gets no more
// credits. The actor's lock guards it.
type placement struct {
	// pending counts the messages that OnLargeMessage has yet to be asked about.
	pending int32
	// buffer is the choice for the next assembled message. The connection holds it.
	buffer Buffer
	// moveDue is set until the reactor has moved the unfinished message into that buffer.
	moveDue bool
}

// queueOnLargeMessageLocked puts the question in line with the messages. Reactor only.
func (c *Conn) queueOnLargeMessageLocked(firstFrame []byte, total int) {
	c.placement.pending++
	*c.queueArrivalLocked() = arrival{
		kind:      arrivedFirstPart,
		buf:       bufpool.Copy(firstFrame),
		size:      uint32(len(firstFrame)),
		immediate: uint32(total),
	}
}

// awaitsPlacementLocked reports whether the peer must wait for OnLargeMessage. It need not if the
// callback itself waits for replies that do not move, since that could deadlock. Reactor only.
func (c *Conn) awaitsPlacementLocked() bool {
	return c.placement.pending > 0 && !c.repliesAreStuckLocked()
}

// runOnLargeMessageLocked asks the handler where a message goes, and keeps its answer.
func (c *Conn) runOnLargeMessageLocked(a *arrival) {
	total := int(a.immediate)
	c.actor.BeginCallback()
	chosen := c.settings.OnLargeMessage(c, total, a.buf.Payload(int(a.size)))
	c.actor.EndCallback()
	c.placement.pending--
	if chosen.isZero() {
		return
	}
	if err := holdForMessage(chosen, total); err != nil {
		c.abortLocked(fmt.Errorf("the buffer from OnLargeMessage is of no use: %w", err))
		return
	}
	c.placement.buffer = chosen.Slice(0, total)
	// If a later message had begun, it would be pending. So an unfinished one must be this one.
	isUnfinished := c.placement.pending == 0 && c.session.Missing() > 0
	c.placement.moveDue = isUnfinished && c.life.IsOpen()
}

// holdForMessage holds a buffer if a message of that size can be written into it.
func holdForMessage(b Buffer, size int) error {
	if b.Len() < size {
		return fmt.Errorf("it has %d bytes, and the message %d", b.Len(), size)
	}
	if b.OnDevice() {
		return cannotCopy("a message is copied out of its frames; READ the bytes, or let the peer WRITE them")
	}
	if err := b.checkWritable(); err != nil {
		return err
	}
	if !b.hold() {
		return ErrReleased
	}
	return nil
}

// assembledBytesLocked returns the bytes of the assembled message that is about to be delivered. It
// may give up the lock for a copy.
func (c *Conn) assembledBytesLocked(a *arrival) []byte {
	chosen := c.placement.buffer
	if chosen.Len() == 0 {
		return a.buf.Payload(int(a.size))
	}
	// The connection's hold on the buffer now lasts until OnMessage has returned.
	c.placement.buffer = Buffer{}
	c.inbox.retained = chosen.holder()
	if a.buf != nil {
		// The whole message had arrived in pooled memory before the handler chose.
		c.unlocked(func() { copy(chosen.bytes(), a.buf.Payload(int(a.size))) })
	}
	return chosen.bytes()
}
