//go:build linux

package soft

import (
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

const (
	// burstSize is where a write stops growing, which bounds what a full socket leaves to be copied. Each write
	// ends in a short TCP segment and wakes the peer, so one that the socket has room for may go on to longBurst.
	burstSize, longBurst = 256 << 10, 1 << 20
	burstPieces          = 512
	// copyLimit is the size up to which copying a payload is cheaper than pointing at it.
	copyLimit = 2048
)

// burst gathers frames for one system call: headers and small payloads by
// copy, large payloads where they lie.
type burst struct {
	// staged never outgrows its first capacity, since vector points into it.
	staged []byte
	// listed is how much of staged is in vector, and lent how much else is.
	listed, lent int
	vector       []unix.Iovec
	regions      []*mr
	// messages is for datagrams.
	messages messages
}

// burstPool holds as many bursts as were ever in use at once. Each engine has one, so that loops share no lock.
type burstPool struct {
	mu   sync.Mutex
	free []*burst
}

func (p *burstPool) get() *burst {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.free) - 1; last >= 0 {
		b := p.free[last]
		p.free = p.free[:last]
		return b
	}
	return &burst{staged: make([]byte, 0, burstSize+2*iwarp.MaxFrameSize)}
}

func (p *burstPool) put(b *burst) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, b)
}

func (b *burst) size() int { return len(b.staged) + b.lent }

// takesMore reports whether another frame may join a write that is to stop at limit.
func (b *burst) takesMore(limit int) bool {
	return b.size() < limit && len(b.staged) < burstSize && len(b.vector) < burstPieces
}

// gather adds size bytes from offset within l. If a region is gone it adds
// nothing, and takes back what was staged since start.
func (b *burst) gather(p *pd, l *buffers, offset uint64, size int, need provider.Access, mustCopy bool, start int) bool {
	listed, lent, pieces := b.listed, b.lent, len(b.vector)
	for size > 0 {
		mem, region, err := p.borrow(l.piece(offset, size), need)
		if err != nil || !b.add(mem, region, mustCopy) {
			b.staged, b.listed, b.lent, b.vector = b.staged[:start], listed, lent, b.vector[:pieces]
			return false
		}
		offset, size = offset+uint64(len(mem)), size-len(mem)
	}
	return true
}

// add takes over the loan of mem.
func (b *burst) add(mem []byte, region *mr, mustCopy bool) bool {
	if mustCopy || len(mem) <= copyLimit {
		defer region.giveBack()
		start := len(b.staged)
		b.staged = b.staged[:start+len(mem)]
		return copyUser(b.staged[start:], mem)
	}
	b.list()
	b.vector, b.regions, b.lent = append(b.vector, iovec(mem)), append(b.regions, region), b.lent+len(mem)
	return true
}

func (b *burst) list() {
	if b.listed < len(b.staged) {
		b.vector, b.listed = append(b.vector, iovec(b.staged[b.listed:])), len(b.staged)
	}
}

// write sends b, and copies to rest what the socket did not take. Flags apply only if all of b is staged.
func (b *burst) write(fd int, flags uintptr, rest *spool) syscall.Errno {
	if len(b.vector) == 0 {
		n, errno := rawSend(fd, b.staged, flags)
		rest.add(b.staged[n:])
		return errno
	}
	b.list()
	n, errno := rawSendVector(fd, b.vector)
	kept := guarded(func() {
		for _, v := range b.vector {
			skip := min(n, int(v.Len))
			rest.add(unsafe.Slice(v.Base, v.Len)[skip:])
			n -= skip
		}
	})
	if !kept {
		return unix.EFAULT
	}
	return errno
}

func (b *burst) reset() {
	for _, region := range b.regions {
		region.giveBack()
	}
	clear(b.regions)
	clear(b.vector)
	b.staged, b.vector, b.regions, b.listed, b.lent = b.staged[:0], b.vector[:0], b.regions[:0], 0, 0
}
