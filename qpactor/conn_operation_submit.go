package qpactor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

// This file checks an operation and puts it into the outbox, on the caller's goroutine.

// await submits an operation, and waits for its result.
func (c *Conn) await(ctx context.Context, op *operation) (uint64, error) {
	op.conn = c
	if err := errors.Join(reactor.CheckWait(), context.Cause(ctx)); err != nil {
		return 0, op.errorOf(err)
	}
	if err := c.submit(ctx, op); err != nil {
		return 0, err
	}
	// If the loop is idle, this goroutine polls for the result itself for a moment. The nil means
	// that it runs no actor's callbacks meanwhile.
	c.reactor.Await(nil, func() bool { return len(op.finished) > 0 })
	select {
	case <-op.finished:
		return op.recycle()
	case <-ctx.Done():
	}
	c.actor.Lock()
	defer c.unlockAndPush()
	op.abandonLocked()
	return 0, op.errorOf(context.Cause(ctx))
}

// start submits an operation whose result goes to done.
func (c *Conn) start(op *operation, done func(error)) error {
	op.done = done
	return c.submitWithCallback(op)
}

// startWithValue submits an atomic whose result goes to done.
func (c *Conn) startWithValue(op *operation, done func(uint64, error)) error {
	op.doneValue = done
	return c.submitWithCallback(op)
}

func (c *Conn) submitWithCallback(op *operation) error {
	op.conn = c
	if !op.hasCallback() {
		return op.errorOf(errors.New("done is nil; every operation's result must have a taker"))
	}
	err := c.submit(dontWait, op)
	if err != nil {
		_, _ = op.recycle()
	}
	return err
}

// submit adds an operation to the outbox. If it returns nil, the operation is sure to get a result.
func (c *Conn) submit(ctx context.Context, op *operation) error {
	c.actor.Lock()
	defer c.unlockAndPush()
	if err := c.room.Refusal(); err != nil {
		return err
	}
	if err := c.checkOperationLocked(op); err != nil {
		return op.errorOf(err)
	}
	// An operation's bytes are not copied, so it costs only the overhead of an entry per segment.
	// Every claim already includes that overhead once, so the first segment is not counted here.
	claim, err := c.claimLocked(ctx, max(len(op.segments)-1, 0)*flow.EntryOverhead)
	if err != nil {
		return c.nameWait(op.kind.String(), err)
	}
	if err := c.reserveForLocked(op); err != nil {
		c.unclaimLocked(claim)
		return err
	}

	if op.kind == opRead && c.device.Has(provider.QuirkEmptyReadMisanswered) {
		op.avoidEmptyReads()
	}
	op.claim = claim
	op.queued = true
	op.unfinished = 1
	c.enqueueLocked(flow.Claim{}).op = op
	return nil
}

func (c *Conn) checkOperationLocked(op *operation) error {
	kind := &opKinds[op.kind]
	if len(op.segments) > MaxParts {
		return fmt.Errorf("%w: a batch has at most %d segments", ErrTooLarge, MaxParts)
	}
	if kind.opcode.AwaitsAnswer() && c.outbox.readDepth == 0 {
		return fmt.Errorf("one end has a Config.ReadDepth of none: %w", errors.ErrUnsupported)
	}
	if err := c.requireLocked(kind.opcode.Needs(), kind.feature); err != nil {
		return err
	}
	for i := range op.segments {
		err := c.checkSegmentLocked(op.kind, &op.segments[i])
		if err != nil && len(op.segments) > 1 {
			return fmt.Errorf("segment %d: %w", i, err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Conn) checkSegmentLocked(kind opKind, s *Segment) error {
	right := opKinds[kind].right
	if kind.opcode().IsAtomic() {
		if (s.Remote.Addr+s.Offset)%atomicSize != 0 {
			return fmt.Errorf("offset %d is not aligned to %d bytes", s.Offset, atomicSize)
		}
		return s.Remote.check(right, s.Offset, atomicSize)
	}

	size := s.Local.Len()
	if s.Local.hasDeviceBytes() {
		if err := c.checkDeviceSegment(kind, &s.Local); err != nil {
			return err
		}
	}
	limit := c.device.MaxTransfer
	if !c.canSlice(kind) && !s.Local.isOrWillBeOn(c.memory()) {
		limit = c.largestWholeCopy()
	}
	if size > limit {
		return transferTooLarge(size, limit)
	}
	if kind == opRead {
		if err := s.Local.checkWritable(); err != nil {
			return err
		}
	}
	return s.Remote.check(right, s.Offset, size)
}

// largestWholeCopy returns the most bytes that can be copied into registered memory in one piece.
func (c *Conn) largestWholeCopy() int {
	return int(min(int64(c.device.MaxTransfer), c.device.Budgets.Limit()/2))
}

func transferTooLarge(size, limit int) error {
	return fmt.Errorf("%w: %d bytes, and the limit for this buffer on this connection is %d", ErrTooLarge, size, limit)
}

// checkDeviceSegment returns an error unless the device will be able to use local in place.
func (c *Conn) checkDeviceSegment(kind opKind, local *Buffer) error {
	if !local.isUsable() {
		return ErrReleased
	}
	if kind != opRead {
		return c.checkReadable(local)
	}
	if _, inPlace := local.asDestination(c.device); inPlace {
		return nil
	}
	if c.alwaysCopies(kind) {
		return c.readNeedsGrant()
	}
	return c.checkPinnable(local)
}

func (c *Conn) readNeedsGrant() error {
	return cannotCopy("on %s a READ tells the peer a key that can write to its destination; "+
		"to allow that, READ into a grant with AllowWrite", c.device.Info.Name)
}

// reserveForLocked holds the operation's buffers, and a place among the tasks if its result goes to
// a func. After an error it holds neither.
func (c *Conn) reserveForLocked(op *operation) error {
	if !op.holdBuffers() {
		return op.errorOf(ErrReleased)
	}
	if !op.hasCallback() {
		return nil
	}
	err := c.reserveResultLocked()
	if err != nil {
		op.dropBuffers()
	}
	return err
}

// avoidEmptyReads makes each empty READ fetch one byte instead, which proves as much about the
// peer's region. If that region is empty the READ is left out, and an operation with no READ left
// becomes a flush.
func (op *operation) avoidEmptyReads() {
	hasEmptyRegion := false
	for i := range op.segments {
		s := &op.segments[i]
		if s.Remote.Length == 0 {
			hasEmptyRegion = true
		} else if s.Local.Len() == 0 {
			s.Local = Bytes(op.discarded[:])
			s.Offset = min(s.Offset, s.Remote.Length-1)
		}
	}
	if !hasEmptyRegion {
		return
	}
	op.segments = slices.DeleteFunc(op.segments, func(s Segment) bool { return s.Remote.Length == 0 })
	if len(op.segments) == 0 {
		op.kind = opFlush
	}
}
