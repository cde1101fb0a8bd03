package bufpool

import (
	"io"
	"slices"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Registrar registers a slab with a device.
type Registrar func(mem []byte) (key uint32, registration io.Closer, err error)

// Relocated is a registration whose device may know the slab by another address than its virtual one.
type Relocated interface{ Addr() uint64 }

// Pool is registered buffers, in classes by size. Any goroutine may use it.
type Pool struct {
	register Registrar
	budgets  Budgets
	// Buffers of at least alignFrom bytes have their payload at a multiple of Alignment.
	alignFrom int
	// turn is held by the GetContext that has waited longest.
	turn chan struct{}

	// growing is held by a Get that adds a slab, so that others who find the pool empty meanwhile share that one.
	growing sync.Mutex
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
	// returned, if not nil, is closed when a buffer comes back.
	returned chan struct{}
}

type slab struct {
	pool         *Pool
	recycle      func(*Buffer)
	mem          []byte
	registration io.Closer
	inUse        int
	// touched spares the slab from the next Trim.
	touched bool
}

// NewPool makes an empty pool. The payload of a buffer for alignFrom bytes or more
// starts at a multiple of Alignment, which costs that buffer as many bytes.
func NewPool(register Registrar, budgets Budgets, alignFrom int) *Pool {
	p := &Pool{register: register, budgets: budgets, alignFrom: alignFrom, turn: make(chan struct{}, 1)}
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
	// A buffer is smaller than its class only if memory was short when it was made.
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

func (p *Pool) put(b *Buffer) {
	b.untouched = false
	p.mu.Lock()
	p.inUse--
	b.slab.inUse--
	if !p.closed {
		c := &p.classes[b.class]
		c.free = append(c.free, b)
		if c.returned != nil {
			close(c.returned)
			c.returned = nil
		}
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
func (p *Pool) Trim() { p.shed(0, classCount, false) }

// shed frees the idle slabs of the classes from first up to end.
func (p *Pool) shed(first, end int, evenRecent bool) {
	p.changing.Lock()
	defer p.changing.Unlock()
	var idle []*slab
	p.mu.Lock()
	for i := first; i < end; i++ {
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
