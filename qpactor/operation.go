package qpactor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/provider"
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
	// unfinished counts the operation's place in the send queue and its slices with the device; the result is due at 0.
	unfinished int
	value      uint64
	err        error
	// abandoned is set when its caller has stopped waiting, and announced once the peer knows of a WRITE's earlier slices.
	abandoned, announced bool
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
	case kind.opcode.AwaitsAnswer() && c.out.readDepth == 0:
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
	size, limit := s.Local.length, c.device.MaxTransfer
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
	err := c.submit(patience{}, op)
	if err != nil {
		_, _ = op.recycle()
	}
	return err
}

func (c *Conn) submit(p patience, op *operation) error {
	c.box.Lock()
	defer c.unlockAndKick()
	if c.room.refusal != nil {
		return c.room.refusal
	}
	if err := c.checkLocked(op); err != nil {
		return c.errorOf(op.kind.String(), err)
	}
	cl, err := c.claimLocked(p, max(len(op.segments)-1, 0)*entryOverhead)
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
		err = c.promiseLocked()
	}
	if err != nil {
		dropAll(op.segments[:held])
		c.unclaimLocked(cl)
		return err
	}
	op.conn, op.unfinished = c, 1
	c.enqueueLocked(cl).op = op
	return nil
}

func dropAll(segments []Segment) {
	for i := range segments {
		segments[i].Local.drop()
	}
}

func (c *Conn) await(ctx context.Context, op *operation) (uint64, error) {
	if err := errors.Join(c.r.MayWait(), context.Cause(ctx)); err != nil {
		return 0, c.errorOf(op.kind.String(), err)
	}
	if err := c.submit(patience{ctx}, op); err != nil {
		return 0, err
	}
	c.r.StandIn(nil, func() bool { return len(op.answered) > 0 })
	select {
	case <-op.answered:
		return op.recycle()
	case <-ctx.Done():
	}
	c.box.Lock()
	defer c.box.Unlock()
	op.abandonLocked()
	return 0, c.errorOf(op.kind.String(), context.Cause(ctx))
}

// abandonLocked gives the caller its ordinary bytes back. A WRITE that has begun still finishes, from a copy of them.
func (op *operation) abandonLocked() {
	op.abandoned = true
	for i := int(op.next.part); i < len(op.segments) && !op.isMootLocked(); i++ {
		if local := &op.segments[i].Local; local.borrowed {
			*local = Bytes(bytes.Clone(local.bytes()))
		}
	}
}

// isMootLocked reports whether what is left of the operation can be left out.
func (op *operation) isMootLocked() bool {
	return op.abandoned && (op.kind == opRead || op.next == cursor{})
}

// Finish ends the operation's place in the send queue, or a flush's wait.
func (op *operation) Finish(err error) {
	c := op.conn
	c.box.Lock()
	defer c.box.Unlock()
	op.finishLocked(err)
}

func (op *operation) finishLocked(err error) {
	c := op.conn
	if err != nil && op.err == nil {
		op.err = c.errorOf(op.kind.String(), err)
	}
	if op.unfinished--; op.unfinished > 0 {
		return
	}
	// Their owner may reuse the buffers as soon as it hears.
	if dropAll(op.segments); op.hasCallback() {
		c.fulfilLocked(op.run)
	} else {
		op.answered <- struct{}{}
	}
}
