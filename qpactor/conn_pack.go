package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// A small message that finds another at the end of the send queue joins it, and the two go as a pack: one item, one
// frame and one credit. The queue is posted as soon as it would be otherwise, so nothing waits for company.

const (
	// largestPacked is the largest message that shares a frame. A larger one gains little, and is worth sending and retaining with no copy.
	largestPacked = 2 << 10
	// A pack's buffer starts small and grows, so that it stays in proportion to what its messages count against the high-water mark.
	smallestPack, packGrowth, largestPack = 1 << 10, 4, 16 << 10
)

// packedIn returns the messages of a pack with size bytes of payload in buf. The first one's length lies in the headroom.
func packedIn(buf *bufpool.Buffer, size uint32) wire.Packed {
	return buf.Mem[bufpool.Headroom-wire.LengthSize : bufpool.Headroom+size]
}

// expectsCompanyLocked reports whether a reply of that size is likely to be posted
// together with others, which it can join only in the queue. Reactor only.
func (c *Conn) expectsCompanyLocked(size int) bool {
	return c.session.Packing() && size <= largestPacked && (c.inbox.waiting() > 0 || c.outbox.hadCompany || c.link.HasStagedSends())
}

// joinPackLocked adds a message of size bytes to the last item of the queue, which must exist, and returns those
// bytes to be filled in. It returns nil if the message needs an item of its own, or would have to wait for room.
func (c *Conn) joinPackLocked(size int) []byte {
	cl := c.claimForLocked(size)
	out, it := &c.outbox, c.outbox.last()
	if size > largestPacked || size > out.limit || c.room.refusal != nil || !c.room.fits(cl) || it.reply != cl.reply || it.messages() == wire.MaxPacked {
		return nil
	}
	grown := it.size + wire.LengthSize + cl.size
	if grown > it.packRoom && !c.growPackLocked(it, int(grown)) {
		return nil
	}
	c.room.charge(cl)
	entry := it.pack.Mem[bufpool.Headroom+it.size : bufpool.Headroom+grown]
	it.size = grown
	it.joined++
	out.joined++
	return wire.PutLength(entry)
}

// joinPartsLocked is joinPackLocked for a message that is gathered, and reports whether it has taken the parts.
func (c *Conn) joinPartsLocked(parts []Buffer, size int) bool {
	if size > largestPacked || !holdParts(parts) {
		return false
	}
	message := c.joinPackLocked(size)
	if message == nil {
		dropParts(parts)
		return false
	}
	copyOut(message, parts)
	releaseAll(parts)
	return true
}

// growPackLocked moves an item to a buffer with room for a pack of size bytes, and reports false if it cannot be such a pack.
func (c *Conn) growPackLocked(it *item, size int) bool {
	limit := min(c.session.FrameSize(), largestPack)
	if !c.session.Packing() || size > limit || it.op != nil || it.extra.kind != noExtra || it.pack == nil && it.size > largestPacked {
		return false
	}
	room := smallestPack
	for room < size {
		room *= packGrowth
	}
	room = min(room, limit)
	buf := c.copyBuffer(room, c.goesSoonLocked(size))
	switch packed := packedIn(buf, it.size); {
	case it.pack != nil:
		copy(packed, packedIn(it.pack, it.size))
		it.pack.Put()
	case it.indirect:
		copyParts(wire.PutLength(packed), it.parts(it.size))
		it.resources().Discard(nil)
		it.content = content{}
	default:
		copy(wire.PutLength(packed), it.small[:])
	}
	it.pack, it.packRoom = buf, uint32(room)
	return true
}

// postPackLocked posts a pack, given Room. Reactor only.
func (c *Conn) postPackLocked(it *item) progress {
	if c.session.Credits() == 0 {
		return mustWait
	}
	var header []byte
	size := int(it.size)
	inPlace := c.device.Owns(it.pack) && !c.link.FitsInline(wire.HeaderSize+size)
	switch {
	case it.joined == 0:
		return c.postFirstOfPackLocked(it)
	case inPlace:
		header = c.addBuffer(wire.HeaderSize, it.pack, size)
	case c.link.FitsInline(wire.HeaderSize + size):
		header = c.link.Payload(c.link.AddInline(provider.OpSend, wire.HeaderSize, it.pack.Payload(size)))
	default:
		header = c.addCopy(wire.HeaderSize, it.pack.Payload(size))
	}
	if header == nil && c.link.Starving() {
		return c.postFirstOfPackLocked(it)
	}
	if header == nil {
		return mustWait
	}
	c.session.StampPack(header, packedIn(it.pack, it.size), it.messages())
	if !inPlace {
		it.pack.Put()
	}
	c.outbox.joined -= int(it.joined)
	c.countSentLocked(it.messages(), it.bytes())
	return postedAll
}

// postFirstOfPackLocked posts a pack's first message alone, which takes less registered memory or none. Reactor only.
func (c *Conn) postFirstOfPackLocked(it *item) progress {
	packed := packedIn(it.pack, it.size)
	message, next := packed.At(0)
	if !c.postCopyLocked(message) {
		return mustWait
	}
	if it.joined == 0 {
		it.pack.Put()
		return postedAll
	}
	c.room.refund(claim{size: uint32(len(message)), reply: it.reply})
	it.size = uint32(copy(packed, packed[next:]) - wire.LengthSize)
	it.joined--
	c.outbox.joined--
	return postedSome
}
