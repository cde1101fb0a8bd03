package qpactor

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// maxRegionSize caps a device's own limit, so that rounding a size up to pages cannot overflow.
const maxRegionSize = 1 << 56

// registration is a region's MR on one loop's device.
type registration struct {
	region *Region
	device *queues.Device
	mr     *verbs.MR
	remote Remote

	// The region's changing lock guards these. charged is what the registration counts against the
	// device's budgets. forgotten is set once that has been refunded.
	charged   int
	forgotten bool
}

// registrationOn returns the region's registration with d, or nil if it has none.
func (r *Region) registrationOn(d *queues.Device) *registration {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, reg := range r.state.Registrations() {
		if reg.device == d {
			return reg
		}
	}
	return nil
}

// ensureRegistered returns the region's registration with m's device. A region from Register gets
// one if it has none, which happens when a device appears, or is removed and comes back.
func (r *Region) ensureRegistered(m Memory) (*registration, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	if reg := r.registrationOn(m.device); reg != nil {
		return reg, nil
	}
	r.mu.Lock()
	canRegister := r.state.CanRegister()
	r.mu.Unlock()
	if !canRegister {
		return nil, fmt.Errorf("it is revoked: %w", ErrReleased)
	}
	if !slices.Contains(r.loops, m.loop) {
		return nil, errors.New("it is not registered with that Memory; give its loop to qpactor.Register")
	}
	return r.registerOn(m.device)
}

// checkRegion returns an error unless d can register size bytes with the given rights.
func checkRegion(d *queues.Device, size int, rights Rights) error {
	if d == nil {
		return errNoDevice
	}
	limit := min(d.Info.MaxMRSize, maxRegionSize)
	switch {
	case size <= 0 || uint64(size) > limit:
		return fmt.Errorf("the size must be from 1 to %d", limit)
	case rights&^(remoteRights|AllowRelaxedOrdering) != 0:
		return fmt.Errorf("unknown rights %#x; give AllowRead, AllowWrite, AllowAtomic or AllowRelaxedOrdering",
			uint8(rights))
	case rights&AllowAtomic != 0 && !d.Can(provider.CapAtomics):
		return fmt.Errorf("%s has no atomics: %w", d.Info.Name, errors.ErrUnsupported)
	}
	return nil
}

// registerOn charges d's budgets and registers the region with d. The caller holds r.changing.
func (r *Region) registerOn(d *queues.Device) (*registration, error) {
	if err := checkRegion(d, len(r.mem), r.rights); err != nil {
		return nil, err
	}
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	defer d.Release()

	charge := r.origin.Charge(addressOf(r.mem), len(r.mem), d.Can(provider.CapPinsMemory))
	if charge > 0 {
		if err := d.Budgets.Charge(charge, bufpool.Newcomer); err != nil {
			return nil, err
		}
	}
	mr, err := r.newMR(d.PD)
	if err != nil {
		d.Budgets.Refund(charge)
		return nil, err
	}

	at := mr.Remote()
	reg := &registration{
		region:  r,
		device:  d,
		mr:      mr,
		remote:  Remote{Addr: at.Addr, Length: uint64(len(r.mem)), Key: at.Key, Rights: r.rights & remoteRights},
		charged: charge,
	}
	if err := d.AddRegion(reg); err != nil {
		return nil, errors.Join(err, reg.deregister())
	}
	r.add(reg)
	return reg, nil
}

func (r *Region) add(reg *registration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.state.Add(reg)
}

// newMR registers the region's memory in pd, for reading only if that is all that can be had.
func (r *Region) newMR(pd *verbs.PD) (*verbs.MR, error) {
	plan := r.origin.Plan(r.rights.access())
	mr, err := pd.Register(r.mem, plan.Access)
	// A device refuses with EFAULT to register memory for writing if it cannot write there.
	notWritable := errors.Is(err, syscall.EFAULT) && plan.Access&verbs.AccessLocalWrite != 0
	if !notWritable {
		return mr, err
	}
	if !plan.MayBeReadOnly {
		return nil, fmt.Errorf("%w. Nor can a device write to a mapped file on ext4, XFS or the like: "+
			"put the file on tmpfs or hugetlbfs, or register it with at most AllowRead and copy what is written", err)
	}
	r.readOnly.Store(true)
	return pd.Register(r.mem, plan.Access&^verbs.AccessLocalWrite)
}

// deregister closes the MR. After a failure its key still works, and the call can be repeated.
func (reg *registration) deregister() error {
	if reg.forgotten {
		return nil
	}
	if err := reg.mr.Close(); err != nil {
		return fmt.Errorf("revoke region: %w", err)
	}
	reg.forget()
	return nil
}

// forget takes the registration off the device's list, and refunds its charge. It may be repeated.
func (reg *registration) forget() {
	reg.device.RemoveRegion(reg)
	reg.device.Budgets.Refund(reg.charged)
	reg.charged = 0
	reg.forgotten = true
}

// Close is called by a device that is closing, once its QPs are gone. It deregisters the region
// from that device, and leaves the memory to the region's owner.
func (reg *registration) Close() error {
	r := reg.region
	r.changing.Lock()
	defer r.changing.Unlock()
	r.mu.Lock()
	mustFree := r.state.Remove(reg)
	r.mu.Unlock()
	if mustFree {
		// The goroutine needs r.changing, so it starts its work after the deregistration below.
		r.freeInBackground()
	}
	// There is no later chance, so the budgets get their bytes back even after a failure.
	defer reg.forget()
	return reg.deregister()
}
