package qpactor

import (
	"fmt"
	"os"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Buffer is bytes to send, to WRITE from or to READ into. Any Buffer works on any connection, and
// one that is registered with the connection's device needs no copy.
//
// A Buffer is one of three kinds of memory. They differ in who owns the bytes:
//
//   - Pooled memory comes from [Memory.NewBuffer] or [Message.Retain]. You own it until you call
//     Release, or until a send succeeds and so takes it. Do not touch it after either. A send that
//     fails, a READ and a WRITE all leave it yours, so you must still release it. Copies and slices
//     of it are the same buffer: releasing or sending one gives up all of them. It stays mapped
//     even if its connection or loop ends first.
//   - Part of a region comes from [Region.Buffer], and belongs to the region. A send does not take
//     it, and may use the bytes in place, so leave them unchanged until a later Flush has
//     succeeded, or else until OnClose.
//   - Ordinary bytes come from [Bytes], and are always yours. A send copies them before it returns.
//
// Release does nothing to part of a region, to ordinary bytes, or to a buffer that a send has
// taken. So code that is handed a Buffer to keep can always release it when it is done, whatever
// its kind.
//
// The zero Buffer is no memory at all, and a send or an operation refuses it with [ErrReleased].
// For an empty buffer, use Bytes(nil).
type Buffer struct {
	// This field keeps == from compiling, which would not mean what Equal does.
	_ [0]func()
	// first points to the first byte. It is nil for device memory, so that no code can reach those
	// bytes, and an attempt is a plain panic.
	first  *byte
	length int
	// offset is where the bytes begin in their region or pooled buffer.
	offset int
	// raw is set for pooled memory, and region for part of a region.
	raw    *bufpool.Buffer
	region *Region
	// ticket shows whether the user still owns raw.
	ticket bufpool.Ticket
	// ordinary is set for memory from Bytes.
	ordinary bool
}

// Bytes returns ordinary memory as a Buffer. A send copies the bytes before it returns. A READ or
// WRITE copies them by way of pooled buffers, and uses p until it has its result or its context
// ends.
func Bytes(p []byte) Buffer {
	return Buffer{first: unsafe.SliceData(p), length: len(p), ordinary: true}
}

// lend returns the first size bytes of raw's payload as pooled memory that the caller owns.
func lend(raw *bufpool.Buffer, size int) Buffer {
	return Buffer{first: unsafe.SliceData(raw.Payload(size)), length: size, raw: raw, ticket: raw.Lend()}
}

// Bytes returns the memory. It returns nil once a pooled buffer has been released or sent, or once
// the buffer's region is closed. Do not use the slice after that point: race builds overwrite
// released memory with 0xDB to show the mistake. For device memory it always returns nil.
func (b Buffer) Bytes() []byte {
	if b.first == nil || !b.isUsable() {
		return nil
	}
	return b.bytes()
}

// Equal reports whether b and other are the same bytes of the same pooled buffer, region or
// ordinary memory. It does not look at the contents, so it works after a release too. A part of a
// grant does not equal the buffer that was granted. Any goroutine may call it.
func (b Buffer) Equal(other Buffer) bool {
	if !b.sharesHoldWith(&other) || b.length != other.length {
		return false
	}
	if b.ordinary {
		return b.first == other.first
	}
	return b.offset == other.offset
}

// isUsable reports whether the user may still touch the memory.
func (b *Buffer) isUsable() bool {
	switch {
	case b.raw != nil:
		return b.raw.Owned(b.ticket)
	case b.region != nil:
		return b.region.isOpen()
	}
	return b.ordinary
}

// bytes returns the memory without asking who owns it. The caller must have called hold. The
// slice has no spare capacity, since the bytes beyond it may belong to another buffer. bytes panics
// if b has device bytes.
func (b *Buffer) bytes() []byte { return unsafe.Slice(b.first, b.length) }

// isZero reports whether b is the zero Buffer, which stands for no memory at all.
func (b *Buffer) isZero() bool { return !b.ordinary && b.holder() == nil }

// Len returns the number of bytes.
func (b Buffer) Len() int { return b.length }

// Slice returns the bytes from start up to end, as the expression b[start:end] would. The second
// argument is an end, whereas that of [Region.Buffer] and [Remote.Slice] is a length. Slice panics
// if the bytes are out of range.
//
// A slice of pooled memory is still the same buffer, so releasing or sending it gives up the whole.
func (b Buffer) Slice(start, end int) Buffer {
	if start < 0 || end < start || end > b.length {
		panic(fmt.Sprintf("qpactor: Buffer.Slice(%d, %d) is out of range for %d bytes; "+
			"it takes a start and an end, as b[start:end] does", start, end, b.length))
	}
	// A pointer to the end of the bytes would keep whatever follows them alive.
	if b.first != nil && start < b.length {
		b.first = (*byte)(unsafe.Add(unsafe.Pointer(b.first), start))
	}
	b.offset += start
	b.length = end - start
	return b
}

// Release gives pooled memory back. If an operation still uses the memory, it is reused only after
// that has finished. Release does nothing, and reports false, if the buffer is not pooled or has
// already been released or sent. Any goroutine may call it.
func (b Buffer) Release() bool { return b.raw != nil && b.raw.Release(b.ticket) }

// Rights returns the rights of the region that the buffer is part of, even once that is closed.
// They include AllowRead if the region's memory could be registered only for reading. For any other
// kind of buffer, Rights returns 0.
func (b Buffer) Rights() Rights {
	switch {
	case b.region == nil:
		return 0
	case b.isReadOnly():
		return b.region.rights | AllowRead
	}
	return b.region.rights
}

// RemoteOn returns a descriptor of just this part of a region, to send to a peer of m. The
// descriptor's key still opens the whole region. A buffer that is not part of a region gives
// [ErrNoRight]. [Memory.Grant] takes any kind of buffer, and makes a key that opens nothing else.
func (b Buffer) RemoteOn(m Memory) (Remote, error) {
	if b.region == nil {
		return Remote{}, fmt.Errorf("describe a buffer to a peer: %w: "+
			"only parts of a region are open to peers; Memory.Grant opens any buffer", ErrNoRight)
	}
	whole, err := b.region.RemoteOn(m)
	if err != nil {
		return Remote{}, err
	}
	return whole.Slice(uint64(b.offset), uint64(b.Len()))
}

func addressOf(mem []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem)))) }

