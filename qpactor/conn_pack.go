package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

// A small message that finds another at the end of the outbox joins it. The two go as a pack, which
// takes one entry, one frame and one credit. The outbox is flushed as soon as it would be without
// packing, so no message ever waits for others to join it.

const (
	// largestPacked is the size of the largest message that shares a frame. A larger one gains
	// little from packing, and is worth sending and retaining with no copy.
	largestPacked = 2 << 10

	// A pack's buffer starts small and grows, so that its size stays in proportion to what its
	// messages count against the high-water mark.
	smallestPack = 1 << 10
	packGrowth   = 4
	largestPack  = 16 << 10
)

// packedIn returns the messages of a pack that has size bytes of payload in buf. Each message
// follows its length, and the first one's length lies in the buffer's headroom.
func packedIn(buf *bufpool.Buffer, size uint32) wire.Packed {
	return buf.Mem[bufpool.Headroom-wire.LengthSize : bufpool.Headroom+size]
}

// isWorthPackingLocked reports whether a reply of that size is likely to be posted together with
// others. It should then take the outbox, which is the only place where they can join it.
func (c *Conn) isWorthPackingLocked(size int) bool {
	return c.session.Packing() && size <= largestPacked &&
		(c.inbox.waiting() > 0 || c.outbox.lastWasBatched || c.link.HasStagedSends())
}

// joinPackLocked adds a message of size bytes to the outbox's last entry, which must exist. It
// returns the message's bytes, for the caller to fill in. It returns nil if the message needs an
// entry of its own, or would have to wait for room.
func (c *Conn) joinPackLocked(size int) []byte {
	claim := c.claimForLocked(size)
	entry := c.outbox.last()
	if size > largestPacked || size > c.outbox.largestMessage {
		return nil
	}
	if !c.mayJoinLocked(entry, claim) || entry.claim.Messages() == wire.MaxPacked {
		return nil
	}
	oldSize := entry.claim.Size
	newSize := oldSize + wire.LengthSize + claim.Size
	if newSize > entry.packRoom && !c.growPackLocked(entry, int(newSize)) {
		return nil
	}

	c.room.Charge(claim)
	entry.claim.Size = newSize
	entry.claim.Packed++
	c.outbox.packed++
	return wire.PutLength(entry.pack.Mem[bufpool.Headroom+oldSize : bufpool.Headroom+newSize])
}

// mayJoinLocked reports whether a claim may become part of an entry's, without waiting for room.
func (c *Conn) mayJoinLocked(entry *outboxEntry, claim flow.Claim) bool {
	// An entry is refunded as one claim, so it cannot mix replies with other sends.
	return entry.claim.IsReply == claim.IsReply && c.room.Refusal() == nil && c.room.Fits(claim)
}

// joinPackWithPartsLocked copies a gathered message into the outbox's last entry, which must exist.
// It reports whether it did, in which case it has taken the parts.
func (c *Conn) joinPackWithPartsLocked(parts []Buffer, size int) bool {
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

// growPackLocked moves an entry into a buffer with room for a pack of size bytes. It reports false
// if the entry cannot become such a pack.
func (c *Conn) growPackLocked(entry *outboxEntry, size int) bool {
	limit := min(c.session.FrameSize(), largestPack)
	if !c.session.Packing() || size > limit || !entry.canBePack() {
		return false
	}
	room := smallestPack
	for room < size {
		room *= packGrowth
	}
	room = min(room, limit)

	buf := c.copyBuffer(room, c.deservesRegisteredCopyLocked(size))
	used := entry.claim.Size
	packed := packedIn(buf, used)
	switch {
	case entry.pack != nil:
		copy(packed, packedIn(entry.pack, used))
		entry.pack.Put()
	case entry.indirect:
		copyParts(wire.PutLength(packed), entry.parts(used))
		entry.resources().Discard(nil)
		entry.content = content{}
	default:
		copy(wire.PutLength(packed), entry.small[:])
	}
	entry.pack = buf
	entry.packRoom = uint32(room)
	return true
}

// canBePack reports whether the entry is a pack, or a plain message that is small enough for one.
func (e *outboxEntry) canBePack() bool {
	if e.op != nil || e.extra.kind != noExtra || e.onDevice {
		return false
	}
	return e.pack != nil || e.claim.Size <= largestPacked
}

// postPackLocked posts a pack as one frame. The link must have room. Reactor only.
func (c *Conn) postPackLocked(entry *outboxEntry) progress {
	if c.session.Credits() == 0 {
		return mustWait
	}
	if entry.claim.Packed == 0 {
		// The pack's other messages have been posted one by one, and the wire has no pack of one
		// message.
		return c.postFirstOfPackLocked(entry)
	}

	var header []byte
	size := int(entry.claim.Size)
	fitsInline := c.link.FitsInline(wire.HeaderSize + size)
	goesInPlace := !fitsInline && c.device.Owns(entry.pack)
	switch {
	case goesInPlace:
		header = c.addBuffer(wire.HeaderSize, entry.pack, size)
	case fitsInline:
		wr := c.link.AddInline(provider.OpSend, wire.HeaderSize, entry.pack.Payload(size))
		header = c.link.Payload(wr)
	default:
		header = c.addCopy(wire.HeaderSize, entry.pack.Payload(size))
	}
	if header == nil && c.link.WaitsForBuffer() {
		return c.postFirstOfPackLocked(entry)
	}
	if header == nil {
		return mustWait
	}

	c.session.StampPack(header, packedIn(entry.pack, entry.claim.Size), entry.claim.Messages())
	if !goesInPlace {
		entry.pack.Put()
	}
	c.outbox.packed -= int(entry.claim.Packed)
	c.countSentLocked(entry.claim.Messages(), entry.claim.Bytes())
	return postedAll
}

// postFirstOfPackLocked posts a pack's first message alone, which takes less registered memory than
// the whole pack, or none. Reactor only.
func (c *Conn) postFirstOfPackLocked(entry *outboxEntry) progress {
	packed := packedIn(entry.pack, entry.claim.Size)
	message, next := packed.At(0)
	if !c.postCopyLocked(message) {
		return mustWait
	}
	if entry.claim.Packed == 0 {
		entry.pack.Put()
		return postedAll
	}
	c.room.Refund(flow.Claim{Size: uint32(len(message)), IsReply: entry.claim.IsReply})
	left := copy(packed, packed[next:])
	entry.claim.Size = uint32(left - wire.LengthSize)
	entry.claim.Packed--
	c.outbox.packed--
	return postedSome
}
