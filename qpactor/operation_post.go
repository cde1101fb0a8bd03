package qpactor

import (
	"encoding/binary"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// All of this file runs on the reactor.

// A long READ or WRITE goes in slices, with only so many bytes in flight. Its completions then
// show this side that it moves, and pings and their answers pass it in both directions.
const (
	sliceSize     = 256 << 10
	transferLimit = 2 << 20
)

// transfers is the one-sided requests that the device has. They finish in order.
type transfers struct {
	slices fifo.Queue[slice]
	bytes  int
}

func (t *transfers) readOperations() (n int) {
	var last *operation
	for i := range t.slices.Len() {
		if op := t.slices.At(i).op; op != last && op.kind.opcode().AwaitsAnswer() {
			last, n = op, n+1
		}
	}
	return n
}

// slice is one request of an operation.
type slice struct {
	op   *operation
	size int
	// landing takes an atomic's result.
	landing *bufpool.Buffer
}

// postOperationLocked posts the operation's next request, and reports false if
// that must wait. It leaves out.posted at 0 after the last.
func (c *Conn) postOperationLocked(op *operation) bool {
	out, k := &c.out, c.link
	switch opcode := op.kind.opcode(); {
	case op.abandoned && out.posted == 0 || op.kind == opFlush && k.Idle():
	case op.kind == opFlush:
		op.unfinished++
		k.AfterSends(queues.Cargo{Work: op})
	case opcode.AwaitsAnswer() && out.reads >= out.readDepth:
		return false
	case opcode.IsAtomic():
		if !c.postAtomicLocked(op) {
			return false
		}
	case out.transfers.bytes >= transferLimit || !c.postSliceLocked(op):
		return false
	case out.posted != 0:
		return true
	}
	op.finishLocked(nil)
	return true
}

func (c *Conn) postAtomicLocked(op *operation) bool {
	landing := c.link.Buffer(c.device.Reads, atomicSize)
	if landing == nil {
		return false
	}
	wr := c.link.AddSend(op.kind.opcode())
	wr.CompareAdd, wr.Swap = op.compareAdd, op.swap
	c.link.Gather(wr, queues.SpanOf(landing, bufpool.Headroom, atomicSize))
	c.trackLocked(wr, slice{op, atomicSize, landing})
	return true
}

func (c *Conn) postSliceLocked(op *operation) bool {
	k, from, opcode := c.link, int(c.out.posted), op.kind.opcode()
	size := op.local.Len() - from
	// Other peers take a notice's length from its one request, so for them it cannot be sliced.
	if op.kind != opWriteImmediate || c.session.Has(wire.LongTransfers) {
		size = min(size, sliceSize)
	}
	last := from+size == op.local.Len()
	switch {
	case op.kind != opWriteImmediate:
	case !last:
		opcode = provider.OpWrite
	case c.managed && c.session.Credits() == 0:
		return false
	case from > 0 && !op.announced:
		header := c.addEmptyFrame()
		if op.announced = header != nil; op.announced {
			c.session.StampWritePrefix(header, uint32(from))
		}
		return op.announced
	case c.managed:
		c.session.SpendOnWrite()
	}

	wr, start := k.AddSend(opcode), int(op.local.offset)+from
	wr.Immediate = op.immediate
	if op.kind != opRead && k.FitsInline(size) && !c.device.Has(provider.QuirkNoInlineWrite) {
		k.Inline(wr, 0, op.local.raw.Mem[start:][:size])
	} else {
		k.Gather(wr, queues.SpanOf(op.local.raw, start, size))
	}
	c.trackLocked(wr, slice{op: op, size: size})
	if c.out.posted += uint32(size); last {
		c.out.posted = 0
	}
	return true
}

// trackLocked aims wr at the operation's next bytes, and counts it until it has finished.
func (c *Conn) trackLocked(wr *provider.SendWR, s slice) {
	out, op := &c.out, s.op
	wr.RemoteAddr, wr.RemoteKey = op.remote.Addr+op.offset+uint64(out.posted), op.remote.Key
	c.link.Track(wr, queues.Cargo{Own: s.landing, Work: (*oldestSlice)(c)})
	out.transfers.slices.Push(s)
	out.transfers.bytes += s.size
	op.unfinished++
	if wr.Opcode.AwaitsAnswer() {
		out.reads++
	}
}

// oldestSlice is a Conn as the link sees it when the oldest of its transfers has finished.
type oldestSlice Conn

func (v *oldestSlice) Finish(err error) {
	c, out := (*Conn)(v), &v.out
	c.box.Lock()
	defer c.box.Unlock()
	s := out.transfers.slices.Pop()
	out.transfers.bytes -= s.size
	if s.op.kind.opcode().AwaitsAnswer() {
		out.reads--
	}
	if err == nil && s.landing != nil {
		s.op.value = binary.NativeEndian.Uint64(s.landing.Payload(atomicSize))
	}
	c.session.SetTransferring(out.transfers.slices.Len() > 0 || s.op.unfinished > 1)
	s.op.finishLocked(err)
}
