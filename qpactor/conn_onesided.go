package qpactor

import "context"

// This file is the public face of READs, WRITEs, atomics and flushes. Each call queues an operation
// (conn_operation.go), which the reactor posts in order with the messages (conn_operation_post.go).

// Segment is one block for [Conn.ReadBatch] or [Conn.WriteBatch]. It pairs all of Local with as
// many bytes of Remote, from Offset.
type Segment struct {
	Local  Buffer
	Remote Remote
	Offset uint64
}

// Read copies from the peer's region src, at offset, into all of dst, and waits for the result.
// Bounds and rights are checked before anything is sent. A callback may call it, unless the loop is
// inline.
//
// dst stays the caller's. The bytes land in it directly if it is registered with the connection's
// device. Otherwise, and always on an iWARP NIC, they pass through pool buffers. On iWARP an empty
// READ fetches one byte of src, and discards it.
//
// If ctx ends first, an operation that has not begun is dropped. One that has begun may still
// write to dst. So release a pooled dst instead of reusing it, and reuse part of a region only
// after a Flush has succeeded, or after OnClose.
//
// Operations and messages start in the order in which they were made, but a later message or WRITE
// can overtake a READ. Wait for the READ's result before you write to its source, and before you
// tell the peer that it may.
func (c *Conn) Read(ctx context.Context, dst Buffer, src Remote, offset uint64) error {
	_, err := c.await(ctx, newTransfer(opRead, dst, src, offset))
	return err
}

// ReadFunc starts a READ as [Conn.Read] does, and returns at once. If it returns nil, done gets the
// result exactly once, in line with the connection's callbacks and before OnClose. done must not be
// nil.
//
// It gives [ErrWouldBlock] while the send queue is full, and while 4,096 callbacks are outstanding,
// counting done funcs and those from [Conn.Do]. The other methods whose names end in Func keep
// these same rules.
func (c *Conn) ReadFunc(dst Buffer, src Remote, offset uint64, done func(error)) error {
	return c.start(newTransfer(opRead, dst, src, offset), done)
}

// ReadBatch reads up to [MaxParts] blocks, each as [Conn.Read] would, and waits for one result. If
// any block is out of bounds, none is read. After any other error, some may have been. The slice of
// segments is the caller's again when the call returns.
func (c *Conn) ReadBatch(ctx context.Context, segments []Segment) error {
	_, err := c.await(ctx, newBatch(opRead, segments))
	return err
}

// ReadBatchFunc starts the READs of [Conn.ReadBatch], returns at once, and gives done the result.
func (c *Conn) ReadBatchFunc(segments []Segment, done func(error)) error {
	return c.start(newBatch(opRead, segments), done)
}

// Write copies all of src into the peer's region dst, at offset, and waits for the result. The peer
// is not told, but a message that is sent afterwards arrives after the bytes. On iWARP, success
// means only that the bytes have left. A callback may call it, unless the loop is inline.
//
// src stays the caller's. If ctx ends first, a WRITE that has begun may still read it, so release
// src instead of changing it.
func (c *Conn) Write(ctx context.Context, dst Remote, offset uint64, src Buffer) error {
	_, err := c.await(ctx, newTransfer(opWrite, src, dst, offset))
	return err
}

// WriteFunc starts the WRITE of [Conn.Write], returns at once, and gives done the result. Leave src
// unchanged until then.
func (c *Conn) WriteFunc(dst Remote, offset uint64, src Buffer, done func(error)) error {
	return c.start(newTransfer(opWrite, src, dst, offset), done)
}

// WriteBatch writes up to [MaxParts] blocks, each as [Conn.Write] would, and waits for one result.
// If any block is out of bounds, none is written. After any other error, some may have been.
func (c *Conn) WriteBatch(ctx context.Context, segments []Segment) error {
	_, err := c.await(ctx, newBatch(opWrite, segments))
	return err
}

