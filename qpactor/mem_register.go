package qpactor

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Rights is what peers may do to a region.
type Rights uint8

const (
	// AllowRead lets peers READ.
	AllowRead Rights = 1 << iota
	// AllowWrite lets peers WRITE.
	AllowWrite
	// AllowAtomic lets peers use fetch-add and compare-swap.
	AllowAtomic

	// AllowRelaxedOrdering lets the device's writes reach the region's memory in any order, which is faster
	// on some hosts. The last byte of a WRITE then says nothing of the others, and two WRITEs to the same bytes can leave
	// either's, unless the peer awaits an answer from this side between them. Peers are not told, and a device may ignore it.
	AllowRelaxedOrdering Rights = 1 << 7

	remoteRights = AllowRead | AllowWrite | AllowAtomic
)

var rightsAccess = [...]struct {
	right  Rights
	access verbs.Access
}{
	{AllowRead, verbs.AccessRemoteRead},
	{AllowWrite, verbs.AccessRemoteWrite | verbs.AccessLocalWrite},
	{AllowAtomic, verbs.AccessRemoteAtomic | verbs.AccessLocalWrite},
	{AllowRelaxedOrdering, verbs.AccessRelaxedOrdering},
}

func (r Rights) access() (access verbs.Access) {
	for _, row := range rightsAccess {
		if r&row.right != 0 {
			access |= row.access
		}
	}
	return access
}

// Expose makes a region of size zeroed bytes.
//
// Each call maps and registers whole pages, which count against the memory
// limit until the region is revoked. So put many small values in one region.
func (m Memory) Expose(size int, rights Rights) (*Region, error) {
	r, err := m.expose(size, rights)
	if err != nil {
		return nil, fmt.Errorf("expose %d bytes: %w", size, err)
	}
	return r, nil
}

func (m Memory) expose(size int, rights Rights) (*Region, error) {
	if err := checkRegion(m.device, size, rights); err != nil {
		return nil, err
	}
	if rights&remoteRights == 0 {
		return nil, errors.New("give one or more of AllowRead, AllowWrite and AllowAtomic")
	}
	// Only address space is spent before the limit has been checked.
	mem, err := sys.Map(size)
	if err != nil {
		return nil, err
	}
	return m.adopt(&Region{mem: mem, rights: rights, mapped: true})
}

// Register makes a region of the caller's own memory: a mapping, huge pages or a Go slice. Rights of 0
// keep it for this side's use. Its pages count against the memory limit until it is revoked, and must
// stay mapped until [Region.Done]. Memory that a device cannot write, such as a
// read-only file, is registered for reading, unless the rights need more.
func (m Memory) Register(mem []byte, rights Rights) (*Region, error) {
	r, err := m.adopt(&Region{mem: slices.Clip(mem), rights: rights})
	if err != nil {
		return nil, fmt.Errorf("register %d bytes: %w", len(mem), err)
	}
	return r, nil
}

func (m Memory) adopt(r *Region) (*Region, error) {
	r.changing.Lock()
	g, err := r.registerOn(m.device)
	r.changing.Unlock()
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	r.remote = g.remote
	return r, nil
}

// Register is [Memory.Register] for all devices of the loops, such as a group's. Each loop and
// device pins the pages anew, and has its own descriptor, which [Region.RemoteOn] gives.
// A device that comes later gets the region with its first RemoteOn; until then its connections copy.
func Register(mem []byte, rights Rights, loops ...*loop.Loop) (*Region, error) {
	r := &Region{mem: slices.Clip(mem), rights: rights, loops: slices.Clone(loops)}
	if err := r.registerEverywhere(); err != nil {
		return nil, fmt.Errorf("register %d bytes: %w", len(mem), errors.Join(err, r.Close()))
	}
	return r, nil
}

