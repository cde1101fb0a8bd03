package qpactor

import (
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file posts the small blocks of a batch together, on a QP that can move many blocks with one
// request. Their bytes lie one after another in a staging buffer. All of it runs on the reactor.

// largestListedBlock is the size up to which copying a block costs less than a request for it.
const largestListedBlock = 4 << 10

var errBlockGone = fmt.Errorf("a buffer was unmapped, protected or cut from its file while in use: %w", syscall.EFAULT)

// nextBlocksOf returns the segments that the operation's next request can move together, and the
// sum of their lengths. It returns nil if the next segment is to have requests of its own.
func (c *Conn) nextBlocksOf(op *operation) (blocks []Segment, size int) {
	rest := op.segments[op.next.part:]
	if len(rest) < 2 || !isListable(&rest[0]) || !c.link.MovesBlocks() {
		return nil, 0
	}
	count := 0
	for count < min(len(rest), provider.MaxBlocks) {
		block := &rest[count]
		if !isListable(block) || size+block.Local.Len() > provider.MaxBlockBytes {
			break
		}
		size += block.Local.Len()
		count++
	}
	if count < 2 {
		return nil, 0
	}
	return rest[:count], size
}

// isListable is false for an empty segment, because that needs no valid key and a listed block
// does.
func isListable(s *Segment) bool {
	return s.Local.Len() > 0 && s.Local.Len() <= largestListedBlock && !s.Local.hasDeviceBytes()
}

// postBlocksLocked posts one request for the operation's next segments, which are blocks.
func (c *Conn) postBlocksLocked(op *operation, blocks []Segment, size int) progress {
	staging := c.stagingFor(op.kind, size)
	if staging == nil {
		return mustWait
	}
	if op.kind == opWrite {
		if err := gatherBlocks(staging.Payload(size), blocks); err != nil {
			staging.Put()
			op.failLocked(err)
			return postedAll
		}
	}
	wr := c.link.AddSend(op.kind.opcode())
	wr.Flags |= provider.SendBlocks
	c.link.Gather(wr, queues.SpanOf(staging, bufpool.Headroom, size))
	for i := range blocks {
		block := &blocks[i]
		addr := block.Remote.Addr + block.Offset
		c.link.Gather(wr, queues.Span{Addr: addr, Length: uint32(block.Local.Len()), Key: block.Remote.Key})
	}
	c.trackSliceLocked(wr, slice{op: op, size: size, staging: staging, blocks: blocks})
	op.next.part += uint32(len(blocks))
	return op.progress()
}

// gatherBlocks copies the local bytes of the blocks, one after another.
func gatherBlocks(into []byte, blocks []Segment) error {
	return visitBlocks(blocks, func(local []byte) { into = into[copy(into, local):] })
}

// scatterBlocks is the reverse of gatherBlocks.
func scatterBlocks(blocks []Segment, from []byte) error {
	return visitBlocks(blocks, func(local []byte) { from = from[copy(local, from):] })
}

// visitBlocks gives visit each block's local bytes. A device that pins nothing cannot keep a
// region's pages from going away, so visitBlocks survives that as the device would.
func visitBlocks(blocks []Segment, visit func(local []byte)) error {
	ok := sys.CatchFault(func() {
		for i := range blocks {
			visit(blocks[i].Local.bytes())
		}
	})
	if !ok {
		return errBlockGone
	}
	return nil
}
