package verbs

import (
	"errors"
	"fmt"
	"math"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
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
	// are in place, but the last byte of a WRITE no longer does, and two WRITEs to the same bytes
	// can leave either's. So do not set it on memory that you poll, or that peers overwrite without awaiting
	// your answer. It is a hint, which a device without it ignores, and is not for QPs.
	AccessRelaxedOrdering Access = 1 << 20

	allAccess = AccessLocalWrite | AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic | AccessRelaxedOrdering
	// accessVetted is for the layers above, which often know what memory they register.
	accessVetted = Access(provider.AccessVetted)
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

	mu sync.Mutex
	// users counts the MR itself until it is closed, and the pollTargets that name it. The memory stays until none is left.
	users  int
	pinner runtime.Pinner
	// local is the same memory at its virtual address, if inner is at another and a poll may write there.
	local provider.MR
}

// borrowed keeps the MRs of callers' memory reachable, and so their pins, for as long as a device may use it.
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
	mr, err := pd.register(mem, access|accessVetted)
	if err != nil {
		return nil, errors.Join(err, sys.Unmap(mem))
	}
	mr.mapped = true
	return mr, nil
}

// Register registers the caller's own memory: a mapped file, huge pages or a Go slice. A mapping must stay
// until the MR is closed. If it was named by requests whose completions you have not polled, it must stay until
// their QP or SRQ is closed too, since some drivers copy small messages there during the poll.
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
	case access&^(allAccess|accessVetted) != 0:
		return errs.Invalid("unknown access rights %s", access&^allAccess)
	case access&(AccessRemoteWrite|AccessRemoteAtomic) != 0 && access&AccessLocalWrite == 0:
		return errs.Invalid("access %s also needs AccessLocalWrite", access)
	}
	info := &pd.device.info
	return errs.Within("the size", size, 1, int(min(info.MaxMRSize, math.MaxInt)), info.Name)
}

func (pd *PD) register(mem []byte, access Access) (*MR, error) {
	mr := &MR{pd: pd, mem: mem, access: access &^ accessVetted, users: 1}
	// C may keep the address of Go memory only while that is pinned. For a mapping this does nothing.
	mr.pinner.Pin(&mem[0])
	inner, err := pd.inner.Register(mem, provider.Access(access))
	if err != nil {
		mr.pinner.Unpin()
		return nil, pd.registerFailed(len(mem), err)
	}
	mr.inner, mr.addr, mr.lkey, mr.rkey = inner, inner.Addr(), inner.LKey(), inner.RKey()
	return mr, nil
}

// largeMR is a size from which a driver's table of the pages can be too large to allocate.
const largeMR = 256 << 20

func (pd *PD) registerFailed(size int, err error) error {
	remedy := ""
	limit, limited := sys.LockedMemoryLimit()
	limited = limited && pd.device.info.Capabilities.Has(CapPinsMemory)
	const smaller = "a driver may not take so much in one region (Soft-RoCE takes at most 1 GiB): register several smaller regions"
	noMemory := errors.Is(err, syscall.ENOMEM)
	switch {
	case limited && (noMemory || limit == 0 && errors.Is(err, syscall.EPERM)):
		remedy = fmt.Sprintf("; this process may lock only %d KiB in all: raise that with ulimit -l, "+
			"LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 in a container", limit>>10)
		if size >= largeMR && int64(size) <= limit {
			remedy += "; if that is not used up, " + smaller
		}
	case noMemory && size >= largeMR:
		remedy = "; unless the machine is short of memory, " + smaller
	case noMemory:
		remedy = "; the machine is short of memory to lock, or the device of MRs: register fewer, larger regions"
	case errors.Is(err, syscall.EFAULT):
		remedy = "; all of the memory must be mapped, and writable if the access includes writing"
	case errors.Is(err, syscall.EOPNOTSUPP):
		remedy = "; Linux does not pin a file on a DAX file system, even for reading: map a /dev/dax device instead, or mount without dax"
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
// After that it opens nothing, even where the device gives its key to another MR.
func (mr *MR) Remote() RemoteAddr { return RemoteAddr{Addr: mr.addr, Key: mr.rkey} }

// SGE selects length bytes at offset. The bounds are checked when it is posted.
func (mr *MR) SGE(offset, length int) SGE { return SGE{MR: mr, Offset: offset, Length: length} }

// Close revokes the keys and, if the MR owns its memory, unmaps it. Work requests that still need
// the memory fail, or complete with bytes that nobody can see any more.
func (mr *MR) Close() error {
	mr.mu.Lock()
	defer mr.mu.Unlock()
	if mr.closed.Load() {
		return nil
	}
	err := mr.inner.Close()
	if mr.local != nil {
		err = errors.Join(err, mr.local.Close())
	}
	if err != nil {
		return failed("close MR", err)
	}
	mr.closed.Store(true)
	return failed("close MR", mr.leaveLocked())
}

// leaveLocked lets the memory go with its last user.
func (mr *MR) leaveLocked() error {
	mr.users--
	if mr.users > 0 {
		return nil
	}
	mr.pinner.Unpin()
	if mr.mapped {
		return sys.Unmap(mr.mem)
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

var errMRClosed = errs.Worded(net.ErrClosed, "its MR is closed")

func (s SGE) check(pd *PD) error {
	switch {
	case s.MR == nil:
		return errs.Invalid("it has no MR")
	case s.MR.closed.Load():
		return errMRClosed
	case s.MR.pd != pd:
		return errs.Invalid("its MR belongs to another PD")
	case s.Offset < 0 || s.Length < 0 || s.Length > len(s.MR.mem)-s.Offset:
		return errs.Invalid("%d bytes at offset %d lie outside its MR of %d bytes", s.Length, s.Offset, len(s.MR.mem))
	}
	return nil
}

// RemoteAddr is a place in a peer's MR.
type RemoteAddr struct {
	// Addr is an address that the peer's device knows. It need not be a virtual address in the peer's process.
	Addr uint64
	// Key is the MR's remote key.
	Key uint32
}

// Add returns the place offset bytes further on.
func (r RemoteAddr) Add(offset int) RemoteAddr {
	r.Addr += uint64(offset)
	return r
}
