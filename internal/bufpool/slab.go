package bufpool

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file adds slabs to a pool, and frees those that are idle. All of it is slow.

// slab is one mapping and its registration, cut into buffers of one class. A buffer from Adopt has
// a slab too, in which only recycle is set.
type slab struct {
	pool *Pool
	// recycle takes back a buffer of the slab.
	recycle      func(*Buffer)
	mem          []byte
	registration io.Closer

	// The pool's mu guards these. inUse counts the buffers that have been taken. recentlyUsed
	// spares the slab from the next Trim. removed is set once the slab has been chosen to be freed.
	inUse        int
	recentlyUsed bool
	removed      bool
}

// pageSize is a variable so that a test can try the page sizes of other machines.
var pageSize = os.Getpagesize()

// RoundToPages returns what the kernel charges for registering n bytes.
func RoundToPages(n int) int { return roundUp(n, pageSize) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// layout says how a slab of length bytes is cut into count buffers, one in every stride bytes. Each
// buffer lies at the end of its stride, and has a payload of size bytes.
type layout struct{ size, stride, count, length int }

// smallestSlab asks layOut for the fewest pages that hold one buffer.
const smallestSlab = 0

// layOut fits buffers for size bytes into a slab of about slabSize bytes. The slab has at least one
// buffer.
func (p *Pool) layOut(size, slabSize int) layout {
	stride := Headroom + size
	if size >= p.alignFrom {
		size = roundUp(size, Alignment)
		stride = Alignment + size
	}
	count := RoundToPages(max(slabSize, stride)) / stride
	length := RoundToPages(count * stride)
	if slabSize == sys.HugePage && stride <= sys.HugePage/16 {
		// Wasting at most a sixteenth makes the slab exactly one huge page.
		length = slabSize
	}
	return layout{size: size, stride: stride, count: count, length: length}
}

// nextSlabSize returns about how large the next slab of a class should be. Each is four times the
// size of the one before, so that registrations stay few, but none is a large share of the budget.
func (p *Pool) nextSlabSize(class int) int {
	const (
		firstSize      = 16 << 10
		mostGrowths    = 4
		slabsPerBudget = 32
	)
	p.mu.Lock()
	growths := min(len(p.classes[class].slabs), mostGrowths)
	p.mu.Unlock()
	size := int64(firstSize) << (2 * growths)
	return int(min(size, sys.HugePage, p.budgets.Limit()/slabsPerBudget))
}

// Grow adds a slab of buffers for size bytes. It is slow.
func (p *Pool) Grow(size int, priority Priority) error {
	class := classOf(size)
	if size > largestCached {
		// A user whose buffers keep growing would otherwise leave one of every smaller size behind.
		p.shed(classOf(largestCached)+1, class, shedAll)
	}
	// A full slab has more than the caller needs, so it may not use what is kept for Essential
	// memory.
	full := p.layOut(classSize(class), p.nextSlabSize(class))
	err := p.chargeAndAddSlab(class, full, min(priority, Newcomer))
	if !errors.Is(err, syscall.ENOMEM) || priority == Optional {
		return err
	}

	// Memory is short, so try the smallest slab that will do. The refusal may have been the
	// kernel's, which also counts the program's own registrations, and then the budgets have shed
	// nothing yet.
	p.budgets.Shed()
	if size <= largestCached {
		size = classSize(class)
	}
	return p.chargeAndAddSlab(class, p.layOut(size, smallestSlab), priority)
}

func (p *Pool) chargeAndAddSlab(class int, l layout, priority Priority) error {
	if err := p.budgets.Charge(l.length, priority); err != nil {
		return err
	}
	err := p.addSlab(class, l)
	if err != nil {
		p.budgets.Refund(l.length)
	}
	return err
}

// addSlab maps and registers a slab, and makes its buffers free.
func (p *Pool) addSlab(class int, l layout) error {
	p.changing.Lock()
	defer p.changing.Unlock()
	if p.closed {
		return net.ErrClosed
	}
	mem, err := sys.Map(l.length)
	if err != nil {
		return err
	}
	key, registration, err := p.register(mem)
	if err != nil {
		_ = sys.Unmap(mem)
		return err
	}
	s := &slab{pool: p, recycle: p.put, mem: mem, registration: registration, recentlyUsed: true}
	buffers := s.cut(l, class, key, len(p.classes[class].slabs))

	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.classes[class]
	c.slabs = append(c.slabs, s)
	// TryGet takes from the end of the list, so this hands the buffers out in order of address.
	for i := range slices.Backward(buffers) {
		c.free = append(c.free, &buffers[i])
	}
	return nil
}

// cut returns the buffers of a new slab. index is the number of slabs that its class already has.
func (s *slab) cut(l layout, class int, key uint32, index int) []Buffer {
	// Huge pages all start in the same cache set, so each slab begins by skipping a different
	// number of the pages that it has to spare.
	sparePages := (l.length - l.count*l.stride) / Alignment
	start := index % (sparePages + 1) * Alignment

	base := uint64(uintptr(unsafe.Pointer(&s.mem[0])))
	if relocated, ok := s.registration.(Relocated); ok {
		base = relocated.Addr()
	}
	buffers := make([]Buffer, l.count)
	for i := range buffers {
		end := start + (i+1)*l.stride
		begin := end - l.size - Headroom
		buffers[i] = Buffer{
			Mem:       s.mem[begin:end:end],
			Addr:      base + uint64(begin),
			Key:       key,
			class:     uint8(class),
			untouched: true,
			slab:      s,
		}
	}
	return buffers
}

// Trim frees the slabs that have not been used since the last Trim. It is slow.
func (p *Pool) Trim() { p.shed(0, classCount, keepRecent) }

// shedMode says which idle slabs to free.
type shedMode uint8

const (
	shedAll shedMode = iota
	keepRecent
)

// shed frees idle slabs of the classes from first up to, but not including, end.
func (p *Pool) shed(first, end int, mode shedMode) {
	p.changing.Lock()
	defer p.changing.Unlock()
	var idle []*slab
	p.mu.Lock()
	for i := first; i < end; i++ {
		idle = append(idle, p.classes[i].removeIdle(mode)...)
	}
	p.mu.Unlock()
	for _, s := range idle {
		p.deregister(s)
		_ = sys.Unmap(s.mem)
	}
}

// removeIdle takes idle slabs and their buffers out of the class, and returns those slabs. It also
// starts a new period for recentlyUsed. The caller holds the pool's mu.
func (c *sizeClass) removeIdle(mode shedMode) (idle []*slab) {
	for _, s := range c.slabs {
		spared := mode == keepRecent && s.recentlyUsed
		if s.inUse == 0 && !spared {
			s.removed = true
			idle = append(idle, s)
		}
		s.recentlyUsed = s.inUse > 0
	}
	if len(idle) > 0 {
		c.slabs = slices.DeleteFunc(c.slabs, func(s *slab) bool { return s.removed })
		c.free = slices.DeleteFunc(c.free, func(b *Buffer) bool { return b.slab.removed })
	}
	return idle
}

// deregister ends a slab's registration, and refunds its charge.
func (p *Pool) deregister(s *slab) {
	// Close fails only on a device that is gone, and then nothing touches the memory any more.
	_ = s.registration.Close()
	p.budgets.Refund(len(s.mem))
}
