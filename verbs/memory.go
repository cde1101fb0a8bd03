package verbs

import (
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// PD is a protection domain: a QP can use only the MRs, AHs and SRQs of its own.
type PD struct {
	inner  provider.PD
	device *Device
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	inner, err := d.raw().NewPD()
	if err != nil {
		return nil, d.createFailed("PD", err)
	}
	return &PD{inner: inner, device: d}, nil
}

// Device returns the PD's device.
func (pd *PD) Device() *Device { return pd.device }

// Close releases the PD. It fails while anything made from it is open.
func (pd *PD) Close() error {
	return closeFailed("PD", "close its QPs, SRQs, AHs and MRs", pd.inner.Close())
}

// Access is a set of rights to an MR, or through a QP. Local reading is always allowed.
type Access uint32

const (
	// AccessLocalWrite lets the device write: for receives, and for the results of READs and atomics.
	AccessLocalWrite Access = 1 << iota
	// AccessRemoteWrite lets peers WRITE. An MR needs AccessLocalWrite with it.
	// iWARP NICs also want it on the destination of a READ.
	AccessRemoteWrite
	// AccessRemoteRead lets peers READ.
	AccessRemoteRead
	// AccessRemoteAtomic lets peers use atomics. An MR needs AccessLocalWrite with it.
	AccessRemoteAtomic

	// AccessRelaxedOrdering lets a NIC reorder its writes to an MR on the bus, which
	// some hosts need for full bandwidth. A completion still means that all bytes
	// are in place, but the last byte of a WRITE no longer does: do not set it on
	// memory that you poll. It is a hint, which a device without it ignores, and is not for QPs.
	AccessRelaxedOrdering Access = 1 << 20

	allAccess = AccessLocalWrite | AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic | AccessRelaxedOrdering
)

// String lists the rights.
func (a Access) String() string {
	return namesOf(a, []string{"LocalWrite", "RemoteWrite", "RemoteRead", "RemoteAtomic", 20: "RelaxedOrdering"})
}

// MR is memory that the device may use.
type MR struct {
	inner      provider.MR
	pd         *PD
	mem        []byte
	addr       uint64
	lkey, rkey uint32
	access     Access
	mapped     bool
	closed     atomic.Bool
	closing    sync.Mutex
}

// borrowed keeps callers' memory reachable while it is registered. Should it be
// Go memory after all, the collector cannot reuse it under the device.
var borrowed index[*MR, struct{}]

// NewMR maps size zeroed bytes outside Go's heap and registers them. The MR owns the memory.
func (pd *PD) NewMR(size int, access Access) (*MR, error) {
	if err := pd.checkMR(size, access); err != nil {
		return nil, pd.registerFailed(size, err)
	}
	mem, err := sys.Map(size)
	if err != nil {
		return nil, failed("create MR", err)
	}
	mr, err := pd.register(mem, access)
	if err != nil {
		return nil, errors.Join(err, sys.Unmap(mem))
	}
	mr.mapped = true
	return mr, nil
}

// Register registers the caller's own memory, such as a mapped file or huge
// pages. It should lie outside Go's heap, and must stay mapped until the MR is closed.
func (pd *PD) Register(mem []byte, access Access) (*MR, error) {
	if err := pd.checkMR(len(mem), access); err != nil {
		return nil, pd.registerFailed(len(mem), err)
	}
	mr, err := pd.register(mem[:len(mem):len(mem)], access)
	if err == nil {
		borrowed.put(mr, struct{}{})
	}
	return mr, err
}

func (pd *PD) checkMR(size int, access Access) error {
	switch {
	case access&^allAccess != 0:
		return invalid("unknown access rights %s", access&^allAccess)
	case access&(AccessRemoteWrite|AccessRemoteAtomic) != 0 && access&AccessLocalWrite == 0:
		return invalid("access %s also needs AccessLocalWrite", access)
	}
	info := &pd.device.info
	return within("the size", size, 1, int(min(info.MaxMRSize, math.MaxInt)), info.Name)
}

func (pd *PD) register(mem []byte, access Access) (*MR, error) {
	inner, err := pd.inner.Register(mem, provider.Access(access))
	if err != nil {
		return nil, pd.registerFailed(len(mem), err)
	}
	return &MR{
		inner: inner, pd: pd, mem: mem, access: access,
		addr: uint64(uintptr(unsafe.Pointer(&mem[0]))), lkey: inner.LKey(), rkey: inner.RKey(),
	}, nil
}

func (pd *PD) registerFailed(size int, err error) error {
	remedy := ""
	limit, limited := sys.LockedMemoryLimit()
	limited = limited && pd.device.info.Capabilities.Has(CapPinsMemory)
	switch {
	case limited && (errors.Is(err, syscall.ENOMEM) || limit == 0 && errors.Is(err, syscall.EPERM)):
		remedy = fmt.Sprintf("; this process may lock only %d KiB in all: raise that with ulimit -l, "+
			"LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 in a container", limit>>10)
	case errors.Is(err, syscall.ENOMEM):
		remedy = "; the machine is short of memory to lock, or the device of MRs: register fewer, larger regions"
	case errors.Is(err, syscall.EFAULT):
		remedy = "; all of the memory must be mapped, and writable if the access includes writing"
	}
	return fmt.Errorf("register %d bytes on %s: %w%s", size, pd.device, err, remedy)
}

// Bytes returns the memory, or nil after Close. Leave alone the parts that
// unfinished work requests use. If the MR came from [PD.NewMR], Close unmaps
// the memory, and no slice of it may be touched afterwards.
func (mr *MR) Bytes() []byte {
	if mr.closed.Load() {
		return nil
	}
	return mr.mem
}

// Len returns the size in bytes.
func (mr *MR) Len() int { return len(mr.mem) }

// Access returns the rights that the MR was registered with.
func (mr *MR) Access() Access { return mr.access }

// LKey returns the key by which the local device knows the MR.
func (mr *MR) LKey() uint32 { return mr.lkey }

// Remote returns what a peer needs to reach the MR's first byte. Whoever holds
// it, and is connected to a QP of this PD, has the MR's remote rights until Close.
func (mr *MR) Remote() RemoteAddr { return RemoteAddr{Addr: mr.addr, Key: mr.rkey} }

// SGE selects length bytes at offset. The bounds are checked when it is posted.
func (mr *MR) SGE(offset, length int) SGE { return SGE{MR: mr, Offset: offset, Length: length} }

// Close revokes the keys and, if the MR owns its memory, unmaps it. Work
// requests that still need the memory fail.
func (mr *MR) Close() error {
	mr.closing.Lock()
	defer mr.closing.Unlock()
	if mr.closed.Load() {
		return nil
	}
	if err := mr.inner.Close(); err != nil {
		return failed("close MR", err)
	}
	mr.closed.Store(true)
	if mr.mapped {
		return failed("close MR", sys.Unmap(mr.mem))
	}
	borrowed.remove(mr)
	return nil
}

// SGE is a scatter/gather element: a run of bytes in an MR.
type SGE struct {
	MR             *MR
	Offset, Length int
}

// maxMessage is the most that any transport moves in one work request.
const maxMessage = 1 << 31

func (s SGE) check(pd *PD) error {
	switch {
	case s.MR == nil:
		return invalid("it has no MR")
	case s.MR.closed.Load():
		return worded(net.ErrClosed, "its MR is closed")
	case s.MR.pd != pd:
		return invalid("its MR belongs to another PD")
	case s.Offset < 0 || s.Length < 0 || s.Length > len(s.MR.mem)-s.Offset:
		return invalid("%d bytes at offset %d lie outside its MR of %d bytes", s.Length, s.Offset, len(s.MR.mem))
	}
	return nil
}

// RemoteAddr is a place in a peer's MR.
type RemoteAddr struct {
	// Addr is a virtual address in the peer's process.
	Addr uint64
	// Key is the MR's remote key.
	Key uint32
}

// Add returns the place offset bytes further on.
func (r RemoteAddr) Add(offset int) RemoteAddr {
	r.Addr += uint64(offset)
	return r
}
