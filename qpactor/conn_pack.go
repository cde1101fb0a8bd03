package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// A small message that finds another at the end of the send queue joins it, and the two go as a pack: one item, one
// frame and one credit. The queue is posted as soon as it would be otherwise, so nothing waits for company.

const (
	// largestPacked is the largest message that shares a frame.
	largestPacked = 2 << 10
	// A pack's buffer starts small and grows, so that it stays in proportion to what its messages count against the high-water mark.
	smallestPack, packGrowth, largestPack = 1 << 10, 4, 16 << 10
)

// packedIn returns the messages of a pack with size bytes of payload in buf. The first one's length lies in the headroom.
func packedIn(buf *bufpool.Buffer, size uint32) wire.Packed {
	return buf.Mem[bufpool.Headroom-wire.LengthSize : bufpool.Headroom+size]
}

func (it *item) packed() wire.Packed { return packedIn(it.one[0].raw, it.size) }

// expectsCompanyLocked reports whether a reply of that size is likely to be posted together with others, which it can join only in the queue. Reactor only.
func (c *Conn) expectsCompanyLocked(size int) bool {
	return c.session.Packing() && size <= largestPacked && (c.in.waiting() > 0 || c.out.hadCompany || c.link.HasStagedSends())
}

// makeRoomInPackLocked reports whether a message can join the last item of the queue, and if so makes that ready for addToPackLocked.
func (c *Conn) makeRoomInPackLocked(cl claim) bool {
	if c.out.items.Len() == 0 || cl.size > largestPacked {
		return false
	}
	it := c.out.last()
	if it.reply != cl.reply || it.messages() == wire.MaxPacked {
		return false
	}
	size := int(it.size + wire.LengthSize + cl.size)
	return it.joined > 0 && size <= it.one[0].Len() || c.growPackLocked(it, size)
}

// addToPackLocked adds a message that has been admitted to the last item of the queue, and returns its bytes to be filled in.
func (c *Conn) addToPackLocked(cl claim) []byte {
	it := c.out.last()
	message, _ := it.packed().Add(int(cl.size))
	it.size += wire.LengthSize + cl.size
	it.joined++
	c.out.joined++
	return message
}

// packPartsLocked is addToPackLocked for a message that is gathered.
func (c *Conn) packPartsLocked(cl claim, parts []Buffer) error {
	if !holdAll(parts) {
		c.unclaimLocked(cl)
		return c.errorOf("send to", ErrReleased)
	}
	copyOut(c.addToPackLocked(cl), parts)
	releaseAll(parts)
	return nil
}

// growPackLocked moves an item to a buffer with room for a pack of size bytes, and reports false if it cannot be such a pack.
func (c *Conn) growPackLocked(it *item, size int) bool {
	limit := min(c.session.FrameSize(), largestPack)
	if !c.session.Packing() || size > limit || it.op != nil || it.rider.kind != noRider || it.joined == 0 && it.size > largestPacked {
		return false
	}
	room := smallestPack
	for room < size {
		room *= packGrowth
	}
	room = min(room, limit)
	buf := c.copyBuffer(room, c.goesSoonLocked(size))
	if it.joined == 0 {
		first, _ := packedIn(buf, 0)[:0].Add(int(it.size))
		new(cursor).read(it.parts(it.size), first)
	} else {
		copy(packedIn(buf, it.size), it.packed())
	}
	it.cargo().Discard(nil)
	it.adopt(buf, room)
	return true
}

// postPackLocked posts a pack. If it would have to wait for registered memory, its first
// message goes alone, which needs less of that or none. Reactor only.
func (c *Conn) postPackLocked(it *item) progress {
	if step := c.postFrameLocked(it); step != mustWait || !c.link.Starving() {
		return step
	}
	packed := it.packed()
	message, rest := packed.Next()
	if !c.postCopyLocked(message) {
		return mustWait
	}
	c.room.refund(claim{size: uint32(len(message)), reply: it.reply})
	it.size = uint32(copy(packed, rest) - wire.LengthSize)
	it.joined--
	c.out.joined--
	return postedSome
}
