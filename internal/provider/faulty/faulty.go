// Package faulty wraps a provider, to make it behave as badly as a real RDMA
// stack may, and to fail it on demand. A seed fixes its choices, though not how
// goroutines interleave.
package faulty

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Config is how the wrapper differs from what it wraps. With the zero value it does not.
type Config struct {
	Seed uint64
	// MaxDelay turns reordering on. Now and then an id's events, or a CQ's send
	// or receive completions, are held for up to this long while others pass.
	MaxDelay time.Duration
	// WithholdFlushes drops flush completions and AsyncLastWQEReached.
	WithholdFlushes bool
	// Garbage fills the fields of a completion that are not valid.
	Garbage bool

	// Without takes capabilities away. Lacking CapWaitsForReceive, a connection gets no RNR retries.
	Without provider.Capabilities
	// NoInline takes inline data away.
	NoInline bool
	// MaxSGE and MaxQP, if set, lower the device's limits.
	MaxSGE, MaxQP int
}

// Provider is the wrapper. Any goroutine may call any method.
type Provider struct {
	inner  provider.Provider
	config Config
	hook   atomic.Pointer[Hook]
	drop   atomic.Pointer[func() bool]
	// kept is the kind of object that cannot be closed.
	kept atomic.Value

	// routing spans an event's fetch and its queueing, which keeps each id's
	// events in order. It is taken before mu.
	routing sync.Mutex

	mu      sync.Mutex
	dice    *rand.Rand
	devices map[provider.Device]*device
	removed bool
	open    map[*object]struct{}
	// These find the wrapper of an object that an event names.
	ids   map[provider.ID]*id
	qps   map[provider.QP]*qp
	cqs   map[provider.CQ]*cq
	srqs  map[provider.SRQ]*srq
	async map[*asyncQueue]struct{}
}

// Wrap returns a provider with faults.
func Wrap(below *verbs.Provider, config Config) *Provider {
	inner := handle.Get[provider.Provider](below)
	return &Provider{
		inner: inner, config: config, dice: rand.New(rand.NewPCG(config.Seed, 0)),
		devices: map[provider.Device]*device{}, open: map[*object]struct{}{},
		ids: map[provider.ID]*id{}, qps: map[provider.QP]*qp{}, cqs: map[provider.CQ]*cq{},
		srqs: map[provider.SRQ]*srq{}, async: map[*asyncQueue]struct{}{},
	}
}

var registrations atomic.Uint64

// Register makes p selectable, under a name of its own, until unregister is called.
func (p *Provider) Register() (name verbs.ProviderName, unregister func()) {
	name = verbs.ProviderName(fmt.Sprintf("faulty%d", registrations.Add(1)))
	return name, provider.Register(string(name), p)
}

// Devices lists the devices, which is none while they are removed.
func (p *Provider) Devices() ([]provider.Device, error) {
	if err := p.fault(ListDevices); err != nil {
		return nil, err
	}
	found, err := p.inner.Devices()
	var present []provider.Device
	for _, inner := range found {
		if d := p.deviceFor(inner); !d.gone() {
			present = append(present, d)
		}
	}
	return present, err
}

// Open counts, by kind, the objects that have been made and not closed.
func (p *Provider) Open() map[string]int {
	p.mu.Lock()
	defer p.mu.Unlock()
	counts := map[string]int{}
	for o := range p.open {
		counts[o.kind]++
	}
	return counts
}

// KeepOpen has the Close of one kind of object, as Open names it, fail with EIO and do nothing. An empty kind ends that.
func (p *Provider) KeepOpen(kind string) { p.kept.Store(kind) }

// object is what all wrappers of something that must be closed share.
type object struct {
	p *Provider
	// device is nil for what belongs to none.
	device *device
	kind   string
	closed atomic.Bool
}

func (o *object) init(p *Provider, d *device, kind string) {
	o.p, o.device, o.kind = p, d, kind
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open[o] = struct{}{}
}

// close closes what o wraps, and then calls forget once. An injected failure
// comes after the fact, as after a device's removal, when the object is gone all the same.
func (o *object) close(closeInner func() error, forget func()) error {
	if o.p.kept.Load() == o.kind {
		return syscall.EIO
	}
	if err := closeInner(); err != nil {
		return err
	}
	if o.closed.Swap(true) {
		return nil
	}
	if forget != nil {
		forget()
	}
	o.p.mu.Lock()
	delete(o.p.open, o)
	o.p.mu.Unlock()
	return o.p.fault(Close)
}

func remember[K comparable, V any](p *Provider, table map[K]V, key K, value V) {
	p.mu.Lock()
	defer p.mu.Unlock()
	table[key] = value
}

func recall[K comparable, V any](p *Provider, table map[K]V, key K) V {
	p.mu.Lock()
	defer p.mu.Unlock()
	return table[key]
}

func forget[K comparable, V any](p *Provider, table map[K]V, key K) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(table, key)
}

func all[K comparable, V any](p *Provider, table map[K]V) []V {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(table))
}

func (p *Provider) random() uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.dice.Uint64()
}

// delay returns how long to hold something that is held one time in so many, or 0.
func (p *Provider) delay(oneIn uint64) time.Duration {
	if p.config.MaxDelay <= 0 || p.random()%oneIn != 0 {
		return 0
	}
	return 1 + time.Duration(p.random()%uint64(p.config.MaxDelay))
}
