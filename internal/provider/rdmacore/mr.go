//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/memmap"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

type mr struct {
	object
	raw        *C.struct_ibv_mr
	addr       uint64
	lkey, rkey uint32
}

func (p *pd) Register(mem []byte, access provider.Access) (provider.MR, error) {
	if err := checkRegion(mem, access); err != nil {
		return nil, err
	}
	return p.registerAddress(uint64(address(&mem[0])), len(mem), access)
}

// registerAddress registers size bytes at a virtual address, without touching them.
func (p *pd) registerAddress(start uint64, size int, access provider.Access) (provider.MR, error) {
	return p.newMR(func(m *mr) (errno error) {
		addr := C.uint64_t(p.deviceAddress(start, size, access))
		rights := C.uint(access &^ (provider.AccessRelaxedOrdering | provider.AccessVetted))
		optional := C.uint(access & provider.AccessRelaxedOrdering)
		m.raw, errno = C.rl_register_at(p.raw, C.uintptr_t(start), C.size_t(size), &addr, rights, optional)
		m.addr = uint64(addr)
		return errno
	})
}

// newMR makes an MR with register, which sets its fields raw and addr.
func (p *pd) newMR(register func(*mr) (errno error)) (provider.MR, error) {
	m := &mr{}
	create := func() error {
		errno := register(m)
		return checkPointer(m.raw, errno)
	}
	if err := m.open(p.device, create, &p.object); err != nil {
		return nil, err
	}
	m.lkey = uint32(m.raw.lkey)
	m.rkey = uint32(m.raw.rkey)
	return m, nil
}

// deviceAddress returns the address by which the device is to know the size bytes at start.
func (p *pd) deviceAddress(start uint64, size int, access provider.Access) uint64 {
	if access&provider.AccessRemote != 0 && p.device.quirks.Has(provider.QuirkReusesKeys) {
		return freshAddress(start, size)
	}
	return start
}

func checkRegion(mem []byte, access provider.Access) error {
	writes := access&provider.AccessLocalWrite != 0
	switch {
	case len(mem) == 0:
		return errs.Invalid("the memory is empty")
	case access&(provider.AccessRemoteWrite|provider.AccessRemoteAtomic) != 0 && !writes:
		return errs.Invalid("remote write and atomic access need local write access")
	case !writes || access&provider.AccessVetted != 0 || sys.KernelAtLeast(6, 5):
		return nil
	}
	// A file system does not learn of a device's writes to a mapped file, and can lose them. From
	// Linux 6.5 the kernel itself refuses such memory, with the same errno. If the process cannot
	// read its own memory map, the decision is left to the kernel.
	if mappings, _ := memmap.Overlapping(mem); slices.ContainsFunc(mappings, memmap.Mapping.WritesBack) {
		return fmt.Errorf("what a device writes to a mapped file can be lost: %w", syscall.EFAULT)
	}
	return nil
}

// freshAddress picks a device address for the size bytes at start. A peer that still has a closed
// region's address and key then misses the new region, even if the device has reused that key.
//
// The address is random, so that a peer cannot derive it from an earlier address. It lies above all
// virtual addresses, and keeps enough of start's low bits for the device to use the largest pages
// that the memory has.
func freshAddress(start uint64, size int) uint64 {
	const base = 1 << 62
	const largestPageBits = 30
	keptBits := min(bits.Len(uint(max(size, os.Getpagesize()))), largestPageBits)
	kept := uint64(1)<<keptBits - 1
	return base | (rand.Uint64N(base) &^ kept) | (start & kept)
}

func (m *mr) Addr() uint64 { return m.addr }
func (m *mr) LKey() uint32 { return m.lkey }
func (m *mr) RKey() uint32 { return m.rkey }

func (m *mr) Close() error {
	return m.close(noDependents, func() error { return checkResult(C.rl_ibv_dereg_mr(m.raw)) })
}
