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

// Access is a set of rights, granted on an MR or on a QP. Local reading is always allowed.
type Access uint32

const (
	// AccessLocalWrite lets the local device write to the memory. Receives need it, and so do the
	// results of READs and atomics.
	AccessLocalWrite Access = 1 << iota
	// AccessRemoteWrite lets peers WRITE. An MR that has it also needs AccessLocalWrite. iWARP NICs
	// require this right on the destination of a READ too.
	AccessRemoteWrite
	// AccessRemoteRead lets peers READ.
	AccessRemoteRead
	// AccessRemoteAtomic lets peers use atomics. An MR that has it also needs AccessLocalWrite.
	AccessRemoteAtomic

	// AccessRelaxedOrdering lets a NIC reorder its writes to an MR on the bus, which some hosts
	// need for full bandwidth. It is a hint, which a device without the feature ignores, and it
	// does not apply to QPs.
	//
	// A completion still means that all bytes are in place. But a WRITE's last byte may arrive
	// before its other bytes, and after two WRITEs to the same bytes either value may remain. So do
	// not set this flag on memory that you poll, or that peers overwrite without awaiting your
	// answer.
	AccessRelaxedOrdering Access = 1 << 20

	allAccess = AccessLocalWrite | AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic | AccessRelaxedOrdering
	// accessVetted lets this module's higher layers skip the provider's inspection of memory that
	// they know to be suitable.
	accessVetted = Access(provider.AccessVetted)
)

// String lists the rights.
func (a Access) String() string {
	return namesOf(a, []string{"LocalWrite", "RemoteWrite", "RemoteRead", "RemoteAtomic", 20: "RelaxedOrdering"})
}

// MR is a memory region: memory that is registered, so that the device may use it.
type MR struct {
	inner      provider.MR
	pd         *PD
	mem        []byte
	addr       uint64
	lkey, rkey uint32
	access     Access
	mapped     bool // The MR mapped the memory itself, and must unmap it.
	closed     atomic.Bool

	mu sync.Mutex
	// users counts what keeps the memory alive: the MR itself until it is closed, and each queue
	// whose poll may still write to it (see pollTargets).
	users  int
	pinner runtime.Pinner
	// local is a second registration of the memory, at its virtual address. It exists only if inner
	// has a device address other than the virtual one, and a poll may write to the memory.
	local provider.MR
}

// callerOwnedMRs keeps the MRs from [PD.Register] reachable, so that their memory stays pinned for
// as long as a device may use it.
var callerOwnedMRs index[*MR, struct{}]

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

// Register registers memory that the caller owns: a mapped file, huge pages or a Go slice.
//
// Keep a mapping in place until the MR is closed. If you have not polled the completions of all the
// requests that name the MR, keep the mapping until their QP or SRQ is closed too, because some
// drivers copy small messages into the memory during the poll.
func (pd *PD) Register(mem []byte, access Access) (*MR, error) {
	if err := pd.checkMR(len(mem), access); err != nil {
		return nil, pd.registerFailed(len(mem), err)
	}
	mr, err := pd.register(mem[:len(mem):len(mem)], access)
	if err == nil {
		callerOwnedMRs.put(mr, struct{}{})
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
	return within("the size", size, 1, int(min(info.MaxMRSize, math.MaxInt)), info.Name)
}

func (pd *PD) register(mem []byte, access Access) (*MR, error) {
	mr := &MR{pd: pd, mem: mem, access: access &^ accessVetted, users: 1}
	// C may keep the address of Go memory only while it is pinned. Pinning a mapping does nothing.
	mr.pinner.Pin(&mem[0])
	inner, err := pd.raw().Register(mem, provider.Access(access))
	if err != nil {
		mr.pinner.Unpin()
		return nil, pd.registerFailed(len(mem), err)
	}
	mr.inner = inner
	mr.addr = inner.Addr()
	mr.lkey = inner.LKey()
	mr.rkey = inner.RKey()
	return mr, nil
}

// largeMR is the size from which a driver may be unable to allocate its table of a region's pages.
const largeMR = 256 << 20

func (pd *PD) registerFailed(size int, err error) error {
	const smaller = "a driver may not take so much in one region (Soft-RoCE takes at most 1 GiB): " +
		"register several smaller regions"
	limit, hasLimit := sys.LockedMemoryLimit()
	limitApplies := hasLimit && pd.device.info.Capabilities.Has(CapPinsMemory)
	noMemory := errors.Is(err, syscall.ENOMEM)
	mayLockNothing := limit == 0 && errors.Is(err, syscall.EPERM)
	remedy := ""
	switch {
	case limitApplies && (noMemory || mayLockNothing):
		remedy = fmt.Sprintf("; this process may lock only %d KiB in all: raise that with ulimit -l, "+
			"LimitMEMLOCK=infinity under systemd, or --ulimit memlock=-1 in a container", limit>>10)
		if size >= largeMR && int64(size) <= limit {
			remedy += "; if that is not used up, " + smaller
		}
	case noMemory && size >= largeMR:
		remedy = "; unless the machine is short of memory, " + smaller
	case noMemory:
		remedy = "; the machine is short of memory to lock, or the device is short of MRs: " +
			"register fewer, larger regions"
	case errors.Is(err, syscall.EFAULT):
		remedy = "; all of the memory must be mapped, and writable if the access includes writing"
	case errors.Is(err, syscall.EOPNOTSUPP):
		remedy = "; Linux does not pin a file on a DAX file system, even for reading: " +
			"map a /dev/dax device instead, or mount without dax"
	}
	return fmt.Errorf("register %d bytes on %s: %w%s", size, pd.device, err, remedy)
}

// Bytes returns the memory, or nil after Close. Do not touch the parts that unfinished work
// requests use. If the MR came from [PD.NewMR], Close unmaps the memory, and no slice of it may be
// touched afterwards.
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

// Remote returns the address and key by which a peer reaches the MR's first byte. Any peer that has
// them, and is connected to a QP of this PD, has the MR's remote rights until Close. After Close
// they give access to nothing, even if the device reuses the key for another MR.
func (mr *MR) Remote() RemoteAddr { return RemoteAddr{Addr: mr.addr, Key: mr.rkey} }

// SGE selects length bytes of the MR, starting at offset. The bounds are checked when the SGE is
// posted.
func (mr *MR) SGE(offset, length int) SGE { return SGE{MR: mr, Offset: offset, Length: length} }

// Close revokes the keys and, if the MR owns its memory, unmaps it. Work requests that still need
// the memory either fail, or complete with bytes that can no longer be read.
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
	return failed("close MR", mr.dropUserLocked())
}

// dropUserLocked removes one user of the memory. Once no user is left, it unpins the memory, and
// unmaps it if the MR owns it.
func (mr *MR) dropUserLocked() error {
	mr.users--
	if mr.users > 0 {
		return nil
	}
	mr.pinner.Unpin()
	if mr.mapped {
		return sys.Unmap(mr.mem)
	}
	callerOwnedMRs.remove(mr)
	return nil
}

// SGE is a scatter/gather element: a run of bytes in an MR.
type SGE struct {
	MR             *MR
	Offset, Length int
}

// maxMessage is the most bytes that any transport moves in one work request.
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
	// Addr is the address by which the peer's device knows the place. It need not be a virtual
	// address in the peer's process.
	Addr uint64
	// Key is the MR's remote key.
	Key uint32
}

// Add returns the place offset bytes further on.
func (r RemoteAddr) Add(offset int) RemoteAddr {
	r.Addr += uint64(offset)
	return r
}
