package qpactor

import (
	"cmp"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

// placement is OnLargeMessage's choice of where a message goes. Until it has
// chosen, the peer gets no more credits, and what comes is assembled in pooled memory.
type placement struct {
	// pending counts the messages that it has yet to be asked about.
	pending int32
	// place is held for the next assembled message, and moveDue is set if the reactor has yet to continue there.
	place   Buffer
	moveDue bool
}

// assembleLocked takes a frame of a longer message. Reactor only.
func (c *Conn) assembleLocked(part managed.Meaning, payload []byte, a *arrival) {
	if part == managed.First {
		total := len(payload) + c.session.Missing()
		if err := c.r.Reassembly.Begin(&c.partial, total); err != nil {
			c.abortLocked(fmt.Errorf("assemble a message: %w; raise vm.max_map_count or the address-space limit, or lower Config.MaxMessageSize", err))
			return
		}
		c.scheduleReviewLocked()
		if c.set.OnLargeMessage != nil {
			c.placement.pending++
			c.arriveLocked(&arrival{kind: arrivedFirstPart, buf: bufpool.Copy(payload), size: uint32(len(payload)), immediate: uint32(total)})
		}
	}
	if c.placement.moveDue {
		c.moveAssemblyLocked()
	}
	c.r.Reassembly.Add(&c.partial, payload)
	c.signs.active, c.signs.assembled = true, true
	if part == managed.Last {
		buf, size := c.r.Reassembly.End(&c.partial)
		a.kind, a.buf, a.size = arrivedAssembled, buf, uint32(size)
		c.in.assembled += int64(size)
		c.arriveLocked(a)
	}
}

// settleAssemblyLocked decides whether the peer may send more of its long messages. Reactor only.
func (c *Conn) settleAssemblyLocked() {
	s := &c.session
	if c.placement.moveDue {
		c.moveAssemblyLocked()
	}
	switch {
	case !s.Withholding() || c.in.assembled >= int64(c.room.highWater) || c.placement.pending > 0:
	case s.Missing() == 0 || c.r.Reassembly.Admit(&c.partial, (*connEvents)(c)):
		s.ReleaseWithheld()
	}
}

// moveAssemblyLocked continues the unfinished message in the place that was chosen. Reactor only.
func (c *Conn) moveAssemblyLocked() {
	c.placement.moveDue = false
	if c.r.Reassembly.Move(&c.partial, c.placement.place.bytes()); c.r.Reassembly.Exhausted() {
		c.r.Post(c.r.Reassembly.Notify)
	}
}

func (c *Conn) askPlaceLocked(a *arrival) {
	p, size := &c.placement, int(a.immediate)
	if c.intent == intentAbort {
		return
	}
	c.box.BeginCallback()
	place := c.set.OnLargeMessage(c, size, a.buf.Payload(int(a.size)))
	c.box.EndCallback()
	p.pending--
	if place.isZero() {
		return
	}
	err := place.checkWritable()
	if place.Len() < size {
		err = fmt.Errorf("it has %d bytes, and the message %d", place.Len(), size)
	}
	if err != nil || !place.hold() {
		c.abortLocked(fmt.Errorf("the buffer from OnLargeMessage is of no use: %w", cmp.Or(err, ErrReleased)))
		return
	}
	// A later message would be pending, so an unfinished one is this one.
	p.place, p.moveDue = place.Slice(0, size), p.pending == 0 && c.session.Missing() > 0 && c.stage == stageOpen
}

// bytesOfLocked returns the bytes of the message that is being delivered.
func (c *Conn) bytesOfLocked(a *arrival) []byte {
	if a.kind != arrivedAssembled || c.placement.place.Len() == 0 {
		return a.buf.Payload(int(a.size))
	}
	place := c.placement.place
	c.placement.place, c.in.retained = Buffer{}, place.holder()
	if a.buf != nil {
		// It had all arrived before its place was chosen.
		c.unlocked(func() { copy(place.bytes(), a.buf.Payload(int(a.size))) })
	}
	return place.bytes()
}
