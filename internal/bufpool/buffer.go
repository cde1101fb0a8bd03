// Package bufpool holds message buffers: registered ones in slabs outside Go's
// heap, under a budget, and plain ones for data that waits.
package bufpool

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

const (
	// Headroom precedes every payload, for a protocol or UD header. It also
	// staggers buffers, which at a power-of-two stride would share cache sets.
	Headroom = 64
	// Alignment is what O_DIRECT can ask of a payload's address, whatever the size of a page.
	Alignment = 4096
	// MaxSize is the largest payload.
	MaxSize = 1 << 30

	smallestShift = 6
	// Sizes double up to 1<<coarseShift. Above that each doubling has four, so that at most a fifth is wasted.
	coarseShift   = 16
	coarseClasses = coarseShift - smallestShift + 1
	classCount    = coarseClasses + 4*(30-coarseShift)
	// A larger plain buffer is sized exactly and left to the collector.
	largestCached = 1 << 20
)

// Buffer is Headroom bytes followed by room for a payload.
type Buffer struct {
	Mem []byte
	// Addr and Key describe Mem to the device, if it is registered.
	Addr uint64
	Key  uint32

	class uint8
	// untouched is set until a registered buffer first comes back: so long it holds the zeros that it was mapped with.
	untouched bool
	slab      *slab
	// loan is a generation, a count of holds, and in bit 0 whether a user owns the buffer.
	loan atomic.Uint64
}

// Payload returns the first n bytes after the headroom.
func (b *Buffer) Payload(n int) []byte { return b.Mem[Headroom : Headroom+n : Headroom+n] }

// Clean zeroes the first n bytes after the headroom of a buffer that has just been taken.
func (b *Buffer) Clean(n int) {
	if !b.untouched {
		clear(b.Payload(n))
	}
}

// Pool returns the pool of a registered buffer, and nil for any other.
func (b *Buffer) Pool() *Pool {
	if b.slab == nil {
		return nil
	}
	return b.slab.pool
}

func classOf(size int) int {
	last := uint(max(size, 1) - 1)
	if size <= 1<<coarseShift {
		return bits.Len(last >> smallestShift)
	}
	shift := bits.Len(last) - 1
	return coarseClasses + 4*(shift-coarseShift) + int(last>>(shift-2)&3)
}

func classSize(class int) int {
	if class < coarseClasses {
		return 1 << (class + smallestShift)
	}
	class -= coarseClasses
	return (5 + class%4) << (coarseShift - 2 + class/4)
}

var plain [classCount]sync.Pool

// Plain returns an unregistered buffer for size bytes, which need not be zero.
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

// Adopt returns an unregistered buffer over mem, which includes the headroom. Its Put calls recycle.
func Adopt(mem []byte, recycle func(*Buffer)) *Buffer {
	return &Buffer{Mem: mem, slab: &slab{recycle: recycle}}
}

// Copy returns a plain buffer whose payload starts with data.
func Copy(data []byte) *Buffer {
	b := Plain(len(data))
	copy(b.Mem[Headroom:], data)
	return b
}

// Put gives back a buffer that was never lent.
func (b *Buffer) Put() {
	Poison(b.Mem)
	switch {
	case b.slab != nil:
		b.slab.recycle(b)
	case len(b.Mem) <= Headroom+largestCached:
		plain[b.class].Put(b)
	}
}

// Ticket proves ownership of a lent buffer. It goes stale when the loan ends,
// so a second release cannot free the buffer under its next owner.
type Ticket uint32

const (
	owned = 1
	hold  = 2
)

// Lend hands the buffer to a user. It goes back once it has been released and every hold dropped.
func (b *Buffer) Lend() Ticket { return Ticket(b.loan.Add(1<<32|owned) >> 32) }

// Owned reports whether the ticket is still good.
func (b *Buffer) Owned(t Ticket) bool { return t.matches(b.loan.Load()) }

// Hold keeps the buffer out of its pool until Drop, whatever its owner does.
func (b *Buffer) Hold(t Ticket) bool { return b.adjust(t, hold) }

// Take turns ownership into a hold.
func (b *Buffer) Take(t Ticket) bool { return b.adjust(t, hold-owned) }

// Release ends ownership.
func (b *Buffer) Release(t Ticket) bool {
	if !b.Take(t) {
		return false
	}
	b.Drop()
	return true
}

// Drop ends a hold. On a nil buffer it does nothing.
func (b *Buffer) Drop() {
	if b != nil && uint32(b.loan.Add(^uint64(hold-1))) == 0 {
		b.Put()
	}
}

func (t Ticket) matches(loan uint64) bool { return Ticket(loan>>32) == t && loan&owned != 0 }

func (b *Buffer) adjust(t Ticket, by uint64) bool {
	for {
		loan := b.loan.Load()
		if !t.matches(loan) {
			return false
		}
		if b.loan.CompareAndSwap(loan, loan+by) {
			return true
		}
	}
}
