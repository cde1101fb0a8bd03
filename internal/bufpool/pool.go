package bufpool

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Registrar registers a slab with a device.
type Registrar func(mem []byte) (key uint32, registration io.Closer, err error)

// Pool is registered buffers in power-of-two sizes. Any goroutine may use it.
type Pool struct {
	register Registrar
	budgets  Budgets

	// changing is held across registering and deregistering, and never by the fast methods.
	changing sync.Mutex

	mu      sync.Mutex
	classes [classCount]class
	inUse   int
	closed  bool
}

type class struct {
	free  []*Buffer
	slabs []*slab
}

type slab struct {
	pool         *Pool
	mem          []byte
	registration io.Closer
	inUse        int
	// touched spares the slab from the next Trim.
	touched bool
}

// NewPool makes an empty pool.
func NewPool(register Registrar, budgets Budgets) *Pool {
	p := &Pool{register: register, budgets: budgets}
	for _, b := range budgets {
		b.mu.Lock()
		b.pools[p] = struct{}{}
		b.mu.Unlock()
	}
	return p
}

// TryGet returns a free buffer for size bytes, or nil. It never blocks.
func (p *Pool) TryGet(size int) *Buffer {
	c := &p.classes[classOf(size)]
	p.mu.Lock()
	defer p.mu.Unlock()
	// Only the exactly sized large buffers can be too small.
	for i := len(c.free) - 1; i >= 0; i-- {
		if b := c.free[i]; len(b.Mem) >= Headroom+size {
			last := len(c.free) - 1
			c.free[i], c.free[last] = c.free[last], nil
			c.free = c.free[:last]
			p.inUse++
			b.slab.inUse++
			b.slab.touched = true
			return b
		}
	}
	return nil
}

// Get returns a buffer for size bytes, and may be slow: it registers more memory if need be.
func (p *Pool) Get(size int, priority Priority) (*Buffer, error) {
	for {
		if b := p.TryGet(size); b != nil {
			return b, nil
		}
		if err := p.Grow(size, priority); err != nil {
			return nil, err
		}
	}
}

// Grow adds a slab of buffers for size bytes. It is slow.
func (p *Pool) Grow(size int, priority Priority) error {
	index := classOf(size)
	if size <= largestCached {
		size = classSize(index)
	}
	stride := Headroom + size
	p.mu.Lock()
	slabs := len(p.classes[index].slabs)
	p.mu.Unlock()

	// Slabs grow fast, so that registrations stay few, but stay small beside the budget.
	length := RoundToPages(max(stride, int(min(16<<10<<(2*min(slabs, 4)), sys.HugePage, p.budgets.Limit()/32))))
	err := p.chargeSlab(index, stride, length, min(priority, Newcomer))
	if errors.Is(err, syscall.ENOMEM) && priority > Optional {
		// The kernel may run out before the budget does: it also counts a NIC's rings.
		p.budgets.Shed()
		err = p.chargeSlab(index, stride, RoundToPages(stride), priority)
	}
	return err
}

func (p *Pool) chargeSlab(index, stride, length int, priority Priority) error {
	if err := p.budgets.Charge(length, priority); err != nil {
		return err
	}
	err := p.addSlab(index, stride, length)
	if err != nil {
		p.budgets.Refund(length)
	}
	return err
}

// RoundToPages returns what the kernel charges for registering n bytes.
func RoundToPages(n int) int {
	page := os.Getpagesize()
	return (n + page - 1) / page * page
}

func (p *Pool) addSlab(index, stride, length int) error {
	p.changing.Lock()
	defer p.changing.Unlock()
	if p.closed {
		return net.ErrClosed
	}
	mem, err := sys.Map(length)
	if err != nil {
		return err
	}
	key, registration, err := p.register(mem)
	if err != nil {
		_ = sys.Unmap(mem)
		return err
	}
	s := &slab{pool: p, mem: mem, registration: registration, touched: true}
	buffers := make([]Buffer, length/stride)
	for i := range buffers {
		b := &buffers[i]
		b.Mem = mem[i*stride : (i+1)*stride : (i+1)*stride]
		b.Addr = uint64(uintptr(unsafe.Pointer(&b.Mem[0])))
		b.Key, b.class, b.slab = key, uint8(index), s
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.classes[index]
	c.slabs = append(c.slabs, s)
	for i := range slices.Backward(buffers) {
		c.free = append(c.free, &buffers[i])
	}
	return nil
}

func (p *Pool) put(b *Buffer) {
	p.mu.Lock()
	p.inUse--
	b.slab.inUse--
	if !p.closed {
		c := &p.classes[b.class]
		c.free = append(c.free, b)
		p.mu.Unlock()
		return
	}
	lastOfSlab, lastOfPool := b.slab.inUse == 0, p.inUse == 0
	p.mu.Unlock()
	if lastOfSlab {
		_ = sys.Unmap(b.slab.mem)
	}
	if lastOfPool {
		p.leaveBudgets()
	}
}

// Trim frees the slabs that have lain unused since the last Trim. It is slow.
func (p *Pool) Trim() { p.shed(false) }

func (p *Pool) shed(evenRecent bool) {
	p.changing.Lock()
	defer p.changing.Unlock()
	var idle []*slab
	p.mu.Lock()
	for i := range p.classes {
		c, before := &p.classes[i], len(idle)
		c.slabs = slices.DeleteFunc(c.slabs, func(s *slab) bool {
			keep := s.inUse > 0 || s.touched && !evenRecent
			s.touched = s.inUse > 0
			if !keep {
				idle = append(idle, s)
				s.inUse = -1
			}
			return !keep
		})
		if len(idle) > before {
			c.free = slices.DeleteFunc(c.free, func(b *Buffer) bool { return b.slab.inUse < 0 })
		}
	}
	p.mu.Unlock()
	for _, s := range idle {
		p.deregister(s)
		_ = sys.Unmap(s.mem)
	}
}

func (p *Pool) deregister(s *slab) {
	// This fails only on a device that is gone, and then nothing touches the memory.
	_ = s.registration.Close()
	p.budgets.Refund(len(s.mem))
}

// Close deregisters everything. A slab stays mapped until its last buffer is back.
func (p *Pool) Close() {
	p.changing.Lock()
	defer p.changing.Unlock()
	var all []*slab
	p.mu.Lock()
	for i := range p.classes {
		all = append(all, p.classes[i].slabs...)
	}
	p.mu.Unlock()
	for _, s := range all {
		p.deregister(s)
	}

	p.mu.Lock()
	p.closed, p.classes = true, [classCount]class{}
	all = slices.DeleteFunc(all, func(s *slab) bool { return s.inUse > 0 })
	empty := p.inUse == 0
	p.mu.Unlock()
	for _, s := range all {
		_ = sys.Unmap(s.mem)
	}
	if empty {
		p.leaveBudgets()
	}
}

func (p *Pool) leaveBudgets() {
	for _, b := range p.budgets {
		b.mu.Lock()
		delete(b.pools, p)
		b.mu.Unlock()
	}
}
