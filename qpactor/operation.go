package qpactor

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	// opFlush posts nothing.
	opFlush    = provider.OpSend
	atomicSize = 8
)

// operation is a request that has a result.
type operation struct {
	conn             *Conn
	opcode           provider.Opcode
	local            Buffer
	remote           Remote
	offset           uint64
	immediate        uint32
	compareAdd, swap uint64

	// The result goes to done, or else answered is closed.
	done     func(uint64, error)
	answered chan struct{}
	value    uint64
	err      error

	// The connection's lock guards these.
	posted, abandoned bool
	landing           *bufpool.Buffer
}

func (op *operation) isAtomic() bool { return op.opcode > provider.OpRead }

// awaitsAnswer reports whether the operation counts against the read depth.
func (op *operation) awaitsAnswer() bool { return op.opcode >= provider.OpRead }

func (op *operation) name() string {
	switch op.opcode {
	case provider.OpRead:
		return "read from"
	case provider.OpWrite, provider.OpWriteImmediate:
		return "write to"
	case provider.OpFetchAdd:
		return "fetch-add at"
	case provider.OpCompareSwap:
		return "compare-swap at"
	default:
		return "flush to"
	}
}

func (c *Conn) check(op *operation) error {
	switch {
	case op.opcode == opFlush:
		return nil
	case op.awaitsAnswer() && c.out.readDepth == 0:
		return fmt.Errorf("one end has a Config.ReadDepth of none: %w", errors.ErrUnsupported)
	case op.isAtomic():
		if err := c.require(provider.CapAtomics, "atomics"); err != nil {
			return err
		}
		if (op.remote.Addr+op.offset)%atomicSize != 0 {
			return fmt.Errorf("offset %d is not aligned to %d bytes", op.offset, atomicSize)
		}
		return op.remote.check(AllowAtomic, op.offset, atomicSize)
	case op.local.raw == nil:
		return ErrReleased
	case op.local.Len() > c.device.MaxTransfer:
		return fmt.Errorf("%w: %d bytes, and the port's limit is %d", ErrTooLarge, op.local.Len(), c.device.MaxTransfer)
	case op.opcode == provider.OpRead && op.local.raw.Pool() != c.device.Reads:
		return errors.New("the destination must come from NewReadBuffer of this connection's Memory")
	case op.opcode == provider.OpRead:
		return op.remote.check(AllowRead, op.offset, op.local.Len())
	case !c.device.Owns(op.local.raw):
		return errors.New("the source must come from NewBuffer or NewReadBuffer of this connection's Memory")
	case op.opcode == provider.OpWriteImmediate:
		if err := c.require(provider.CapWriteImmediate, "immediate data"); err != nil {
			return err
		}
	}
	return op.remote.check(AllowWrite, op.offset, op.local.Len())
}

func (c *Conn) start(op *operation, done func(uint64, error)) error {
	if done == nil {
		return c.errorOf(op.name(), errors.New("done is nil; every operation's result must have a taker"))
	}
	op.done = done
	return c.submit(op)
}

func (c *Conn) submit(op *operation) error {
	invalid := c.check(op)
	c.box.Lock()
	defer c.box.Unlock()
	reply, err := c.admit(0)
	switch {
	case c.out.refusal != nil:
		return err
	case invalid != nil:
		return c.errorOf(op.name(), invalid)
	case err != nil:
		return err
	case op.done != nil && c.backlog() >= actor.MaxTasks:
		c.out.blocked = true
		return ErrWouldBlock
	case op.local.raw != nil && !op.local.raw.Hold(op.local.ticket):
		return c.errorOf(op.name(), ErrReleased)
	}
	if op.conn = c; op.done != nil {
		c.out.unanswered++
	}
	it := c.enqueue(0, reply)
	it.op, it.buf, it.held = op, op.local.raw, true
	return nil
}

func (c *Conn) await(ctx context.Context, op *operation) (uint64, error) {
	if err := errors.Join(c.r.MayWait(), context.Cause(ctx)); err != nil {
		return 0, c.errorOf(op.name(), err)
	}
	op.answered = make(chan struct{})
	err := c.submit(op)
	for ; errors.Is(err, ErrWouldBlock); err = c.submit(op) {
		if err := c.awaitRoom(ctx); err != nil {
			return 0, c.errorOf(op.name(), err)
		}
	}
	if err != nil {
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
	return 0, c.errorOf(op.name(), context.Cause(ctx))
}

// postOperation reports false if the operation must wait. It runs on the reactor with the lock held.
func (c *Conn) postOperation(it *item) bool {
	op, k, cargo := it.op, c.link, it.cargo()
	switch {
	case op.abandoned:
		cargo.Work = nil
		cargo.Discard(nil)
		return true
	case op.opcode == opFlush && k.Idle():
		op.answer(nil)
		return true
	case op.opcode == opFlush:
		k.AfterSends(op)
		return true
	case op.awaitsAnswer() && c.out.reads >= c.out.readDepth:
		return false
	case op.opcode == provider.OpWriteImmediate && c.managed:
		if c.flow.credits == 0 {
			return false
		}
		c.flow.credits--
	case op.isAtomic():
		if op.landing = k.Buffer(c.device.Reads, atomicSize); op.landing == nil {
			return false
		}
		cargo.Own = op.landing
	}

	wr := k.AddSend(op.opcode)
	wr.RemoteAddr, wr.RemoteKey = op.remote.Addr+op.offset, op.remote.Key
	wr.Immediate, wr.CompareAdd, wr.Swap = op.immediate, op.compareAdd, op.swap
	switch {
	case op.isAtomic():
		k.Gather(wr, op.landing, bufpool.Headroom, atomicSize)
	case op.opcode != provider.OpRead && k.FitsInline(op.local.Len()):
		k.Inline(wr, 0, op.local.raw.Mem[op.local.offset:][:op.local.length])
	default:
		k.Gather(wr, op.local.raw, int(op.local.offset), op.local.Len())
	}
	k.Track(wr, cargo)
	if op.posted = true; op.awaitsAnswer() {
		c.out.reads++
	}
	return true
}

// Finish takes the device's result.
func (op *operation) Finish(err error) {
	c := op.conn
	c.box.Lock()
	defer c.box.Unlock()
	if op.posted && op.awaitsAnswer() {
		c.out.reads--
	}
	if err == nil && op.landing != nil {
		op.value = binary.NativeEndian.Uint64(op.landing.Payload(atomicSize))
	}
	op.answer(err)
}

func (op *operation) answer(err error) {
	c := op.conn
	if err != nil {
		op.err = c.errorOf(op.name(), err)
	}
	if op.done == nil {
		close(op.answered)
		return
	}
	c.out.unanswered--
	c.post(func() { op.done(op.value, op.err) })
}
