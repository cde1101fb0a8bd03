package qpactor

import "context"

// Segment is one block of a batch: all of Local, and as many bytes of Remote from Offset on.
type Segment struct {
	Local  Buffer
	Remote Remote
	Offset uint64
}

// Read copies from src, at offset, into all of dst, which stays the caller's. The bytes land there
// directly if dst is registered with the connection's device. Otherwise, and always on an iWARP NIC,
// they pass through pool buffers. On iWARP an empty READ fetches one byte of src, and discards it.
//
// Operations and messages start in the order in which they were made. Each has
// a form that waits, which a callback may use unless the loop is inline, and a
// Func form. If ctx ends first, an operation that has not begun is dropped. One that has may still
// happen, so release a pooled dst rather than reuse it, and reuse part of a region only after a Flush has succeeded, or OnClose.
// Bounds and rights are checked before anything is sent.
//
// A later message or WRITE can overtake a READ, so wait for its result before
// you change the source or let the peer do so.
func (c *Conn) Read(ctx context.Context, dst Buffer, src Remote, offset uint64) error {
	_, err := c.await(ctx, transfer(opRead, dst, src, offset))
	return err
}

// ReadFunc is [Conn.Read] that returns at once. If it returns nil, done runs
// exactly once, in line with the connection's callbacks and before OnClose. It
// gives [ErrWouldBlock] as Send does, and while 4,096 results are outstanding.
func (c *Conn) ReadFunc(dst Buffer, src Remote, offset uint64, done func(error)) error {
	return c.start(transfer(opRead, dst, src, offset), done)
}

// ReadBatch is [Conn.Read] of up to [MaxParts] blocks, with one result. If any is out of bounds, none is
// read. After any other error some may have been. The slice is the caller's again when the call returns.
func (c *Conn) ReadBatch(ctx context.Context, segments []Segment) error {
	_, err := c.await(ctx, newOperation(opRead, segments...))
	return err
}

// ReadBatchFunc is [Conn.ReadBatch] in the manner of [Conn.ReadFunc].
func (c *Conn) ReadBatchFunc(segments []Segment, done func(error)) error {
	return c.start(newOperation(opRead, segments...), done)
}

// Write copies all of src, which stays the caller's, to dst at offset.
// The peer is not told, but a message
// sent afterwards arrives after the bytes. On iWARP, success means only that they have left.
// It waits as [Conn.Read] does, so if ctx ends first, release src rather than change it.
func (c *Conn) Write(ctx context.Context, dst Remote, offset uint64, src Buffer) error {
	_, err := c.await(ctx, transfer(opWrite, src, dst, offset))
	return err
}

// WriteFunc is [Conn.Write] in the manner of [Conn.ReadFunc]. Leave src unchanged until done runs.
func (c *Conn) WriteFunc(dst Remote, offset uint64, src Buffer, done func(error)) error {
	return c.start(transfer(opWrite, src, dst, offset), done)
}

// WriteBatch is [Conn.Write] in the manner of [Conn.ReadBatch].
func (c *Conn) WriteBatch(ctx context.Context, segments []Segment) error {
	_, err := c.await(ctx, newOperation(opWrite, segments...))
	return err
}

// WriteBatchFunc is [Conn.WriteBatch] in the manner of [Conn.ReadFunc].
func (c *Conn) WriteBatchFunc(segments []Segment, done func(error)) error {
	return c.start(newOperation(opWrite, segments...), done)
}

// WriteImmediate is [Conn.Write] that also runs the peer's OnWriteImmediate. Kernel iWARP gives [errors.ErrUnsupported].
func (c *Conn) WriteImmediate(ctx context.Context, dst Remote, offset uint64, src Buffer, immediate uint32) error {
	_, err := c.await(ctx, writeImmediate(src, dst, offset, immediate))
	return err
}

// WriteImmediateFunc is [Conn.WriteImmediate] in the manner of [Conn.ReadFunc].
func (c *Conn) WriteImmediateFunc(dst Remote, offset uint64, src Buffer, immediate uint32, done func(error)) error {
	return c.start(writeImmediate(src, dst, offset, immediate), done)
}

// FetchAdd atomically adds delta to the 8 aligned bytes at offset in dst, and
// returns their old value. A device without atomics gives [errors.ErrUnsupported].
func (c *Conn) FetchAdd(ctx context.Context, dst Remote, offset, delta uint64) (old uint64, err error) {
	return c.await(ctx, atomicOp(opFetchAdd, dst, offset, delta, 0))
}

// FetchAddFunc is [Conn.FetchAdd] in the manner of [Conn.ReadFunc].
func (c *Conn) FetchAddFunc(dst Remote, offset, delta uint64, done func(old uint64, err error)) error {
	return c.startWithValue(atomicOp(opFetchAdd, dst, offset, delta, 0), done)
}

// CompareSwap is like [Conn.FetchAdd], but stores swap if the old value equals compare.
func (c *Conn) CompareSwap(ctx context.Context, dst Remote, offset, compare, swap uint64) (old uint64, err error) {
	return c.await(ctx, atomicOp(opCompareSwap, dst, offset, compare, swap))
}

// CompareSwapFunc is [Conn.CompareSwap] in the manner of [Conn.ReadFunc].
func (c *Conn) CompareSwapFunc(dst Remote, offset, compare, swap uint64, done func(old uint64, err error)) error {
	return c.startWithValue(atomicOp(opCompareSwap, dst, offset, compare, swap), done)
}

// Flush waits until every message and operation accepted so far has completed.
// Sends need no Flush to go out. On InfiniBand and RoCE a completed message is
// in the peer's memory; on iWARP it has only left. A callback may call it,
// unless the loop is inline.
func (c *Conn) Flush(ctx context.Context) error {
	_, err := c.await(ctx, newOperation(opFlush))
	return err
}

// FlushFunc is [Conn.Flush] in the manner of [Conn.ReadFunc].
func (c *Conn) FlushFunc(done func(error)) error {
	return c.start(newOperation(opFlush), done)
}

func transfer(kind opKind, local Buffer, remote Remote, offset uint64) *operation {
	return newOperation(kind, Segment{local, remote, offset})
}

func writeImmediate(src Buffer, dst Remote, offset uint64, immediate uint32) *operation {
	op := transfer(opWriteImmediate, src, dst, offset)
	op.immediate = immediate
	return op
}

func atomicOp(kind opKind, dst Remote, offset, compareAdd, swap uint64) *operation {
	op := transfer(kind, Bytes(nil), dst, offset)
	op.compareAdd, op.swap = compareAdd, swap
	return op
}
