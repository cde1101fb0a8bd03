package qpactor

import (
	"context"
	"errors"
	"fmt"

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
	// right is what the region must allow, and needs what both devices must have, which errors call feature.
	right   Rights
	needs   provider.Capabilities
	feature string
}{
	opFlush:          {name: "flush to", opcode: provider.OpSend},
	opRead:           {name: "read from", opcode: provider.OpRead, right: AllowRead},
	opWrite:          {name: "write to", opcode: provider.OpWrite, right: AllowWrite},
	opWriteImmediate: {"write to", provider.OpWriteImmediate, AllowWrite, provider.CapWriteImmediate, "immediate data"},
	opFetchAdd:       {"fetch-add at", provider.OpFetchAdd, AllowAtomic, provider.CapAtomics, "atomics"},
	opCompareSwap:    {"compare-swap at", provider.OpCompareSwap, AllowAtomic, provider.CapAtomics, "atomics"},
}

func (k opKind) String() string          { return opKinds[k].name }
func (k opKind) opcode() provider.Opcode { return opKinds[k].opcode }

// operation is a request that has a result.
type operation struct {
	conn             *Conn
	kind             opKind
	local            Buffer
	remote           Remote
	offset           uint64
	immediate        uint32
	compareAdd, swap uint64

	// The result goes to done, or else answered is closed.
	done     func(uint64, error)
	answered chan struct{}

	// The connection's lock guards the rest. unfinished counts the operation's
	// place in the send queue and its slices with the device; the result is due at 0.
	unfinished int
	value      uint64
	err        error
	// abandoned is set when its caller has stopped waiting, and announced once the peer knows of a WRITE's earlier slices.
	abandoned, announced bool
}

func (c *Conn) checkLocked(op *operation) error {
	kind := &opKinds[op.kind]
	if op.kind == opFlush {
		return nil
	}
	if kind.opcode.AwaitsAnswer() && c.out.readDepth == 0 {
		return fmt.Errorf("one end has a Config.ReadDepth of none: %w", errors.ErrUnsupported)
	}
	if err := c.requireLocked(kind.needs, kind.feature); err != nil {
		return err
	}
	switch {
	case kind.opcode.IsAtomic() && (op.remote.Addr+op.offset)%atomicSize != 0:
		return fmt.Errorf("offset %d is not aligned to %d bytes", op.offset, atomicSize)
	case kind.opcode.IsAtomic():
		return op.remote.check(kind.right, op.offset, atomicSize)
	case op.local.raw == nil:
		return ErrReleased
	case op.local.Len() > c.device.MaxTransfer:
		return fmt.Errorf("%w: %d bytes, and the port's limit is %d", ErrTooLarge, op.local.Len(), c.device.MaxTransfer)
	case op.kind == opRead && op.local.raw.Pool() != c.device.Reads:
		return errors.New("the destination must come from NewReadBuffer of this connection's Memory")
	case !c.device.Owns(op.local.raw):
		return errors.New("the source must come from NewBuffer or NewReadBuffer of this connection's Memory")
	}
	return op.remote.check(kind.right, op.offset, op.local.Len())
}

func (c *Conn) start(op *operation, done func(uint64, error)) error {
	if done == nil {
		return c.errorOf(op.kind.String(), errors.New("done is nil; every operation's result must have a taker"))
	}
	op.done = done
	return c.submit(patience{}, op)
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
	cl, err := c.claimLocked(p, 0)
	if err != nil {
		return c.nameWait(op.kind.String(), err)
	}
	if op.local.raw != nil && !op.local.raw.Hold(op.local.ticket) {
		err = c.errorOf(op.kind.String(), ErrReleased)
	} else if op.done != nil {
		if err = c.promiseLocked(); err != nil && op.local.raw != nil {
			op.local.raw.Drop()
		}
	}
	if err != nil {
		c.unclaimLocked(cl)
		return err
	}
	op.conn, op.unfinished = c, 1
	c.enqueueLocked(cl).op = op
	return nil
}

func (c *Conn) await(ctx context.Context, op *operation) (uint64, error) {
	if err := errors.Join(c.r.MayWait(), context.Cause(ctx)); err != nil {
		return 0, c.errorOf(op.kind.String(), err)
	}
	op.answered = make(chan struct{})
	if err := c.submit(patience{ctx}, op); err != nil {
		return 0, err
	}
	select {
	case <-op.answered:
		return op.value, op.err
	case <-ctx.Done():
	}
	c.box.Lock()
	defer c.box.Unlock()
	op.abandoned = true
	return 0, c.errorOf(op.kind.String(), context.Cause(ctx))
}

// Finish ends the operation's place in the send queue, or a flush's wait.
func (op *operation) Finish(err error) {
	op.conn.box.Lock()
	defer op.conn.box.Unlock()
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
	// Its owner may reuse the buffer as soon as it hears.
	if op.local.raw != nil {
		op.local.raw.Drop()
	}
	if op.done == nil {
		close(op.answered)
	} else {
		c.fulfilLocked(func() { op.done(op.value, op.err) })
	}
}