func (b *Buffer) addr() uint64 { return uint64(uintptr(unsafe.Pointer(b.first))) }

// owner returns the buffer that b's memory belongs to. That is b itself, unless b is part of a
// grant.
func (b *Buffer) owner() *Buffer {
	for b.region != nil && b.region.origin.IsGrant() {
		b = &b.region.source
	}
	return b
}

// expectsNoCopy reports whether b's memory is of a kind that a device uses in place. Ordinary bytes
// are not, and nor is a copy on the heap that the library has made.
func (b *Buffer) expectsNoCopy() bool {
	owner := b.owner()
	return owner.region != nil || (owner.raw != nil && owner.raw.Pool() != nil)
}

// holder keeps memory from being reused or deregistered until its Drop is called.
type holder interface{ Drop() }

// hold keeps the memory until drop, even if the user releases the buffer or closes its region. It
// reports false if the user has already done so.
func (b *Buffer) hold() bool {
	switch {
	case b.raw != nil:
		return b.raw.Hold(b.ticket)
	case b.region != nil:
		return b.region.hold()
	}
	return b.ordinary
}

// sharesHoldWith reports whether a hold on other keeps b too.
func (b *Buffer) sharesHoldWith(other *Buffer) bool {
	return b.raw == other.raw && b.ticket == other.ticket && b.region == other.region && b.ordinary == other.ordinary
}

// holder returns what a hold on b is counted in. It returns nil for ordinary bytes, which need
// none.
func (b *Buffer) holder() holder {
	switch {
	case b.raw != nil:
		return b.raw
	case b.region != nil:
		return (*regionHold)(b.region)
	}
	return nil
}

// drop ends a hold.
func (b *Buffer) drop() {
	if h := b.holder(); h != nil {
		h.Drop()
	}
}

// asSource returns the span by which d can read a held buffer, or false if the bytes must be
// copied.
func (b *Buffer) asSource(d *queues.Device) (queues.Span, bool) { return b.spanOn(d, 0) }

// asDestination returns the span by which a READ on d can land in a held buffer, or false if the
// bytes must be copied. Some devices give the peer a key with which to write a READ's answer. On
// those, a READ never lands directly in the user's host memory. Device memory has no other way, so
// there it may land in a grant that the user has opened to the peer's WRITEs.
func (b *Buffer) asDestination(d *queues.Device) (queues.Span, bool) {
	if !d.Has(provider.QuirkReadNeedsRemoteWrite) {
		return b.spanOn(d, verbs.AccessLocalWrite)
	}
	if b.OnDevice() && b.isInWritableGrantOn(d) {
		return b.spanOn(d, verbs.AccessRemoteWrite)
	}
	return queues.Span{}, false
}

// isInWritableGrantOn reports whether b lies in a grant that lets the peers on d WRITE.
func (b *Buffer) isInWritableGrantOn(d *queues.Device) bool {
	for r := b.region; r != nil && r.origin.IsGrant(); r = r.source.region {
		if r.rights&AllowWrite != 0 && r.registrationOn(d) != nil {
			return true
		}
	}
	return false
}

// spanOn returns the buffer's address and key on d, if it is registered there with at least the
// access flags in need. Reading needs no flag. A grant holds its source, so where the grant has no
// such registration, that of the source serves.
func (b *Buffer) spanOn(d *queues.Device, need verbs.Access) (queues.Span, bool) {
	offset := 0
	in := b
	for in.region != nil {
		offset += in.offset
		if reg := in.region.registrationOn(d); reg != nil && reg.access&need == need {
			return queues.Span{Addr: reg.remote.Addr + uint64(offset), Length: uint32(b.length), Key: reg.lkey}, true
		}
		in = &in.region.source
	}
	if in.raw == nil {
		return queues.Span{}, false
	}
	return queues.Span{Addr: b.addr(), Length: uint32(b.length), Key: in.raw.Key}, d.Owns(in.raw)
}

func (b *Buffer) isReadOnly() bool {
	region := b.owner().region
	return region != nil && region.readOnly.Load()
}

// checkWritable returns an error if b is part of a region that a device cannot write to.
func (b *Buffer) checkWritable() error {
	if b.isReadOnly() {
		return errs.Worded(os.ErrPermission, "the region could be registered only for reading; "+
			"if the program can write to it, as to a mapped file, pass that part through qpactor.Bytes")
	}
	return nil
}