// WriteBatchFunc starts the WRITEs of [Conn.WriteBatch], returns at once, and gives done the
// result.
func (c *Conn) WriteBatchFunc(segments []Segment, done func(error)) error {
	return c.start(newBatch(opWrite, segments), done)
}

// WriteImmediate writes as [Conn.Write] does, and then has the peer's OnWriteImmediate run with 32
// bits of immediate data. Kernel iWARP has no immediate data, and gives [errors.ErrUnsupported].
func (c *Conn) WriteImmediate(ctx context.Context, dst Remote, offset uint64, src Buffer, immediate uint32) error {
	_, err := c.await(ctx, newWriteImmediate(src, dst, offset, immediate))
	return err
}

// WriteImmediateFunc starts the WRITE of [Conn.WriteImmediate], returns at once, and gives done the
// result.
func (c *Conn) WriteImmediateFunc(dst Remote, offset uint64, src Buffer, immediate uint32, done func(error)) error {
	return c.start(newWriteImmediate(src, dst, offset, immediate), done)
}

// FetchAdd atomically adds delta to the 8 aligned bytes at offset in the peer's region dst. It
// waits, and returns their old value. A device without atomics gives [errors.ErrUnsupported].
func (c *Conn) FetchAdd(ctx context.Context, dst Remote, offset, delta uint64) (old uint64, err error) {
	return c.await(ctx, newAtomic(opFetchAdd, dst, offset, delta, 0))
}

// FetchAddFunc starts the addition of [Conn.FetchAdd], returns at once, and gives done the result.
func (c *Conn) FetchAddFunc(dst Remote, offset, delta uint64, done func(old uint64, err error)) error {
	return c.startWithValue(newAtomic(opFetchAdd, dst, offset, delta, 0), done)
}

// CompareSwap atomically stores swap in the 8 aligned bytes at offset in the peer's region dst, if
// they equal compare. It waits, and returns their old value. A device without atomics gives
// [errors.ErrUnsupported].
func (c *Conn) CompareSwap(ctx context.Context, dst Remote, offset, compare, swap uint64) (old uint64, err error) {
	return c.await(ctx, newAtomic(opCompareSwap, dst, offset, compare, swap))
}

// CompareSwapFunc starts the swap of [Conn.CompareSwap], returns at once, and gives done the
// result.
func (c *Conn) CompareSwapFunc(dst Remote, offset, compare, swap uint64, done func(old uint64, err error)) error {
	return c.startWithValue(newAtomic(opCompareSwap, dst, offset, compare, swap), done)
}

// Flush waits until every message and operation that was accepted so far has completed. On
// InfiniBand and RoCE a completed message is in the peer's memory. On iWARP it has only left. Sends
// need no Flush to go out. A callback may call it, unless the loop is inline.
func (c *Conn) Flush(ctx context.Context) error {
	_, err := c.await(ctx, newOperation(opFlush))
	return err
}

// FlushFunc returns at once, and gives done the result that [Conn.Flush] would have waited for.
// done must not be nil.
func (c *Conn) FlushFunc(done func(error)) error {
	return c.start(newOperation(opFlush), done)
}

func newTransfer(kind opKind, local Buffer, remote Remote, offset uint64) *operation {
	op := newOperation(kind)
	op.segments = append(op.segments, Segment{Local: local, Remote: remote, Offset: offset})
	return op
}

func newBatch(kind opKind, segments []Segment) *operation {
	op := newOperation(kind)
	// One segment beyond the limit is enough to fail the check, so no more are copied.
	op.segments = append(op.segments, segments[:min(len(segments), MaxParts+1)]...)
	return op
}

func newWriteImmediate(src Buffer, dst Remote, offset uint64, immediate uint32) *operation {
	op := newTransfer(opWriteImmediate, src, dst, offset)
	op.immediate = immediate
	return op
}

func newAtomic(kind opKind, dst Remote, offset, compareAdd, swap uint64) *operation {
	op := newTransfer(kind, Bytes(nil), dst, offset)
	op.compareAdd = compareAdd
	op.swap = swap
	return op
}
