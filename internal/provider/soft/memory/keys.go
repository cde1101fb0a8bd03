//go:build linux

package memory

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

const (
	// MaxRegions is how many regions one KeyTable can hold.
	MaxRegions = 1 << 20
	// LocalRead is the rights that this side needs to read a region: none.
	LocalRead provider.Access = 0

	// minKey is the lowest key that a region gets.
	minKey = 0x100
	// cacheSize is how many regions a KeyTable can find without its lock.
	cacheSize = 1024
)

// KeyTable finds a device's regions by their keys. The zero value is empty, and any goroutine may
// use it.
type KeyTable struct {
	mu      sync.RWMutex
	regions map[uint32]*Region
	// cache spares most look-ups the lock, for which all the loops of a process would contend. A
	// key's low bits choose its slot.
	cache [cacheSize]atomic.Pointer[Region]
}

func (t *KeyTable) cacheSlot(key uint32) *atomic.Pointer[Region] { return &t.cache[key%cacheSize] }

// findUncached returns the region that has key, or nil. It puts the region in the cache.
func (t *KeyTable) findUncached(key uint32) *Region {
	t.mu.RLock()
	defer t.mu.RUnlock()
	r := t.regions[key]
	if r != nil {
		t.cacheSlot(key).Store(r)
	}
	return r
}

// add gives r a random key, from which a peer can guess no other.
func (t *KeyTable) add(r *Region) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.regions) >= MaxRegions {
		return fmt.Errorf("soft0 allows %d regions: %w", MaxRegions, syscall.ENOMEM)
	}
	if t.regions == nil {
		t.regions = map[uint32]*Region{}
	}
	for r.key < minKey || t.regions[r.key] != nil {
		r.key = randomKey()
	}
	t.regions[r.key] = r
	return nil
}

func randomKey() uint32 {
	var key [4]byte
	_, _ = rand.Read(key[:]) // It never fails.
	return binary.NativeEndian.Uint32(key[:])
}

func (t *KeyTable) remove(r *Region) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.regions, r.key)
	t.cacheSlot(r.key).CompareAndSwap(r, nil)
}

// Domain is a protection domain: a key is valid only in the domain that registered its region. Any
// goroutine may use it. It must not be copied once it has a region.
type Domain struct {
	// Keys is the table of the domain's device.
	Keys *KeyTable
}

// Register gives mem a key. The caller must keep mem in place until Deregister has returned.
func (d *Domain) Register(mem []byte, access provider.Access) (*Region, error) {
	const (
		hints          = provider.AccessRelaxedOrdering | provider.AccessVetted
		known          = provider.AccessLocalWrite | provider.AccessRemote | hints
		needLocalWrite = provider.AccessRemoteWrite | provider.AccessRemoteAtomic
	)
	writable := access&provider.AccessLocalWrite != 0
	switch {
	case len(mem) == 0:
		return nil, errs.Invalid("a region cannot be empty")
	case access&^known != 0:
		return nil, errs.Invalid("unknown access rights %#x", access)
	case access&needLocalWrite != 0 && !writable:
		return nil, errs.Invalid("remote write and atomic access need local write access")
	}
	if access&provider.AccessVetted == 0 {
		if err := checkMapped(mem, writable); err != nil {
			return nil, err
		}
	}
	r := &Region{domain: d, mem: mem, addr: uint64(uintptr(unsafe.Pointer(&mem[0]))), access: access}
	if err := d.Keys.add(r); err != nil {
		return nil, err
	}
	return r, nil
}

// find returns the region that holds all of sge and grants the rights in need. Its errors are of
// type iwarp.Fault.
func (d *Domain) find(sge provider.SGE, need provider.Access) (*Region, error) {
	r := d.Keys.cacheSlot(sge.LKey).Load()
	if r == nil || r.key != sge.LKey {
		r = d.Keys.findUncached(sge.LKey)
	}
	if r == nil || r.domain != d {
		return nil, iwarp.FaultSTag
	}
	switch {
	case r.access&need != need:
		return nil, iwarp.FaultAccess
	case !r.holds(sge):
		return nil, iwarp.FaultBounds
	}
	return r, nil
}

// Borrow returns the bytes that sge names, if one region holds them all and grants the rights in
// need. The region stays registered until the caller calls its Return. Errors are of type
// [iwarp.Fault].
func (d *Domain) Borrow(sge provider.SGE, need provider.Access) ([]byte, *Region, error) {
	r, err := d.find(sge, need)
	if err != nil {
		return nil, nil, err
	}
	if !r.inUse.TryRLock() {
		// The region is being deregistered.
		return nil, nil, iwarp.FaultSTag
	}
	return r.bytesOf(sge), r, nil
}

// Region is registered memory. Any goroutine may use it.
type Region struct {
	domain *Domain
	mem    []byte
	addr   uint64
	key    uint32
	access provider.Access
	// inUse is read-locked from Borrow to Return. Deregister locks it and never unlocks it.
	inUse sync.RWMutex
}

// holds reports whether all of sge lies in the region.
func (r *Region) holds(sge provider.SGE) bool {
	// An address below the region wraps round to an offset far above it.
	offset := sge.Addr - r.addr
	size := uint64(len(r.mem))
	return offset <= size && uint64(sge.Length) <= size-offset
}

func (r *Region) bytesOf(sge provider.SGE) []byte { return r.mem[sge.Addr-r.addr:][:sge.Length] }

// Addr returns the address of the region's first byte.
func (r *Region) Addr() uint64 { return r.addr }

// Key returns the region's key, which serves both this side and its peers.
func (r *Region) Key() uint32 { return r.key }

// Return ends one Borrow.
func (r *Region) Return() { r.inUse.RUnlock() }

// Deregister revokes the key, and waits until every borrower has returned the region. It must be
// called only once.
func (r *Region) Deregister() {
	r.domain.Keys.remove(r)
	r.inUse.Lock()
}
