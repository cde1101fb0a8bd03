package qpactor

import (
	"encoding/binary"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/window"
)

// This file turns operations into work requests, and takes their completions. All of it runs on the
// reactor.

// A long READ or WRITE is posted in slices, with a limit on the bytes in flight. The slices'
// completions show this side that the transfer is moving, and pings can pass between them. The
// limit follows windowRule unless Config.TransferWindow sets it. The slack outlasts a pass in which
// the reactor runs other callbacks.
var windowRule = window.Rule{Least: 2 << 20, Slack: 200 * time.Microsecond}

// A slice that must be copied is smaller, so that it fits a tight limit on registered memory.
const copiedSliceSize = 64 << 10

// transfers is the one-sided requests that the device has. They finish in order.
type transfers struct {
	slices fifo.Queue[slice]
	window window.Window
}

// slice is one work request of an operation.
type slice struct {
	op   *operation
	size int
	// staging is a pool buffer that stands in for memory which the device cannot use. It receives
	// an atomic's result, or a READ's bytes, which are then copied to destination.
	staging     *bufpool.Buffer
	destination []byte
	// blocks takes the place of destination if the request moves several segments together.
	blocks []Segment
}

// readOperations counts the READs and atomics that have slices with the device.
func (t *transfers) readOperations() (count int) {
	var previous *operation
	for i := range t.slices.Len() {
		op := t.slices.At(i).op
		if op != previous && op.kind.opcode().AwaitsAnswer() {
			count++
			previous = op
		}
	}
	return count
}

// postOperationLocked posts the next request of the operation at the front of the outbox.
func (c *Conn) postOperationLocked(op *operation) progress {
	if !op.queued {
		// The operation was withdrawn, and only its entry is left.
		c.outbox.withdrawn--
		return postedAll
	}
	if op.kind == opFlush && !c.link.Idle() {
		op.unfinished++
		c.link.AfterSends(queues.Resources{Work: op})
	}
	if len(op.segments) > 0 {
		if result := c.postSegmentsLocked(op); result != postedAll {
			return result
		}
	}
	op.leaveQueueLocked()
	op.finishLocked(nil)
	return postedAll
}

func (c *Conn) postSegmentsLocked(op *operation) progress {
	opcode := op.kind.opcode()
	if opcode.AwaitsAnswer() && c.outbox.reads >= c.outbox.readDepth {
		return mustWait
	}
	if !c.outbox.transfers.window.HasRoom() {
		return mustWait
	}
	if opcode.IsAtomic() {
		return c.postAtomicLocked(op)
	}
	if blocks, size := c.nextBlocksOf(op); blocks != nil {
		return c.postBlocksLocked(op, blocks, size)
	}
	return c.postSliceLocked(op)
}

func (c *Conn) postAtomicLocked(op *operation) progress {
	staging := c.stagingFor(op.kind, atomicSize)
	if staging == nil {
		return mustWait
	}
	wr := c.link.AddSend(op.kind.opcode())
	wr.CompareAdd = op.compareAdd
	wr.Swap = op.swap
	c.link.Gather(wr, queues.SpanOf(staging, bufpool.Headroom, atomicSize))
	c.trackSliceLocked(wr, slice{op: op, size: atomicSize, staging: staging})
	return postedAll
}

// canSlice is false for a WRITE with immediate data to a raw peer. Such a peer takes the length of
// the WRITE from its one request.
func (c *Conn) canSlice(kind opKind) bool { return kind != opWriteImmediate || c.managed }

