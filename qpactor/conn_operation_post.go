package qpactor

import (
	"encoding/binary"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// All of this file runs on the reactor.

// A long READ or WRITE goes in slices, with only so many bytes in flight. Its completions then
// show this side that it moves, and pings and their answers pass it in both directions.
const (
	sliceSize     = 256 << 10
	transferLimit = 2 << 20
	// A slice that must be copied is smaller, so that it fits a tight limit on registered memory.
	copiedSliceSize = 64 << 10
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
	// staging stands in for memory that the device cannot use. It takes an atomic's result, or a READ's bytes for into.
	staging *bufpool.Buffer
	into    []byte
}

// postOperationLocked posts the operation's next request.
func (c *Conn) postOperationLocked(op *operation) progress {
	out, k := &c.outbox, c.link
	switch opcode := op.kind.opcode(); {
	case !op.queued:
		out.withdrawn--
		return postedAll
	case op.kind == opFlush && !k.Idle():
		op.unfinished++
		k.AfterSends(queues.Resources{Work: op})
	case len(op.segments) == 0:
	case opcode.AwaitsAnswer() && out.reads >= out.readDepth || out.transfers.bytes >= transferLimit:
		return mustWait
	case opcode.IsAtomic():
		if !c.postAtomicLocked(op) {
			return mustWait
		}
	case !c.postSliceLocked(op):
		return mustWait
	case int(op.next.part) < len(op.segments):
		return postedSome
	}
	op.leaveQueueLocked()
	op.finishLocked(nil)
	return postedAll
}

func (c *Conn) postAtomicLocked(op *operation) bool {
	staging := c.link.Buffer(c.link.ReadPool(), atomicSize)
	if staging == nil {
		return false
	}
	wr := c.link.AddSend(op.kind.opcode())
	wr.CompareAdd, wr.Swap = op.compareAdd, op.swap
	c.link.Gather(wr, queues.SpanOf(staging, bufpool.Headroom, atomicSize))
	c.trackLocked(wr, slice{op: op, size: atomicSize, staging: staging})
	return true
}

// canSliceLocked is false for a notice to a raw peer, which takes its length from its one request.
func (c *Conn) canSliceLocked(kind opKind) bool {
	return kind != opWriteImmediate || c.managed
}

// postSliceLocked reports false if it must wait.
func (c *Conn) postSliceLocked(op *operation) bool {
	k, from := c.link, int(op.next.offset)
	local, pool := &op.segments[op.next.part].Local, c.device.Sends
	span, inPlace := local.asSource(c.device)
	if op.kind == opRead {
		span, inPlace = local.asDestination(c.device)
		pool = k.ReadPool()
	}
	s := slice{op: op, size: local.Len() - from}
	if c.canSliceLocked(op.kind) && inPlace {
		s.size = min(s.size, sliceSize)
	} else if c.canSliceLocked(op.kind) {
		s.size = min(s.size, copiedSliceSize)
	}
	data, last, opcode := local.data[from:from+s.size], from+s.size == local.Len(), op.kind.opcode()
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
	}

	span.Addr, span.Length = span.Addr+uint64(from), uint32(s.size)
	inline := op.kind != opRead && k.FitsInline(s.size) && !c.device.Has(provider.QuirkNoInlineWrite)
	if !inline && !inPlace {
		if s.staging = k.Buffer(pool, s.size); s.staging == nil {
			return false
		}
		span = queues.SpanOf(s.staging, bufpool.Headroom, s.size)
		if op.kind == opRead {
			s.into = data
		} else {
			copy(s.staging.Payload(s.size), data)
		}
	}
	wr := addRequest(k, opcode, inline, data, span)
	wr.Immediate = op.immediate
	if opcode.HasImmediate() && c.managed {
		c.session.SpendOnWrite()
	}
	if s.size >= copiedSliceSize {
		// Its completion shows progress, and lets the next slice in while the others are under way.
		wr.Flags |= provider.SendSignaled
	}
	c.trackLocked(wr, s)
	op.next.offset += uint32(s.size)
	if last {
		op.next = cursor{part: op.next.part + 1}
	}
	return true
}

// addRequest adds a request whose payload is either a copy of data, inline, or else span.
func addRequest(k *queues.Link, op provider.Opcode, inline bool, data []byte, span queues.Span) *provider.SendWR {
	if inline {
		return k.AddInline(op, 0, data)
	}
	wr := k.AddSend(op)
	k.Gather(wr, span)
	return wr
}

// trackLocked aims wr at the operation's next bytes, and counts it until it has finished.
func (c *Conn) trackLocked(wr *provider.SendWR, s slice) {
	out, op := &c.outbox, s.op
	segment := &op.segments[op.next.part]
	wr.RemoteAddr, wr.RemoteKey = segment.Remote.Addr+segment.Offset+uint64(op.next.offset), segment.Remote.Key
	c.link.Track(wr, queues.Resources{Own: s.staging, Work: (*oldestSlice)(c)})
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
	c, out := (*Conn)(v), &v.outbox
	c.actor.Lock()
	defer c.actor.Unlock()
	s := out.transfers.slices.Pop()
	out.transfers.bytes -= s.size
	if s.op.kind.opcode().AwaitsAnswer() {
		out.reads--
	}
	switch {
	case err != nil || s.staging == nil || s.op.abandoned:
	case s.op.kind.opcode().IsAtomic():
		s.op.value = binary.NativeEndian.Uint64(s.staging.Payload(atomicSize))
	default:
		copy(s.into, s.staging.Payload(s.size))
	}
	c.session.SetTransferring(out.transfers.slices.Len() > 0 || s.op.unfinished > 1)
	s.op.finishLocked(err)
}
