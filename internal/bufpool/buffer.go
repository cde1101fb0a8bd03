package bufpool

import (
	"sync"
	"sync/atomic"
)

const (
	// Headroom is the space before every payload, for a protocol or UD header. It also staggers the
	// buffers of a slab, which would compete for the same cache sets at a power-of-two stride.
	Headroom = 64
	// Alignment is the most that O_DIRECT can ask of a payload's address, whatever the page size.
	Alignment = 4096
	// MaxSize is the size of the largest payload.
	MaxSize = 1 << largestShift

	// largestCached is the size of the largest plain buffer that is reused. A larger one is
	// allocated at its exact size, and left to the garbage collector.
	largestCached = 1 << 20
)

// Buffer is Headroom bytes followed by room for a payload.
type Buffer struct {
	// Mem is the headroom and the payload.
	Mem []byte
	// Addr and Key describe Mem to the device, if the buffer is registered.
	Addr uint64
	Key  uint32

	class uint8
	// untouched is set until a registered buffer first returns to its pool. Whoever takes it while
	// this is set finds the zeros of a new mapping.
	untouched bool
	// slab is nil for a plain buffer.
	slab *slab
	// loan says who has a lent buffer. Its layout is in loan.go.
	loan atomic.Uint64
}

// Payload returns the first n bytes after the headroom.
func (b *Buffer) Payload(n int) []byte { return b.Mem[Headroom : Headroom+n : Headroom+n] }

// Clean zeroes the first n bytes of the payload. The buffer must have just been taken from its
// pool.
func (b *Buffer) Clean(n int) {
	if !b.untouched {
		clear(b.Payload(n))
	}
}

// Pool returns the pool of a registered buffer, and nil for any other buffer.
func (b *Buffer) Pool() *Pool {
	if b.slab == nil {
		return nil
	}
	return b.slab.pool
}

// plain has the unused plain buffers of each size class.
var plain [classCount]sync.Pool

// Plain returns an unregistered buffer for size bytes. Its bytes are not cleared.
func Plain(size int) *Buffer {
	class := classOf(size)
	if size <= largestCached {
		if b, ok := plain[class].Get().(*Buffer); ok {
			return b
		}
		size = classSize(class)
	}
	return &Buffer{Mem: make([]byte, Headroom+size), class: uint8(class)}
}

// Copy returns a plain buffer whose payload starts with a copy of data.
func Copy(data []byte) *Buffer {
	b := Plain(len(data))
	copy(b.Mem[Headroom:], data)
	return b
}

// Adopt returns an unregistered buffer over the caller's mem, which includes the headroom. When the
// buffer is returned, it goes to recycle instead of a pool.
func Adopt(mem []byte, recycle func(*Buffer)) *Buffer {
	return &Buffer{Mem: mem, slab: &slab{recycle: recycle}}
}

// Put returns a buffer that is not on loan. The caller must not touch it afterwards.
func (b *Buffer) Put() {
	Poison(b.Mem)
	switch {
	case b.slab != nil:
		b.slab.recycle(b)
	case len(b.Mem) <= Headroom+largestCached:
		plain[b.class].Put(b)
	}
}