// postSliceLocked posts the next slice of a READ or a WRITE.
func (c *Conn) postSliceLocked(op *operation) progress {
	piece, span, inPlace := c.nextSliceOf(op)
	if !inPlace && !c.goesInline(op.kind, &piece) {
		isPinning, err := c.pinSliceLocked(op.kind, &piece)
		if err != nil {
			op.failLocked(err)
			return postedAll
		}
		if isPinning {
			return mustWait
		}
	}
	offset := int(op.next.offset)
	endsSegment := offset+piece.Len() == op.segments[op.next.part].Local.Len()

	opcode := op.kind.opcode()
	if op.kind == opWriteImmediate {
		switch {
		case !endsSegment:
			// Only the last slice carries the immediate data, and so tells the peer.
			opcode = provider.OpWrite
		case c.managed && c.session.Credits() == 0:
			return mustWait
		case offset > 0 && !op.sentPrefix:
			return c.postWritePrefixLocked(op)
		}
	}

	s := slice{op: op, size: piece.Len()}
	wr := c.addSlice(&s, opcode, &piece, span, inPlace)
	if wr == nil {
		return mustWait
	}
	wr.Immediate = op.immediate
	if opcode.HasImmediate() && c.managed {
		c.session.SpendOnWrite()
	}
	if s.size >= copiedSliceSize {
		// Its completion shows progress, and lets the next slice in while others are under way.
		wr.Flags |= provider.SendSignaled
	}
	c.trackSliceLocked(wr, s)

	op.next.offset += uint32(s.size)
	if endsSegment {
		op.next = cursor{part: op.next.part + 1}
	}
	return op.progress()
}

// progress tells whether any of the operation's segments have yet to be posted.
func (op *operation) progress() progress {
	if int(op.next.part) < len(op.segments) {
		return postedSome
	}
	return postedAll
}

// nextSliceOf returns the local bytes of an operation's next slice. If the device can use them in
// place, span is their SGE.
func (c *Conn) nextSliceOf(op *operation) (piece Buffer, span queues.Span, inPlace bool) {
	local := &op.segments[op.next.part].Local
	if op.kind == opRead {
		span, inPlace = local.asDestination(c.device)
	} else {
		span, inPlace = local.asSource(c.device)
	}
	start := int(op.next.offset)
	size := local.Len() - start
	switch {
	case !c.canSlice(op.kind):
	case inPlace:
		size = min(size, c.outbox.transfers.window.SliceSize())
	default:
		size = min(size, copiedSliceSize)
	}
	span.Addr += uint64(op.next.offset)
	span.Length = uint32(size)
	return local.Slice(start, start+size), span, inPlace
}

func (c *Conn) goesInline(kind opKind, piece *Buffer) bool {
	return kind != opRead && c.link.FitsInline(piece.Len()) &&
		!c.device.Has(provider.QuirkNoInlineWrite) && !piece.hasDeviceBytes()
}

// alwaysCopies reports whether no registration spares host memory a copy in such an operation.
func (c *Conn) alwaysCopies(kind opKind) bool {
	return kind == opRead && c.device.Has(provider.QuirkReadNeedsRemoteWrite)
}

// pinSliceLocked is pinLocked for a slice that the device cannot use in place. It repeats those of
// the submission's checks whose answer an attempt to pin can change.
func (c *Conn) pinSliceLocked(kind opKind, piece *Buffer) (isPinning bool, err error) {
	if kind == opRead {
		if err := piece.checkWritable(); err != nil {
			return false, err
		}
	}
	if c.alwaysCopies(kind) {
		if piece.hasDeviceBytes() {
			return false, c.readNeedsGrant()
		}
		return false, nil
	}
	isPinning, err = c.pinLocked(piece)
	if !isPinning && err == nil && !c.canSlice(kind) && piece.Len() > c.largestWholeCopy() {
		err = transferTooLarge(piece.Len(), c.largestWholeCopy())
	}
	return isPinning, err
}

// postWritePrefixLocked tells a managed peer how many bytes the earlier slices of a WRITE with
// immediate data had, so that its OnWriteImmediate gets the length of the whole.
func (c *Conn) postWritePrefixLocked(op *operation) progress {
	header := c.addEmptyFrame()
	if header == nil {
		return mustWait
	}
	c.session.StampWritePrefix(header, op.next.offset)
	op.sentPrefix = true
	return postedSome
}