func (r *Region) registerEverywhere() error {
	if len(r.loops) == 0 {
		return errors.New("give at least one loop")
	}
	for _, l := range r.loops {
		devices, err := l.Provider().Devices()
		if err != nil {
			return err
		}
		for _, device := range devices {
			m, err := MemoryOn(l, device)
			if err == nil {
				_, err = r.registerLate(m)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func checkRegion(d *queues.Device, size int, rights Rights) error {
	switch {
	case d == nil:
		return errNoDevice
	case size <= 0 || uint64(size) > min(d.Info.MaxMRSize, 1<<56):
		return fmt.Errorf("the size must be from 1 to %d", min(d.Info.MaxMRSize, 1<<56))
	case rights&^(remoteRights|AllowRelaxedOrdering) != 0:
		return fmt.Errorf("unknown rights %#x; give AllowRead, AllowWrite, AllowAtomic or AllowRelaxedOrdering", uint8(rights))
	case rights&AllowAtomic != 0 && !d.Can(provider.CapAtomics):
		return fmt.Errorf("%s has no atomics: %w", d.Info.Name, errors.ErrUnsupported)
	}
	return nil
}

// registration is a region's MR on one loop's device. It changes under the region's lock changing.
type registration struct {
	region *Region
	device *queues.Device
	mr     *verbs.MR
	remote Remote
	// charged is what the budgets were charged. They have it back once it is forgotten.
	charged   int
	forgotten bool
}

// registerOn needs changing held.
func (r *Region) registerOn(d *queues.Device) (_ *registration, err error) {
	if err := checkRegion(d, len(r.mem), r.rights); err != nil {
		return nil, err
	}
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	defer d.Release()
	g := &registration{region: r, device: d, charged: r.chargeOn(d)}
	if g.charged > 0 {
		if err := d.Budgets.Charge(g.charged, bufpool.Newcomer); err != nil {
			return nil, err
		}
	}
	if g.mr, err = r.newMR(d.PD); err != nil {
		d.Budgets.Refund(g.charged)
		return nil, err
	}
	at := g.mr.Remote()
	g.remote = Remote{Addr: at.Addr, Length: uint64(len(r.mem)), Key: at.Key, Rights: r.rights & remoteRights}
	if err := d.Keep(g); err != nil {
		return nil, errors.Join(err, g.deregister())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.registrations = append(r.registrations, g)
	return g, nil
}

// chargeOn returns what a registration with d counts for. A grant brings no memory of its own, so it counts only where it is pinned anew.
func (r *Region) chargeOn(d *queues.Device) int {
	if r.isGrant() && !d.Can(provider.CapPinsMemory) {
		return 0
	}
	intoPage := int(addressOf(r.mem) % uint64(os.Getpagesize()))
	return bufpool.RoundToPages(intoPage + len(r.mem))
}

// newMR lets the device write to the memory if it can, so that READs can land there. A grant asks only for what its rights need.
func (r *Region) newMR(pd *verbs.PD) (*verbs.MR, error) {
	needed := r.rights.access()
	mustWrite := needed&verbs.AccessLocalWrite != 0
	if r.mapped || r.isGrant() && (!mustWrite || r.source.isVetted()) {
		needed |= queues.Vetted
	}
	if r.isGrant() && !mustWrite {
		return pd.Register(r.mem, needed)
	}
	mr, err := pd.Register(r.mem, needed|verbs.AccessLocalWrite)
	switch {
	case !errors.Is(err, syscall.EFAULT):
		return mr, err
	case mustWrite:
		return nil, fmt.Errorf("%w. Nor can a device write to a mapped file on ext4, XFS or the like: "+
			"put the file on tmpfs or hugetlbfs, or register it with at most AllowRead and copy what is written", err)
	}
	r.readOnly.Store(true)
	return pd.Register(r.mem, needed)
}

func (g *registration) deregister() error {
	if g.forgotten {
		return nil
	}
	if err := g.mr.Close(); err != nil {
		return fmt.Errorf("revoke region: %w", err)
	}
	g.forget()
	return nil
}

func (g *registration) forget() {
	g.device.Forget(g)
	g.device.Budgets.Refund(g.charged)
	g.charged, g.forgotten = 0, true
}

// Close is for a device that is closing, and whose QPs are gone. It leaves the memory to its owner.
func (g *registration) Close() error {
	r := g.region
	r.changing.Lock()
	defer r.changing.Unlock()
	r.mu.Lock()
	r.registrations = slices.DeleteFunc(r.registrations, func(other *registration) bool { return other == g })
	if r.closed && r.holds == 0 {
		// This finishes a Close that the device had failed, once the deregistering below is over.
		go func() { _ = r.free() }()
	}
	r.mu.Unlock()
	// There is no later chance, so the budgets get their bytes back even after a failure.
	defer g.forget()
	return g.deregister()
}
