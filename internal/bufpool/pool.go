package bufpool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// retryEvery is how often a waiting GetContext tries again. It is woken when a buffer of its own
// class returns, but not when other classes, pools or loops make room in the budgets.
const retryEvery = 20 * time.Millisecond

// Registrar registers a slab with a device. It returns the local key, and what to close in order to
// deregister the slab.
type Registrar func(mem []byte) (key uint32, registration io.Closer, err error)

// Relocated is implemented by a registration whose device may know the slab by an address other
// than its virtual one.
type Relocated interface{ Addr() uint64 }

// Pool keeps registered buffers, in classes by size. Any goroutine may use it.
type Pool struct {
	register Registrar
	budgets  Budgets
	// Buffers of at least alignFrom bytes have their payload at a multiple of Alignment.
	alignFrom int
	// firstWaiter is a lock that is handed on in order of arrival, and whose wait a context can
	// end. The GetContext that has waited longest holds it.
	firstWaiter chan struct{}

	// growing is held by a Get that adds a slab. Others who find the pool empty meanwhile wait for
	// that slab, instead of each adding one.
	growing sync.Mutex
	// changing is held across registering and deregistering, so TryGet and Put never take it.
	changing sync.Mutex

	// mu guards the remaining fields, and the counts in the slabs.
	mu      sync.Mutex
	classes [classCount]sizeClass
	inUse   int
	// closed changes under both changing and mu, so either is enough to read it.
	closed bool
}

// sizeClass is a pool's buffers of one size.
type sizeClass struct {
	free  []*Buffer
	slabs []*slab
	// returned is closed when a buffer returns. It is nil unless a GetContext has asked for it.
	returned chan struct{}
}

// NewPool makes an empty pool. The payload of a buffer for alignFrom bytes or more starts at a
// multiple of Alignment, which costs up to Alignment more bytes before it.
func NewPool(register Registrar, budgets Budgets, alignFrom int) *Pool {
	p := &Pool{register: register, budgets: budgets, alignFrom: alignFrom, firstWaiter: make(chan struct{}, 1)}
	for _, b := range budgets {
		b.addPool(p)
	}
	return p
}

// TryGet returns a free buffer for size bytes, or nil if there is none. It never blocks.
func (p *Pool) TryGet(size int) *Buffer {
	c := &p.classes[classOf(size)]
	p.mu.Lock()
	defer p.mu.Unlock()
	// The last buffer nearly always fits. A buffer is smaller than its class only if memory was
	// short when it was made.
	last := len(c.free) - 1
	for i := last; i >= 0; i-- {
		b := c.free[i]
		if len(b.Mem) < Headroom+size {
			continue
		}
		c.free[i] = c.free[last]
		c.free[last] = nil
		c.free = c.free[:last]
		p.inUse++
		b.slab.inUse++
		b.slab.recentlyUsed = true
		return b
	}
	return nil
}

// Get returns a buffer for size bytes. It may be slow, because it registers more memory if no
// buffer is free.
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

// GetContext returns a buffer for size bytes. If memory is short it waits until ctx ends, and
// waiting callers are served in order. A size that the budgets could never hold fails at once.
func (p *Pool) GetContext(ctx context.Context, size int, priority Priority) (*Buffer, error) {
	if smallest := p.layOut(size, smallestSlab); !p.budgets.couldFit(smallest.length, priority) {
		// No wait could help, so Get is left to fail with the budget's own error.
		return p.Get(size, priority)
	}
	select {
	case p.firstWaiter <- struct{}{}:
		defer func() { <-p.firstWaiter }()
	case <-ctx.Done():
		return nil, fmt.Errorf("waiting behind others for registered memory: %w", context.Cause(ctx))
	}
	if b := p.TryGet(size); b != nil {
		return b, nil
	}
	for {
		// The channel comes first, so that a buffer which returns just after Get fails is not
		// missed.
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

// nextReturn returns a channel that is closed when the next buffer of size's class returns.
func (p *Pool) nextReturn(size int) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &p.classes[classOf(size)]
	if c.returned == nil {
		c.returned = make(chan struct{})
	}
	return c.returned
}

// put takes a buffer back. In a closed pool, the last buffer of a slab unmaps that slab.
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
	lastOfSlab := b.slab.inUse == 0
	lastOfPool := p.inUse == 0
	p.mu.Unlock()
	if lastOfSlab {
		_ = sys.Unmap(b.slab.mem)
	}
	if lastOfPool {
		p.leaveBudgets()
	}
}

// counts returns how many of the pool's buffers are free, and how many are in use.
func (p *Pool) counts() (free, inUse int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range p.classes {
		free += len(p.classes[i].free)
	}
	return free, p.inUse
}

// Close deregisters all slabs. A slab stays mapped until its last buffer has returned.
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
	p.closed = true
	p.classes = [classCount]sizeClass{}
	var idle []*slab
	for _, s := range all {
		if s.inUse == 0 {
			idle = append(idle, s)
		}
	}
	allReturned := p.inUse == 0
	p.mu.Unlock()
	for _, s := range idle {
		_ = sys.Unmap(s.mem)
	}
	if allReturned {
		p.leaveBudgets()
	}
}

// leaveBudgets takes a closed pool out of its budgets' Usage, once all its buffers have returned.
func (p *Pool) leaveBudgets() {
	for _, b := range p.budgets {
		b.removePool(p)
	}
}
