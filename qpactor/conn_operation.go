package qpactor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

const atomicSize = 8

// opKind is what an operation does. opKinds has its properties.
type opKind uint8

const (
	opFlush opKind = iota
	opRead
	opWrite
	opWriteImmediate
	opFetchAdd
	opCompareSwap
)

var opKinds = [...]struct {
	// name begins its errors.
	name   string
	opcode provider.Opcode
	// right is what the region must allow. Errors call what the opcode needs of both devices feature.
	right   Rights
	feature string
}{
	opFlush:          {name: "flush to", opcode: provider.OpSend},
	opRead:           {name: "read from", opcode: provider.OpRead, right: AllowRead},
	opWrite:          {name: "write to", opcode: provider.OpWrite, right: AllowWrite},
	opWriteImmediate: {"write to", provider.OpWriteImmediate, AllowWrite, "immediate data"},
	opFetchAdd:       {"fetch-add at", provider.OpFetchAdd, AllowAtomic, "atomics"},
	opCompareSwap:    {"compare-swap at", provider.OpCompareSwap, AllowAtomic, "atomics"},
}

func (k opKind) String() string          { return opKinds[k].name }
func (k opKind) opcode() provider.Opcode { return opKinds[k].opcode }

// operation is a request that has a result. It is reused, unless its caller stops waiting for it.
type operation struct {
	conn *Conn
	kind opKind
	// segments are held until the result. An atomic has one, with no local bytes.
	segments         []Segment
	immediate        uint32
	compareAdd, swap uint64

	// The result goes to one of these. run is the task that calls a func.
	done      func(error)
	doneValue func(uint64, error)
	answered  chan struct{}
	run       func()

	// The connection's lock guards the rest. next is where the bytes that have yet to be posted begin.
	next cursor
	// claim is the operation's room in the send queue, for as long as queued is set.
	claim  flow.Claim
	queued bool
	// unfinished counts the operation's place in the send queue and its slices with the device; the result is due at 0.
	unfinished int
	value      uint64
	err        error
	// abandoned is set when its caller has stopped waiting, and announced once the peer knows of a WRITE's earlier slices.
	abandoned, announced bool
	// discarded takes the byte that stands in for an empty READ.
	discarded [1]byte
}

var operations sync.Pool

func newOperation(kind opKind, segments ...Segment) *operation {
	op, ok := operations.Get().(*operation)
	if !ok {
		op = &operation{answered: make(chan struct{}, 1)}
		op.run = op.callBack
	}
	op.kind, op.segments = kind, append(op.segments, segments[:min(len(segments), MaxParts+1)]...)
	return op
}

// recycle returns the result, and puts the operation back.
func (op *operation) recycle() (uint64, error) {
	value, err := op.value, op.err
	clear(op.segments)
	*op = operation{segments: op.segments[:0], answered: op.answered, run: op.run}
	operations.Put(op)
	return value, err
}

func (op *operation) hasCallback() bool { return op.done != nil || op.doneValue != nil }

func (op *operation) callBack() {
	done, doneValue := op.done, op.doneValue
	if value, err := op.recycle(); done != nil {
		done(err)
	} else {
		doneValue(value, err)
	}
}

