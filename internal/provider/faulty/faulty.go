// Package faulty wraps a provider, to make it behave as badly as a real RDMA stack may, and to fail
// it on demand.
//
// There are three ways to cause trouble. [Config] sets lasting traits, such as delayed events and
// missing capabilities. A [Hook] fails chosen calls (calls.go). The methods in inject.go cause
// single events, such as the removal of a device. A seed fixes the random choices, though not how
// goroutines interleave.
//
// Each of the provider's objects has a wrapper here, whose field inner is the object that it wraps.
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

// Config says how the wrapper differs from the provider that it wraps. The zero value changes
// nothing.
type Config struct {
	// Seed fixes the random choices.
	Seed uint64
	// MaxDelay turns reordering on. Now and then an id's events, or a CQ's send
	// or receive completions, are held for up to this long while others pass.
	MaxDelay time.Duration
	// WithholdFlushes drops flush completions and AsyncLastWQEReached.
	WithholdFlushes bool
	// Garbage puts misleading values into those fields of a completion that verbs leaves undefined.
	Garbage bool

	// Without takes capabilities away. If it takes CapWaitsForReceive, connections get no RNR
	// retries.
	Without provider.Capabilities
	// NoInline takes inline data away.
	NoInline bool
	// MaxSGE and MaxQP, if set, lower the device's limits.
	MaxSGE, MaxQP int
	// SpareDevice lists one more device, last. It takes memory, but no address leads to it.
	SpareDevice bool
}

// Provider is the wrapper. Any goroutine may call any method.
type Provider struct {
	inner  provider.Provider
	config Config
	hook   atomic.Pointer[Hook]
	drop   atomic.Pointer[func() bool]
	// keptOpenKind is the string that KeepOpen was last given.
	keptOpenKind atomic.Value

	// routing is held from the fetch of a CM event until the event is queued, which keeps each id's
	// events in order. It is taken before mu.
	routing sync.Mutex

	mu      sync.Mutex
	rng     *rand.Rand
	devices map[provider.Device]*device
	// removed is set from RemoveDevices until RestoreDevices.
	removed bool
	open    map[*object]struct{}
	// These tables lead from an inner object, which is what an event names, to its wrapper.
	ids  map[provider.ID]*id
	qps  map[provider.QP]*qp
	cqs  map[provider.CQ]*cq
	srqs map[provider.SRQ]*srq
	// async is the set of open subscriptions to asynchronous events.
	async map[*asyncQueue]struct{}
}

// Wrap returns a provider that passes calls on to below, with the faults that config asks for.
func Wrap(below *verbs.Provider, config Config) *Provider {
	return &Provider{
		inner:   handle.Get[provider.Provider](below),
		config:  config,
		rng:     rand.New(rand.NewPCG(config.Seed, 0)),
		devices: map[provider.Device]*device{},
		open:    map[*object]struct{}{},
		ids:     map[provider.ID]*id{},
		qps:     map[provider.QP]*qp{},
		cqs:     map[provider.CQ]*cq{},
		srqs:    map[provider.SRQ]*srq{},
		async:   map[*asyncQueue]struct{}{},
	}
}

var registrations atomic.Uint64

// Register makes p selectable, under a name of its own, until unregister is called.
func (p *Provider) Register() (name verbs.ProviderName, unregister func()) {
	name = verbs.ProviderName(fmt.Sprintf("faulty%d", registrations.Add(1)))
	return name, provider.Register(string(name), p)
}

// Devices lists the devices. The list is empty from RemoveDevices until RestoreDevices.
func (p *Provider) Devices() ([]provider.Device, error) {
	if err := p.fault(ListDevices); err != nil {
		return nil, err
	}
	found, err := p.inner.Devices()
	if p.config.SpareDevice && len(found) > 0 {
		found = append(found, spareDevice{Device: found[0]})
	}
	var present []provider.Device
	for _, inner := range found {
		if d := p.deviceFor(inner); !d.gone() {
			present = append(present, d)
		}
	}
	return present, err
}

// spareDevice is a device under a second identity.
type spareDevice struct{ provider.Device }

func (d spareDevice) Info() provider.DeviceInfo {
	info := d.Device.Info()
	info.Name += "-spare"
	return info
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

// KeepOpen makes Close fail with EIO, and do nothing, for objects of one kind. The kinds are the
// keys in the result of Open. An empty kind lets all objects close again.
func (p *Provider) KeepOpen(kind string) { p.keptOpenKind.Store(kind) }

// object is embedded in the wrapper of everything that must be closed.
type object struct {
	provider *Provider
	// device is nil for CM channels and ids.
	device *device
	kind   string
	closed atomic.Bool
}

// init counts the object as open. d is nil for a CM channel or an id.
func (o *object) init(p *Provider, d *device, kind string) {
	o.provider = p
	o.device = d
	o.kind = kind
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open[o] = struct{}{}
}

// close closes the inner object. The first time that this succeeds it calls cleanUp, if that is not
// nil. A hook can fail the call only after all that, because a real Close that fails after a
// device's removal has destroyed its object all the same.
func (o *object) close(closeInner func() error, cleanUp func()) error {
	if o.provider.keptOpenKind.Load() == o.kind {
		return syscall.EIO
	}
	if err := closeInner(); err != nil {
		return err
	}
	if o.closed.Swap(true) {
		return nil
	}
	if cleanUp != nil {
		cleanUp()
	}
	o.provider.mu.Lock()
	delete(o.provider.open, o)
	o.provider.mu.Unlock()
	return o.provider.fault(Close)
}

// store, lookup, remove and values access one of p's tables under its lock.

func store[K comparable, V any](p *Provider, table map[K]V, key K, value V) {
	p.mu.Lock()
	defer p.mu.Unlock()
	table[key] = value
}

func lookup[K comparable, V any](p *Provider, table map[K]V, key K) V {
	p.mu.Lock()
	defer p.mu.Unlock()
	return table[key]
}

func remove[K comparable, V any](p *Provider, table map[K]V, key K) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(table, key)
}

func values[K comparable, V any](p *Provider, table map[K]V) []V {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(table))
}

func (p *Provider) random() uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.rng.Uint64()
}

// delay returns a random time of up to MaxDelay with a chance of 1 in oneIn, and otherwise 0.
func (p *Provider) delay(oneIn uint64) time.Duration {
	if p.config.MaxDelay <= 0 || p.random()%oneIn != 0 {
		return 0
	}
	return 1 + time.Duration(p.random()%uint64(p.config.MaxDelay))
}
