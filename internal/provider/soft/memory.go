//go:build linux

package soft

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

const remoteAccess = provider.AccessRemote

type pd struct {
	dev  *device
	life lifetime
}

func (d *device) NewPD() (provider.PD, error) { return &pd{dev: d}, nil }

func (p *pd) Close() error {
	_, err := p.dev.retire(&p.life, "regions, QPs, SRQs and address handles")
	return err
}

type mr struct {
	pd     *pd
	mem    []byte
	base   uint64
	key    uint32
	access provider.Access
	// inUse is read-locked around each access, and locked for good by Close.
	inUse sync.RWMutex
	once  sync.Once
}

type keyTable struct {
	mu      sync.RWMutex
	regions map[uint32]*mr
	// recent spares most look-ups the lock, for which all the loops of a process would contend. A key's low bits give its place.
	recent [1024]atomic.Pointer[mr]
}

func (t *keyTable) placeOf(key uint32) *atomic.Pointer[mr] {
	return &t.recent[key%uint32(len(t.recent))]
}

// find returns the region that has key, or nil.
func (t *keyTable) find(key uint32) *mr {
	place := t.placeOf(key)
	if m := place.Load(); m != nil && m.key == key {
		return m
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	m := t.regions[key]
	if m != nil {
		place.Store(m)
	}
	return m
}

func (t *keyTable) remove(m *mr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.regions, m.key)
	t.placeOf(m.key).CompareAndSwap(m, nil)
}

func (p *pd) Register(mem []byte, access provider.Access) (provider.MR, error) {
	switch {
	case len(mem) == 0:
		return nil, invalid("a region cannot be empty")
	case access&^(remoteAccess|provider.AccessLocalWrite|provider.AccessRelaxedOrdering|provider.AccessVetted) != 0:
		return nil, invalid("unknown access rights %#x", access)
	case access&(provider.AccessRemoteWrite|provider.AccessRemoteAtomic) != 0 && access&provider.AccessLocalWrite == 0:
		return nil, invalid("remote write and atomic access need local write access")
	}
	if access&provider.AccessVetted == 0 {
		if err := checkMapped(mem, access&provider.AccessLocalWrite != 0); err != nil {
			return nil, err
		}
	}
	if err := p.dev.use(&p.life); err != nil {
		return nil, err
	}
	m := &mr{pd: p, mem: mem, base: uint64(uintptr(unsafe.Pointer(&mem[0]))), access: access}
	if !p.dev.keys.add(m) {
		p.dev.unuse(&p.life)
		return nil, fmt.Errorf("soft0 allows %d regions: %w", maxObjects, syscall.ENOMEM)
	}
	return m, nil
}

// add gives m a key that says nothing about any other.
func (t *keyTable) add(m *mr) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.regions) >= maxObjects {
		return false
	}
	if t.regions == nil {
		t.regions = map[uint32]*mr{}
	}
	for m.key <= 0xff || t.regions[m.key] != nil {
		m.key = uint32(random())
	}
	t.regions[m.key] = m
	return true
}

func random() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return binary.NativeEndian.Uint64(b[:])
}

func (m *mr) Addr() uint64 { return m.base }
func (m *mr) LKey() uint32 { return m.key }
func (m *mr) RKey() uint32 { return m.key }

func (m *mr) Close() error {
	m.once.Do(func() {
		d := m.pd.dev
		d.keys.remove(m)
		m.inUse.Lock()
		d.unuse(&m.pd.life)
	})
	return nil
}

// find returns the region that has all of sge, with the rights needed. Its errors are Faults.
func (p *pd) find(sge provider.SGE, need provider.Access) (*mr, error) {
	m := p.dev.keys.find(sge.LKey)
	if m == nil || m.pd != p {
		return nil, iwarp.FaultSTag
	}
	offset, size := sge.Addr-m.base, uint64(len(m.mem))
	switch {
	case m.access&need != need:
		return nil, iwarp.FaultAccess
	case offset > size || uint64(sge.Length) > size-offset:
		return nil, iwarp.FaultBounds
	}
	return m, nil
}

// borrow is find that returns the bytes too, which stay registered until the region's giveBack.
func (p *pd) borrow(sge provider.SGE, need provider.Access) ([]byte, *mr, error) {
	m, err := p.find(sge, need)
	if err != nil {
		return nil, nil, err
	}
	if !m.inUse.TryRLock() {
		return nil, nil, iwarp.FaultSTag
	}
	return m.mem[sge.Addr-m.base:][:sge.Length], m, nil
}

func (m *mr) giveBack() { m.inUse.RUnlock() }

// buffers is a request's scatter or gather list.
type buffers struct {
	count int
	size  uint64
	sges  [maxSGE]provider.SGE
}

func (l *buffers) add(sge provider.SGE) {
	l.sges[l.count] = sge
	l.count++
	l.size += uint64(sge.Length)
}

// piece returns the first contiguous part of the size bytes at offset, which must lie within l.
func (l *buffers) piece(offset uint64, size int) provider.SGE {
	i := 0
	for ; offset >= uint64(l.sges[i].Length); i++ {
		offset -= uint64(l.sges[i].Length)
	}
	sge := l.sges[i]
	return provider.SGE{Addr: sge.Addr + offset, Length: min(sge.Length-uint32(offset), uint32(size)), LKey: sge.LKey}
}

func (l *buffers) allowed(p *pd, need provider.Access) bool {
	for _, sge := range l.sges[:l.count] {
		if _, err := p.find(sge, need); err != nil && sge.Length > 0 {
			return false
		}
	}
	return true
}

// scatter copies data to offset within l.
func (l *buffers) scatter(p *pd, offset uint64, data []byte) provider.Status {
	if offset+uint64(len(data)) > l.size {
		return provider.StatusLocalLength
	}
	for len(data) > 0 {
		mem, m, err := p.borrow(l.piece(offset, len(data)), provider.AccessLocalWrite)
		if err != nil {
			return provider.StatusLocalProtection
		}
		ok := copyUser(mem, data)
		if m.giveBack(); !ok {
			return provider.StatusLocalProtection
		}
		data, offset = data[len(mem):], offset+uint64(len(mem))
	}
	return provider.StatusSuccess
}
