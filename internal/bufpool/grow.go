package bufpool

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// retryEvery is how often a waiting GetContext looks for room that other sizes, pools or loops have left.
const retryEvery = 20 * time.Millisecond

// Get returns a buffer for size bytes, and may be slow: it registers more memory if need be.
func (p *Pool) Get(size int, priority Priority) (*Buffer, error) {
	if b := p.TryGet(size); b != nil {
		return b, nil
	}
	p.growing.Lock()
	defer p.growing.Unlock()
	for {
		if b := p.TryGet(size); b != nil {
			return b, nil
		}
		if err := p.Grow(size, priority); err != nil {
			return nil, err
		}
	}
}

// GetContext is Get that waits for memory, in turn with its other callers, until ctx ends.
// A size that the budgets could never hold fails at once.
func (p *Pool) GetContext(ctx context.Context, size int, priority Priority) (*Buffer, error) {
	if !p.budgets.fits(p.layOut(size, 0).length, priority) {
		return p.Get(size, priority)
	}
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting behind others for registered memory: %w", context.Cause(ctx))
	}
	if b := p.TryGet(size); b != nil {
		return b, nil
	}
	for {
		returned := p.nextReturn(size)
		b, err := p.Get(size, priority)
		if !errors.Is(err, syscall.ENOMEM) {
			return b, err
		}
		select {
		case <-returned:
		case <-time.After(retryEvery):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}

func (p *Pool) nextReturn(size int) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.classes[classOf(size)]
	if c.returned == nil {
		c.returned = make(chan struct{})
	}
	return c.returned
}

// layout is how a slab of length bytes is cut into count buffers. Each ends its stride, and has size bytes after its headroom.
type layout struct{ size, stride, count, length int }

// layOut fits buffers of size into about that many bytes, and at least one.
func (p *Pool) layOut(size, bytes int) layout {
	stride := Headroom + size
	if size >= p.alignFrom {
		size = roundUp(size, Alignment)
		stride = Alignment + size
	}
	l := layout{size: size, stride: stride, count: RoundToPages(max(bytes, stride)) / stride}
	l.length = RoundToPages(l.count * stride)
	if bytes == sys.HugePage && stride <= sys.HugePage/16 {
		// A little waste buys a slab that one huge page can hold.
		l.length = bytes
	}
	return l
}

// Grow adds a slab of buffers for size bytes. It is slow.
func (p *Pool) Grow(size int, priority Priority) error {
	class := classOf(size)
	if size > largestCached {
		// A user whose buffers keep growing would otherwise leave one of every size behind.
		p.shed(classOf(largestCached)+1, class, true)
	}
	p.mu.Lock()
	slabs := len(p.classes[class].slabs)
	p.mu.Unlock()

	// Slabs grow fast, so that registrations stay few, but stay small beside the budget.
	bytes := int(min(16<<10<<(2*min(slabs, 4)), sys.HugePage, p.budgets.Limit()/32))
	err := p.chargeSlab(class, p.layOut(classSize(class), bytes), min(priority, Newcomer))
	if errors.Is(err, syscall.ENOMEM) && priority > Optional {
		// The kernel may run out before the budget does: it also counts the program's own registrations.
		p.budgets.Shed()
		if size <= largestCached {
			size = classSize(class)
		}
		err = p.chargeSlab(class, p.layOut(size, 0), priority)
	}
	return err
}

func (p *Pool) chargeSlab(class int, l layout, priority Priority) error {
	if err := p.budgets.Charge(l.length, priority); err != nil {
		return err
	}
	err := p.addSlab(class, l)
	if err != nil {
		p.budgets.Refund(l.length)
	}
	return err
}

// RoundToPages returns what the kernel charges for registering n bytes.
func RoundToPages(n int) int { return roundUp(n, pageSize) }

// pageSize is a variable so that a test can try those of other machines.
var pageSize = os.Getpagesize()

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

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
	s := &slab{pool: p, recycle: p.put, mem: mem, registration: registration, touched: true}
	// Huge pages all start in the same cache set, so each slab skips a different number of the pages that it has to spare.
	start := len(p.classes[class].slabs) % ((l.length-l.count*l.stride)/Alignment + 1) * Alignment
	base := uint64(uintptr(unsafe.Pointer(&mem[0])))
	if relocated, ok := registration.(Relocated); ok {
		base = relocated.Addr()
	}
	buffers := make([]Buffer, l.count)
	for i := range buffers {
		b, end := &buffers[i], start+(i+1)*l.stride
		b.Mem = mem[end-l.size-Headroom : end : end]
		b.Addr = base + uint64(end-len(b.Mem))
		b.Key, b.class, b.slab, b.untouched = key, uint8(class), s, true
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.classes[class]
	c.slabs = append(c.slabs, s)
	for i := range slices.Backward(buffers) {
		c.free = append(c.free, &buffers[i])
	}
	return nil
}
