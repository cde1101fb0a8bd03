package qpactor

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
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
	mr     io.Closer
	access verbs.Access
	lkey   uint32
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

// checkRegion returns an error unless d can register size bytes with the given rights.
func checkRegion(d *queues.Traits, size int, rights Rights) error {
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

// checkOn returns an error unless d can register a region like this one.
func (r *Region) checkOn(d *queues.Traits) error {
	if r.onDevice != nil && !d.Can(provider.CapPinsMemory) {
		return cannotCopy("%s is the embedded provider, which moves every byte with the CPU; "+
			"use a kernel RDMA device, or copy the bytes to host memory yourself", d.Info.Name)
	}
	return checkRegion(d, r.size, r.rights)
}

// chargeOn returns what a registration with d counts against the memory limit. Device memory locks
// none of the host's pages.
func (r *Region) chargeOn(d *queues.Traits) int {
	if r.onDevice != nil {
		return 0
	}
	return r.origin.Charge(addressOf(r.mem), r.size, d.Can(provider.CapPinsMemory))
}

// registerOn charges d's budgets and registers the region with d. The caller holds r.changing.
func (r *Region) registerOn(d *queues.Device) (*registration, error) {
	if d == nil {
		return nil, errNoDevice
	}
	if err := r.checkOn(&d.Traits); err != nil {
		return nil, err
	}
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	defer d.Release()

	reg := &registration{region: r, device: d, charged: r.chargeOn(&d.Traits)}
	reg.remote = Remote{Length: uint64(r.size), Rights: r.rights & remoteRights}
	if reg.charged > 0 {
		if err := d.Budgets.Charge(reg.charged, bufpool.Newcomer); err != nil {
			return nil, err
		}
	}
	open := reg.openHostMR
	if r.onDevice != nil {
		open = reg.openDeviceMR
	}
	if err := open(); err != nil {
		d.Budgets.Refund(reg.charged)
		return nil, err
	}
	if err := d.AddRegion(reg); err != nil {
		return nil, errors.Join(err, reg.deregister())
	}
	r.add(reg)
	return reg, nil
}

func (reg *registration) openHostMR() error {
	mr, err := reg.region.newMR(reg.device.PD)
	if err != nil {
		return err
	}
	reg.mr = mr
	reg.access = mr.Access()
	reg.lkey = mr.LKey()
	reg.remote.Addr = mr.Remote().Addr
	reg.remote.Key = mr.Remote().Key
	return nil
}

// openDeviceMR goes straight to the provider, because a verbs.MR stands for bytes that the CPU can
// reach.
func (reg *registration) openDeviceMR() error {
	r := reg.region
	registrar, ok := handle.Get[provider.PD](reg.device.PD).(provider.DeviceRegistrar)
	if !ok {
		return fmt.Errorf("%s cannot register device memory: %w", reg.device.Info.Name, errors.ErrUnsupported)
	}
	reg.access = r.origin.Plan(r.rights.access()).Access
	mr, err := registrar.RegisterDevice(r.onDevice.DeviceMemory, provider.Access(reg.access))
	if err != nil {
		return fmt.Errorf("pin it on %s: %w", reg.device.Info.Name, err)
	}
	reg.mr = mr
	reg.lkey = mr.LKey()
	reg.remote.Addr = mr.Addr()
	reg.remote.Key = mr.RKey()
	return nil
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
		return nil, explainNotWritable(err)
	}
	r.readOnly.Store(true)
	return pd.Register(r.mem, plan.Access&^verbs.AccessLocalWrite)
}

func explainNotWritable(err error) error {
	return fmt.Errorf("%w. Nor can a device write to a mapped file on ext4, XFS or the like: "+
		"put the file on tmpfs or hugetlbfs, or register it with at most AllowRead and copy what is written", err)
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