// addSlice adds the request for a slice: inline if it fits, in place if the device can use the
// memory, and otherwise through a staging buffer. It returns nil if there is no such buffer now.
func (c *Conn) addSlice(
	s *slice, opcode provider.Opcode, piece *Buffer, span queues.Span, inPlace bool,
) *provider.SendWR {
	if c.goesInline(s.op.kind, piece) {
		return c.link.AddInline(opcode, noHeader, piece.bytes())
	}
	if !inPlace {
		s.staging = c.stagingFor(s.op.kind, s.size)
		if s.staging == nil {
			return nil
		}
		span = queues.SpanOf(s.staging, bufpool.Headroom, s.size)
		if s.op.kind == opRead {
			s.destination = piece.bytes()
		} else {
			copy(s.staging.Payload(s.size), piece.bytes())
		}
		if !c.alwaysCopies(s.op.kind) {
			c.countUnexpectedCopy(unexpectedIn(piece))
		}
	}
	wr := c.link.AddSend(opcode)
	c.link.Gather(wr, span)
	if s.op.kind != opRead && piece.hasDeviceBytes() {
		c.link.KeepFromCPU(wr)
	}
	return wr
}

// stagingFor returns a staging buffer for an operation of that kind, or nil if there is none now.
func (c *Conn) stagingFor(kind opKind, size int) *bufpool.Buffer {
	if kind.opcode().AwaitsAnswer() {
		return c.link.Buffer(c.link.ReadPool(), size)
	}
	return c.link.Buffer(c.device.Sends, size)
}

// trackSliceLocked aims a request at the operation's next remote bytes, and counts it until it has
// finished.
func (c *Conn) trackSliceLocked(wr *provider.SendWR, s slice) {
	op := s.op
	segment := &op.segments[op.next.part]
	wr.RemoteAddr = segment.Remote.Addr + segment.Offset + uint64(op.next.offset)
	wr.RemoteKey = segment.Remote.Key
	c.link.Track(wr, queues.Resources{Own: s.staging, Work: (*oldestSlice)(c)})
	c.outbox.transfers.slices.Push(s)
	c.outbox.transfers.window.Start(s.size, time.Now)
	op.unfinished++
	if wr.Opcode.AwaitsAnswer() {
		c.outbox.reads++
	}
}

// oldestSlice is a Conn as the link sees it when a slice finishes. Slices finish in order, so the
// finished slice is always the oldest, and the link needs no pointer to each slice.
type oldestSlice Conn

// Finish takes the completion of the oldest slice.
func (v *oldestSlice) Finish(err error) {
	c := (*Conn)(v)
	c.actor.Lock()
	defer c.actor.Unlock()
	transfers := &c.outbox.transfers
	s := transfers.slices.Pop()
	transfers.window.Finish(s.size, time.Now)
	opcode := s.op.kind.opcode()
	if opcode.AwaitsAnswer() {
		c.outbox.reads--
	}
	if err == nil && opcode.AwaitsAnswer() && s.staging != nil && !s.op.abandoned {
		err = s.takeAnswer()
	}
	c.session.SetTransferring(transfers.slices.Len() > 0 || s.op.unfinished > 1)
	if err == nil && s.op.unfinished == 1 && s.op.hasCallback() {
		c.expectResultLocked()
	}
	s.op.finishLocked(err)
}

// takeAnswer moves the answer to a READ or an atomic out of the slice's staging buffer.
func (s *slice) takeAnswer() error {
	answer := s.staging.Payload(s.size)
	switch {
	case s.op.kind.opcode().IsAtomic():
		s.op.value = binary.NativeEndian.Uint64(answer)
	case s.blocks != nil:
		return scatterBlocks(s.blocks, answer)
	default:
		copy(s.destination, answer)
	}
	return nil
}

// expectResultLocked lets the reactor run the func of an operation that has just succeeded, as it
// would run OnMessage. Where several results come together, the work that their funcs start is
// posted together too.
func (c *Conn) expectResultLocked() {
	if !c.reactor.Scheduler.InPass() {
		// The next pass would count the woken actor as a message, and take a lone message for load.
		return
	}
	if c.actor.Tasks() > 0 {
		c.reactor.ExpectMore()
	}
	c.actor.WakeInPass()
}
