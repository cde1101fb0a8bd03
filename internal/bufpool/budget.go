package bufpool

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Unlimited is the limit of a budget that counts bytes and refuses none.
const Unlimited = math.MaxInt64

// Budget limits the registered memory of the pools and regions that share it. Any goroutine may use
// it.
type Budget struct {
	limit  int64
	remedy string
	used   atomic.Int64

	mu    sync.Mutex
	pools map[*Pool]struct{}
	// shedFirst is the func that was given to ShedFirst, or nil.
	shedFirst func()
}

// NewBudget makes a budget of limit bytes. Its errors end with remedy, which tells the user how to
// raise the limit.
func NewBudget(limit int64, remedy string) *Budget {
	return &Budget{limit: limit, remedy: remedy, pools: map[*Pool]struct{}{}}
}

// Process returns the process's one budget for memory that the kernel pins.
var Process = sync.OnceValue(func() *Budget {
	limit, limited := sys.LockedMemoryLimit()
	if !limited {
		return NewBudget(Unlimited, "")
	}
	// An eighth of the kernel's limit is left for the program's own registrations, and for errors
	// in the estimated sizes of a NIC's rings.
	reserve := limit / 8
	return NewBudget(limit-reserve, fmt.Sprintf("raise the locked-memory limit, now %d KiB "+
		"(ulimit -l, LimitMEMLOCK= in a systemd unit, --ulimit memlock in Docker)", limit>>10))
})

// Priority says how full a request may make a budget.
type Priority uint8

const (
	// Optional is for memory that only saves a copy. It stops at half of the budget.
	Optional Priority = iota
	// Newcomer is for new connections, and for the user's buffers and regions. It stops at three
	// quarters, so that the connections that are already open can still send.
	Newcomer
	// Essential may use all of the budget.
	Essential
)

// ceiling returns the most that may be in use after a request of priority p.
func (b *Budget) ceiling(p Priority) int64 {
	quarter := b.limit / 4
	switch p {
	case Optional:
		return 2 * quarter
	case Newcomer:
		return 3 * quarter
	}
	return 4 * quarter
}

// exhaustedError is a budget's refusal.
type exhaustedError struct {
	need, used, ceiling int64
	remedy              string
}

func (e *exhaustedError) Error() string {
	return fmt.Sprintf("out of registered memory: need %d bytes, with %d in use of the %d allowed: %s",
		e.need, e.used, e.ceiling, e.remedy)
}

// Unwrap returns ENOMEM, which is also how the kernel refuses.
func (*exhaustedError) Unwrap() error { return syscall.ENOMEM }

// charge takes n bytes. If they do not fit, it frees the idle slabs and tries once more, unless the
// memory is only optional.
func (b *Budget) charge(n int64, p Priority) error {
	ceiling := b.ceiling(p)
	mayShed := p != Optional
	for {
		used := b.used.Load()
		switch {
		case n <= ceiling-used:
			if b.used.CompareAndSwap(used, used+n) {
				return nil
			}
		case mayShed:
			b.shed()
			mayShed = false
		default:
			return &exhaustedError{need: n, used: used, ceiling: ceiling, remedy: b.remedy}
		}
	}
}

// shed frees what is charged to the budget and is not in use.
func (b *Budget) shed() {
	b.mu.Lock()
	shedFirst := b.shedFirst
	b.mu.Unlock()
	if shedFirst != nil {
		shedFirst()
	}
	for _, pool := range b.members() {
		pool.shed(0, classCount, shedAll)
	}
}

func (b *Budget) addPool(p *Pool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.pools[p] = struct{}{}
}

func (b *Budget) removePool(p *Pool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.pools, p)
}

// members returns a copy of the list of pools, so that the caller can use them without b.mu.
func (b *Budget) members() []*Pool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.pools))
}

// Usage is a budget's present state.
type Usage struct {
	// Bytes is all that has been charged.
	Bytes int64
	// Free and InUse count the buffers of the budget's pools.
	Free, InUse int
}

// Usage returns the budget's present state.
func (b *Budget) Usage() Usage {
	usage := Usage{Bytes: b.used.Load()}
	for _, pool := range b.members() {
		free, inUse := pool.counts()
		usage.Free += free
		usage.InUse += inUse
	}
	return usage
}

// Budgets is a list of budgets that are charged together, such as the budgets of a loop and of the
// process.
type Budgets []*Budget

// Charge takes n bytes from every budget, or from none. A refusal matches ENOMEM. Charge may be
// slow, because it deregisters idle slabs to make room.
func (bs Budgets) Charge(n int, p Priority) error {
	for i, b := range bs {
		if err := b.charge(int64(n), p); err != nil {
			bs[:i].Refund(n)
			return err
		}
	}
	return nil
}

// Refund undoes a Charge.
func (bs Budgets) Refund(n int) {
	for _, b := range bs {
		b.used.Add(-int64(n))
	}
}

// ShedFirst sets a func that runs before any idle slab is freed to make room. It replaces the func
// of any earlier call. The func should free and refund whatever its owner keeps only in case it
// becomes useful.
func (bs Budgets) ShedFirst(free func()) {
	for _, b := range bs {
		b.mu.Lock()
		b.shedFirst = free
		b.mu.Unlock()
	}
}

// Shed frees every slab that is not in use, in all pools of the budgets. It is slow.
func (bs Budgets) Shed() {
	for _, b := range bs {
		b.shed()
	}
}

// Limit returns the lowest of the budgets' limits.
func (bs Budgets) Limit() int64 {
	limit := int64(Unlimited)
	for _, b := range bs {
		limit = min(limit, b.limit)
	}
	return limit
}

// couldFit reports whether n bytes could be charged if nothing else were in use.
func (bs Budgets) couldFit(n int, p Priority) bool {
	for _, b := range bs {
		if int64(n) > b.ceiling(p) {
			return false
		}
	}
	return true
}

// Roomy reports whether every budget still has room for Optional memory.
func (bs Budgets) Roomy() bool {
	for _, b := range bs {
		if b.used.Load() >= b.ceiling(Optional) {
			return false
		}
	}
	return true
}
