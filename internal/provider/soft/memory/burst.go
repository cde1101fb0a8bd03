//go:build linux

package memory

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// BurstSize is how many copied bytes make a burst full.
	BurstSize = 256 << 10
	// burstPieces is how many entries in its vector make a burst full.
	burstPieces = 512
	// CopyLimit is the size up to which copying a payload is cheaper than pointing at it.
	CopyLimit = 2048
)

// Burst collects the bytes of one system call. It copies headers and small payloads, and points at
// large payloads where they lie. One goroutine uses it, from [BurstPool.Get] to [BurstPool.Put].
type Burst struct {
	// Staged holds the copied bytes, and its user appends headers to it. It must never outgrow its
	// first capacity, because vector points into it.
	Staged []byte
	// vectored is how many bytes of Staged are in vector.
	vectored int
	// borrowed is how many bytes of vector lie in the user's memory. regions has the regions of
	// those bytes, which stay registered until Reset.
	borrowed int
	vector   []unix.Iovec
	regions  []*Region
	// Messages is for a user that sends the staged bytes as datagrams.
	Messages sock.Messages
}

// Size returns the number of bytes in the burst, whether copied or pointed at.
func (b *Burst) Size() int { return len(b.Staged) + b.borrowed }

// HasRoom reports whether another frame may join a write that should stop at limit bytes.
func (b *Burst) HasRoom(limit int) bool {
	return b.Size() < limit && len(b.Staged) < BurstSize && len(b.vector) < burstPieces
}

// Gather adds size bytes from offset within l, which must be registered in d with the rights in
// need. With mustCopy it copies even a large payload. If the memory is gone it reports false, and
// cuts Staged back to frameStart so that no header is left without its payload.
func (b *Burst) Gather(
	d *Domain, l *Buffers, offset uint64, size int, need provider.Access, mustCopy bool, frameStart int,
) bool {
	// These let a failure undo what the loop has added. b.regions is left for Reset.
	vectored := b.vectored
	borrowed := b.borrowed
	pieces := len(b.vector)
	for size > 0 {
		mem, region, err := d.Borrow(l.Piece(offset, size), need)
		if err != nil || !b.add(mem, region, mustCopy) {
			b.Staged = b.Staged[:frameStart]
			b.vectored = vectored
			b.borrowed = borrowed
			b.vector = b.vector[:pieces]
			return false
		}
		offset += uint64(len(mem))
		size -= len(mem)
	}
	return true
}

// add copies mem or points at it. It takes over the caller's Borrow of region, which it ends at
// once after a copy, and otherwise at Reset. It reports false if a page is gone.
func (b *Burst) add(mem []byte, region *Region, mustCopy bool) bool {
	if mustCopy || len(mem) <= CopyLimit {
		start := len(b.Staged)
		b.Staged = b.Staged[:start+len(mem)]
		copied := Copy(b.Staged[start:], mem)
		region.Return()
		return copied
	}
	b.addStagedToVector()
	b.vector = append(b.vector, sock.Iovec(mem))
	b.regions = append(b.regions, region)
	b.borrowed += len(mem)
	return true
}

// addStagedToVector adds to the vector the staged bytes that are not yet in it.
func (b *Burst) addStagedToVector() {
	if b.vectored < len(b.Staged) {
		b.vector = append(b.vector, sock.Iovec(b.Staged[b.vectored:]))
		b.vectored = len(b.Staged)
	}
}

// AllStaged reports whether Staged holds the whole burst.
func (b *Burst) AllStaged() bool { return len(b.vector) == 0 }

// Vector returns all of the burst's bytes, in order. It is valid until the burst next changes.
func (b *Burst) Vector() []unix.Iovec {
	b.addStagedToVector()
	return b.vector
}

// CopyRest adds to rest all but the first sent bytes of what Vector returned. It reports false if
// a page is gone.
func (b *Burst) CopyRest(sent int, rest *Spool) bool {
	return sys.CatchFault(func() {
		for _, piece := range b.vector {
			skip := min(sent, int(piece.Len))
			rest.Add(unsafe.Slice(piece.Base, piece.Len)[skip:])
			sent -= skip
		}
	})
}

// Reset empties the burst, and ends its Borrow of each region that it pointed into.
func (b *Burst) Reset() {
	b.Staged = b.Staged[:0]
	if len(b.regions) == 0 && b.AllStaged() {
		return
	}
	for _, region := range b.regions {
		region.Return()
	}
	clear(b.regions)
	clear(b.vector)
	b.vector = b.vector[:0]
	b.regions = b.regions[:0]
	b.vectored, b.borrowed = 0, 0
}

// BurstPool keeps as many bursts as were ever in use at once. The zero value is empty, and any
// goroutine may use it.
type BurstPool struct {
	// ready spares the lock to a pool that has one user at a time.
	ready atomic.Pointer[Burst]

	mu   sync.Mutex
	free []*Burst
}

// Get returns an empty burst.
func (p *BurstPool) Get() *Burst {
	if b := p.ready.Swap(nil); b != nil {
		return b
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.free) - 1; last >= 0 {
		b := p.free[last]
		p.free = p.free[:last]
		return b
	}
	// A burst that is not quite full must still take the frames of one more segment.
	return &Burst{Staged: make([]byte, 0, BurstSize+2*iwarp.MaxFrameSize)}
}

// Put takes back a burst, which must be empty.
func (p *BurstPool) Put(b *Burst) {
	if p.ready.CompareAndSwap(nil, b) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, b)
}
