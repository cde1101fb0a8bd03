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

	"github.com/rdmaloop/rdmaloop/internal/memmap"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

type mr struct {
	object
	c          *C.struct_ibv_mr
	addr       uint64
	lkey, rkey uint32
}

func (p *pd) Register(mem []byte, access provider.Access) (provider.MR, error) {
	m := &mr{}
	if err := m.open(p.device, func() (errno error) {
		if err := checkRegion(mem, access); err != nil {
			return err
		}
		start := address(&mem[0])
		addr := uint64(start)
		if access&provider.AccessRemote != 0 && p.device.quirks.Has(provider.QuirkReusesKeys) {
			addr = freshAddress(addr, len(mem))
		}
		m.c, errno = C.rl_register_at(p.c, start, C.size_t(len(mem)), (*C.uint64_t)(&addr),
			C.uint(access&^(provider.AccessRelaxedOrdering|provider.AccessVetted)), C.uint(access&provider.AccessRelaxedOrdering))
		m.addr = addr
		return made(m.c, errno)
	}, &p.object); err != nil {
		return nil, err
	}
	m.lkey, m.rkey = uint32(m.c.lkey), uint32(m.c.rkey)
	return m, nil
}

func checkRegion(mem []byte, access provider.Access) error {
	writes := access&provider.AccessLocalWrite != 0
	switch {
	case len(mem) == 0:
		return invalid("the memory is empty")
	case access&(provider.AccessRemoteWrite|provider.AccessRemoteAtomic) != 0 && !writes:
		return invalid("remote write and atomic access need local write access")
	case !writes || access&provider.AccessVetted != 0 || sys.KernelAtLeast(6, 5):
		return nil
	}
	// A file system does not learn of a device's writes, and can lose them. Newer kernels refuse such memory themselves, with this errno.
	// A process that cannot read its own map is left to the kernel.
	if mappings, _ := memmap.Overlapping(mem); slices.ContainsFunc(mappings, memmap.Mapping.WritesBack) {
		return fmt.Errorf("what a device writes to a mapped file can be lost: %w", syscall.EFAULT)
	}
	return nil
}

// freshAddress picks a device address for size bytes at start, so that a revoked descriptor misses them even if they get its key.
// It is random, so a peer cannot work it out from an earlier one either. It lies above all virtual addresses, and keeps
// enough of start's low bits for the device to use the largest pages that the memory has.
func freshAddress(start uint64, size int) uint64 {
	const base, hugestPageBits = 1 << 62, 30
	kept := uint64(1)<<min(bits.Len(uint(max(size, os.Getpagesize()))), hugestPageBits) - 1
	return base | rand.Uint64N(base)&^kept | start&kept
}

func (m *mr) Addr() uint64 { return m.addr }
func (m *mr) LKey() uint32 { return m.lkey }
func (m *mr) RKey() uint32 { return m.rkey }

func (m *mr) Close() error {
	return m.close("", func() error { return returned(C.rl_ibv_dereg_mr(m.c)) })
}
