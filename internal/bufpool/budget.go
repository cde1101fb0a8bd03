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

// Unlimited is the limit of a budget that only counts.
const Unlimited = math.MaxInt64

// Budget caps the registered memory of the pools and regions that share it.
type Budget struct {
	limit  int64
	remedy string
	used   atomic.Int64

	mu    sync.Mutex
	pools map[*Pool]struct{}
	// shedFirst is nil until ShedFirst.
	shedFirst func()
}

// NewBudget makes a budget whose refusals end with remedy.
func NewBudget(limit int64, remedy string) *Budget {
	return &Budget{limit: limit, remedy: remedy, pools: map[*Pool]struct{}{}}
}

// Process is the budget for memory that the kernel pins.
var Process = sync.OnceValue(func() *Budget {
	limit, limited := sys.LockedMemoryLimit()
	if !limited {
		return NewBudget(Unlimited, "")
	}
	// The rest is for the program's own registrations, and for errors in the estimates of a NIC's rings.
	return NewBudget(limit-limit/8, fmt.Sprintf("raise the locked-memory limit, now %d KiB "+
		"(ulimit -l, LimitMEMLOCK= in a systemd unit, --ulimit memlock in Docker)", limit>>10))
})

// Priority says how much of a budget a request may use.
type Priority uint8

// The priorities.
const (
	// Optional memory only saves a copy, and stops at half the budget.
	Optional Priority = iota
	// Newcomer memory stops at three quarters, so that those already admitted can still send.
	Newcomer
	// Essential memory may use all of it.
	Essential
)

func (b *Budget) ceiling(p Priority) int64 { return b.limit / 4 * (int64(p) + 2) }

// ExhaustedError is a refusal by a budget.
type ExhaustedError struct {
	need, used, ceiling int64
	remedy              string
}

func (e *ExhaustedError) Error() string {
	return fmt.Sprintf("out of registered memory: need %d bytes, with %d in use of the %d allowed: %s",
		e.need, e.used, e.ceiling, e.remedy)
}

// Unwrap returns ENOMEM, as the kernel's own refusal does.
func (*ExhaustedError) Unwrap() error { return syscall.ENOMEM }

func (b *Budget) charge(n int64, p Priority) error {
	for reclaimed := false; ; {
		used := b.used.Load()
		switch {
		case n <= b.ceiling(p)-used:
			if b.used.CompareAndSwap(used, used+n) {
				return nil
			}
		case reclaimed || p == Optional:
			return &ExhaustedError{n, used, b.ceiling(p), b.remedy}
		default:
			Budgets{b}.Shed()
			reclaimed = true
		}
	}
}

func (b *Budget) members() []*Pool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Keys(b.pools))
}

// Usage is a budget's present state.
type Usage struct {
	Bytes       int64
	Free, InUse int
}

// Usage adds up the budget's pools.
func (b *Budget) Usage() Usage {
	usage := Usage{Bytes: b.used.Load()}
	for _, pool := range b.members() {
		pool.mu.Lock()
		usage.InUse += pool.inUse
		for i := range pool.classes {
			usage.Free += len(pool.classes[i].free)
		}
		pool.mu.Unlock()
	}
	return usage
}

// Budgets are charged together.
type Budgets []*Budget

// Charge takes n bytes from every budget or from none. It may be slow: to make
// room it deregisters idle slabs.
func (bs Budgets) Charge(n int, p Priority) error {
	for i, b := range bs {
		if err := b.charge(int64(n), p); err != nil {
			bs[:i].Refund(n)
			return err
		}
	}
	return nil
}

// ShedFirst has Shed begin with free, which refunds what is charged only in case it comes in useful. It replaces an earlier func.
func (bs Budgets) ShedFirst(free func()) {
	for _, b := range bs {
		b.mu.Lock()
		b.shedFirst = free
		b.mu.Unlock()
	}
}

// Shed frees every slab that is not in use. It is slow.
func (bs Budgets) Shed() {
	for _, b := range bs {
		b.mu.Lock()
		free := b.shedFirst
		b.mu.Unlock()
		if free != nil {
			free()
		}
		for _, pool := range b.members() {
			pool.shed(0, classCount, true)
		}
	}
}

// Refund undoes a Charge.
func (bs Budgets) Refund(n int) {
	for _, b := range bs {
		b.used.Add(-int64(n))
	}
}

// Limit returns the tightest limit.
func (bs Budgets) Limit() int64 {
	limit := int64(Unlimited)
	for _, b := range bs {
		limit = min(limit, b.limit)
	}
	return limit
}

// fits reports whether n bytes could be had if nothing else were in use.
func (bs Budgets) fits(n int, p Priority) bool {
	return !slices.ContainsFunc(bs, func(b *Budget) bool { return int64(n) > b.ceiling(p) })
}

// Roomy reports whether Optional memory is still to be had.
func (bs Budgets) Roomy() bool {
	for _, b := range bs {
		if b.used.Load() >= b.ceiling(Optional) {
			return false
		}
	}
	return true
}
