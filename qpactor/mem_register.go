package qpactor

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/memory"
)

// Expose makes a region of size zeroed bytes, which peers may use with the given rights. The caller
// must close it.
//
// Each call maps and registers whole pages, which count against the memory limit until the region
// is revoked. So put many small values in one region.
func (m Memory) Expose(size int, rights Rights) (*Region, error) {
	r, err := m.expose(size, rights)
	if err != nil {
		return nil, fmt.Errorf("expose %d bytes: %w", size, err)
	}
	return r, nil
}

func (m Memory) expose(size int, rights Rights) (*Region, error) {
	if m.device == nil {
		return nil, errNoDevice
	}
	if err := checkRegion(&m.device.Traits, size, rights); err != nil {
		return nil, err
	}
	if rights&remoteRights == 0 {
		return nil, errors.New("give one or more of AllowRead, AllowWrite and AllowAtomic")
	}
	// The memory limit is checked later, by the registration. Until then the mapping costs only
	// address space.
	mem, err := sys.Map(size)
	if err != nil {
		return nil, err
	}
	return m.registerNew(newHostRegion(mem, rights, memory.Mapped))
}

// Register makes a region of the caller's own memory: a mapping, huge pages or a Go slice. With
// rights of 0, only this side can use it. The caller must close the region, and keep the memory
// mapped until [Region.Done]. Its pages count against the memory limit until it is revoked.
//
// Memory that a device cannot write to, such as a read-only file, is registered for reading only.
// If the rights need more than that, Register fails.
func (m Memory) Register(mem []byte, rights Rights) (*Region, error) {
	r, err := m.registerNew(newHostRegion(mem, rights, memory.Supplied))
	if err != nil {
		return nil, fmt.Errorf("register %d bytes: %w", len(mem), err)
	}
	return r, nil
}

// registerNew registers a new region with m's device, and returns it. If that fails, it closes the
// region.
func (m Memory) registerNew(r *Region) (*Region, error) {
	r.changing.Lock()
	reg, err := r.registerOn(m.device)
	r.changing.Unlock()
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	r.remote = reg.remote
	return r, nil
}

// Register makes a region of the caller's own memory for all devices of the given loops, such as
// those of a group. The rules of [Memory.Register] apply. The pages are pinned again for each loop
// and device, and each such pair has its own descriptor, so describe the region to a peer with
// [Region.RemoteOn].
//
// On a host with one device, the pages are pinned at once. With several, and on a device that
// appears later, they are pinned at their first use on each loop and device: RemoteOn, a send, a
// READ or a WRITE. That connection's later sends wait meanwhile, but no call blocks except
// RemoteOn. If the pinning fails, the bytes are copied, which loop.Stats.UnexpectedCopyBytes shows.
func Register(mem []byte, rights Rights, loops ...*loop.Loop) (*Region, error) {
	r := newHostRegion(mem, rights, memory.Supplied)
	r.loops = slices.Clone(loops)
	if err := r.serveLoops(); err != nil {
		return nil, fmt.Errorf("register %d bytes: %w", len(mem), errors.Join(err, r.Close()))
	}
	return r, nil
}

func newHostRegion(mem []byte, rights Rights, origin memory.Origin) *Region {
	return &Region{size: len(mem), mem: slices.Clip(mem), rights: rights, origin: origin}
}
