package qpactor

import (
	"fmt"
	"os"
	"slices"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Buffer is bytes to send, to WRITE from or to READ into. Any Buffer works on any
// connection. Those that are registered with its device need no copy. It is one of:
//
//   - Pooled memory, from [Memory.NewBuffer] or Retain. Its holder owns it until
//     Release, or until a send takes it. Copies and slices of it are the same buffer.
//     It stays mapped even if its connection or loop ends first.
//   - Part of a [Region], which stays the region's.
//   - Ordinary bytes, from [Bytes].
type Buffer struct {
	// data has no spare capacity, since what lies beyond it may be another's.
	data   []byte
	raw    *bufpool.Buffer
	region *Region
	ticket bufpool.Ticket
	// borrowed is set for ordinary bytes.
	borrowed bool
}

// Bytes returns ordinary memory as a Buffer. A send copies it before it returns. A READ or
// WRITE copies it through pool buffers until its result, or until its context has ended.
func Bytes(p []byte) Buffer { return Buffer{data: slices.Clip(p), borrowed: true} }

func lend(raw *bufpool.Buffer, size int) Buffer {
	return Buffer{data: raw.Payload(size), raw: raw, ticket: raw.Lend()}
}

// Bytes returns the memory, or nil once the buffer is no longer the caller's or its region
// is closed. Do not keep the slice beyond that: race builds overwrite pooled memory with 0xDB.
func (b Buffer) Bytes() []byte {
	if b.borrowed || b.raw != nil && b.raw.Owned(b.ticket) || b.region != nil && b.region.isOpen() {
		return b.data
	}
	return nil
}

func (b *Buffer) bytes() []byte { return b.data }

// isZero reports whether b is the zero Buffer, which stands for no memory at all.
func (b *Buffer) isZero() bool { return !b.borrowed && b.holder() == nil }

// Len returns the number of bytes.
func (b Buffer) Len() int { return len(b.data) }

// Slice selects the bytes from start up to end. Like slicing, it panics if they are out of range.
func (b Buffer) Slice(start, end int) Buffer {
	if start < 0 || end < start || end > len(b.data) {
		panic(fmt.Sprintf("qpactor: Buffer.Slice(%d, %d) is out of range for %d bytes", start, end, len(b.data)))
	}
	b.data = b.data[start:end:end]
	return b
}

// Release gives pooled memory up. If an operation still uses it, it is reused only after that. It
// reports false, and does nothing, if the buffer is not pooled or was no longer the caller's.
func (b Buffer) Release() bool { return b.raw != nil && b.raw.Release(b.ticket) }

// Rights returns those of the region that the buffer is part of, even once that is closed, and 0 for any
// other buffer. AllowRead is among them if the region's memory could be registered only for reading.
func (b Buffer) Rights() Rights {
	switch {
	case b.region == nil:
		return 0
	case b.region.readOnly.Load():
		return b.region.rights | AllowRead
	}
	return b.region.rights
}

// RemoteOn is [Region.RemoteOn] for just this part of a region. Its key still opens
// the whole region; [Memory.Grant] gives one that does not.
func (b Buffer) RemoteOn(m Memory) (Remote, error) {
	if b.region == nil {
		return Remote{}, fmt.Errorf("describe a buffer to a peer: %w: only parts of a region are open to peers; Memory.Grant opens any buffer", ErrNoRight)
	}
	whole, err := b.region.RemoteOn(m)
	if err != nil {
		return Remote{}, err
	}
	return whole.Slice(b.offsetInRegion(), uint64(b.Len()))
}

func (b *Buffer) offsetInRegion() uint64 { return b.addr() - addressOf(b.region.mem) }

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

func (b *Buffer) addr() uint64 { return addressOf(b.data) }

// holder is what keeps memory from being reused or deregistered, until Drop.
type holder interface{ Drop() }

// hold keeps the memory until drop, and reports false if it is no longer the caller's.
func (b *Buffer) hold() bool {
	switch {
	case b.raw != nil:
		return b.raw.Hold(b.ticket)
	case b.region != nil:
		return b.region.hold()
	}
	return b.borrowed
}

// holder returns nil for memory that needs none.
func (b *Buffer) holder() holder {
	switch {
	case b.raw != nil:
		return b.raw
	case b.region != nil:
		return (*regionHold)(b.region)
	}
	return nil
}

func (b *Buffer) drop() {
	if h := b.holder(); h != nil {
		h.Drop()
	}
}

// asSource returns the held buffer as d reads it, or false if it has to be copied.
func (b *Buffer) asSource(d *queues.Device) (queues.Span, bool) { return b.spanOn(d, 0) }

// asDestination is asSource for a READ. A device that tells the peer a key by which to write there is never given a user's memory.
func (b *Buffer) asDestination(d *queues.Device) (queues.Span, bool) {
	span, ok := b.spanOn(d, verbs.AccessLocalWrite)
	return span, ok && !d.Has(provider.QuirkReadNeedsRemoteWrite)
}

func (b *Buffer) spanOn(d *queues.Device, need verbs.Access) (queues.Span, bool) {
	switch {
	case b.raw != nil:
		return queues.Span{Addr: b.addr(), Length: uint32(b.Len()), Key: b.raw.Key}, d.Owns(b.raw)
	case b.region != nil:
		if g := b.region.registrationOn(d); g != nil && g.mr.Access()&need == need {
			return queues.Span{Addr: g.remote.Addr + b.offsetInRegion(), Length: uint32(b.Len()), Key: g.mr.LKey()}, true
		}
	}
	return queues.Span{}, false
}

// isVetted reports whether a registration has shown if a device can write to the memory.
func (b *Buffer) isVetted() bool {
	return b.raw != nil || b.region != nil && (!b.region.isGrant() || b.region.source.isVetted())
}

func (b *Buffer) checkWritable() error {
	if b.region != nil && b.region.readOnly.Load() {
		return errs.Worded(os.ErrPermission, "the region could be registered only for reading; if the program can write to it, "+
			"as to a mapped file, pass that part through qpactor.Bytes")
	}
	return nil
}