func (c *Conn) checkLocked(op *operation) error {
	kind := &opKinds[op.kind]
	switch {
	case len(op.segments) > MaxParts:
		return fmt.Errorf("%w: a batch has at most %d segments", ErrTooLarge, MaxParts)
	case kind.opcode.AwaitsAnswer() && c.outbox.readDepth == 0:
		return fmt.Errorf("one end has a Config.ReadDepth of none: %w", errors.ErrUnsupported)
	}
	if err := c.requireLocked(kind.opcode.Needs(), kind.feature); err != nil {
		return err
	}
	for i := range op.segments {
		if err := c.checkSegmentLocked(op.kind, &op.segments[i]); err != nil && len(op.segments) > 1 {
			return fmt.Errorf("segment %d: %w", i, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) checkSegmentLocked(kind opKind, s *Segment) error {
	size, limit := s.Local.Len(), c.device.MaxTransfer
	if _, inPlace := s.Local.asSource(c.device); !inPlace && !c.canSliceLocked(kind) {
		// It must be copied in one piece.
		limit = int(min(int64(limit), c.device.Budgets.Limit()/2))
	}
	switch {
	case kind.opcode().IsAtomic():
		if size = atomicSize; (s.Remote.Addr+s.Offset)%atomicSize != 0 {
			return fmt.Errorf("offset %d is not aligned to %d bytes", s.Offset, atomicSize)
		}
	case size > limit:
		return fmt.Errorf("%w: %d bytes, and the limit for this buffer on this connection is %d", ErrTooLarge, size, limit)
	case kind == opRead:
		if err := s.Local.checkWritable(); err != nil {
			return err
		}
	}
	return s.Remote.check(opKinds[kind].right, s.Offset, size)
}

func (c *Conn) start(op *operation, done func(error)) error {
	op.done = done
	return c.startWithValue(op, nil)
}

func (c *Conn) startWithValue(op *operation, done func(uint64, error)) error {
	if op.doneValue = done; !op.hasCallback() {
		return c.errorOf(op.kind.String(), errors.New("done is nil; every operation's result must have a taker"))
	}
	err := c.submit(dontWait, op)
	if err != nil {
		_, _ = op.recycle()
	}
	return err
}

func (c *Conn) submit(ctx context.Context, op *operation) error {
	c.actor.Lock()
	defer c.unlockAndPush()
	if c.room.Refusal() != nil {
		return c.room.Refusal()
	}
	if err := c.checkLocked(op); err != nil {
		return c.errorOf(op.kind.String(), err)
	}
	cl, err := c.claimLocked(ctx, max(len(op.segments)-1, 0)*flow.EntryOverhead)
	if err != nil {
		return c.nameWait(op.kind.String(), err)
	}
	held := 0
	for held < len(op.segments) && op.segments[held].Local.hold() {
		held++
	}
	if held < len(op.segments) {
		err = c.errorOf(op.kind.String(), ErrReleased)
	} else if op.hasCallback() {
		err = c.reserveResultLocked()
	}
	if err != nil {
		dropAll(op.segments[:held])
		c.unclaimLocked(cl)
		return err
	}
	if op.kind == opRead && c.device.Has(provider.QuirkEmptyReadMisanswered) {
		op.avoidEmptyReads()
	}
	op.conn, op.unfinished, op.claim, op.queued = c, 1, cl, true
	c.enqueueLocked(flow.Claim{}).op = op
	return nil
}

// avoidEmptyReads has each empty READ fetch one byte, which proves as much. Where the peer's
// region has none it is left out, and if nothing else is left, the operation is a flush.
func (op *operation) avoidEmptyReads() {
	kept := op.segments[:0]
	for _, s := range op.segments {
		if s.Local.Len() == 0 {
			s.Local.drop()
			if s.Remote.Length == 0 {
				continue
			}
			s.Local, s.Offset = Bytes(op.discarded[:]), min(s.Offset, s.Remote.Length-1)
		}
		kept = append(kept, s)
	}
	if len(kept) == 0 && len(op.segments) > 0 {
		op.kind = opFlush
	}
	clear(op.segments[len(kept):])
	op.segments = kept
}

func dropAll(segments []Segment) {
	for i := range segments {
		segments[i].Local.drop()
	}
}

func (c *Conn) await(ctx context.Context, op *operation) (uint64, error) {
	if err := errors.Join(c.reactor.MayWait(), context.Cause(ctx)); err != nil {
		return 0, c.errorOf(op.kind.String(), err)
	}
	if err := c.submit(ctx, op); err != nil {
		return 0, err
	}
	c.reactor.Await(nil, func() bool { return len(op.answered) > 0 })
	select {
	case <-op.answered:
		return op.recycle()
	case <-ctx.Done():
	}
	c.actor.Lock()
	defer c.unlockAndPush()
	op.abandonLocked()
	return 0, c.errorOf(op.kind.String(), context.Cause(ctx))
}

// abandonLocked gives the caller its ordinary bytes back, and withdraws what has yet to be posted.
// Only a WRITE that has begun still finishes, from a copy of those bytes.
func (op *operation) abandonLocked() {
	op.abandoned = true
	if !op.queued {
		return
	}
	if op.kind == opRead || op.next == (cursor{}) {
		op.conn.withdrawLocked(op)
		return
	}
	for i := int(op.next.part); i < len(op.segments); i++ {
		if local := &op.segments[i].Local; local.borrowed {
			*local = Bytes(bytes.Clone(local.data))
		}
	}
}

// leaveQueueLocked gives the operation's room back. The caller goes on to finish its place in the queue.
func (op *operation) leaveQueueLocked() {
	op.queued = false
	op.conn.room.Refund(op.claim)
}

// Finish ends the operation's place in the send queue, or a flush's wait.
func (op *operation) Finish(err error) {
	c := op.conn
	c.actor.Lock()
	defer c.actor.Unlock()
	op.finishLocked(err)
}

func (op *operation) finishLocked(err error) {
	c := op.conn
	if err != nil && op.err == nil {
		op.err = c.errorOf(op.kind.String(), err)
	}
	op.unfinished--
	if op.unfinished > 0 {
		return
	}
	// Their owner may reuse the buffers as soon as it hears.
	dropAll(op.segments)
	switch {
	case op.hasCallback():
		c.postResultLocked(op.run)
	case op.abandoned:
		// Its entry may stay in the queue for a while, and must not keep the caller's memory from the collector.
		op.segments = nil
	default:
		op.answered <- struct{}{}
	}
}
