package qpactor

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/memmap"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file decides when a region from Register or RegisterDevice is pinned, which means registered
// with one loop's device. A loop that has one device pins it at once. Any other pins it at its
// first use on each device (core_pin.go).

var (
	errRevoked     = fmt.Errorf("it is revoked: %w", ErrReleased)
	errOtherMemory = errors.New(
		"it is not registered with that Memory; give its loop to qpactor.Register or RegisterDevice")
)

// serveLoops prepares a new region for the devices of its loops.
func (r *Region) serveLoops() error {
	if len(r.loops) == 0 {
		return errors.New("give at least one loop")
	}
	for _, l := range r.loops {
		devices, err := l.Provider().Devices()
		if err != nil {
			return err
		}
		r.hasSeveralDevices = r.hasSeveralDevices || len(devices) > 1
		if len(devices) == 1 {
			err = r.pinOnDevice(l, devices[0])
		} else {
			err = r.checkDevices(l, devices)
		}
		if err != nil {
			return err
		}
	}
	if isPinned := r.promise(); isPinned || r.onDevice != nil {
		return nil
	}
	return r.inspectMapping()
}

// promise lets the holders of a region that is pinned nowhere yet count on its being pinned.
func (r *Region) promise() (isPinned bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	isPinned = len(r.state.Registrations()) > 0
	if !isPinned {
		r.state.Promise()
	}
	return isPinned
}

func (r *Region) pinOnDevice(l *loop.Loop, device *verbs.Device) error {
	m, err := MemoryOn(l, device)
	if err != nil {
		return err
	}
	_, err = r.ensureRegistered(m)
	return err
}

// checkDevices returns an error if the region could be pinned for none of a loop's devices. One
// that suits it is enough, since the others may never be used.
func (r *Region) checkDevices(l *loop.Loop, devices []*verbs.Device) (first error) {
	if reactorOf(l).Closing() {
		return queues.ErrClosed
	}
	for _, device := range devices {
		err := r.checkFit(reactorOf(l).Queues.Traits(device))
		if err == nil {
			return nil
		}
		if first == nil {
			first = err
		}
	}
	return first
}

// checkFit returns an error if a device would refuse the region even with nothing else registered.
func (r *Region) checkFit(device *queues.Traits) error {
	if err := r.checkOn(device); err != nil {
		return err
	}
	if limit := device.Budgets.Limit(); int64(r.chargeOn(device)) > limit {
		return fmt.Errorf("%w: at most %d bytes can be registered; raise loop.Config.MemoryLimit or ulimit -l",
			syscall.ENOMEM, limit)
	}
	return nil
}

// inspectMapping finds out what a registration would have: whether the memory is mapped, and
// whether a device can write to it.
func (r *Region) inspectMapping() error {
	canWrite, err := memmap.DeviceCanWrite(r.mem)
	if err != nil || canWrite {
		return err
	}
	if r.rights&(AllowWrite|AllowAtomic) != 0 {
		return explainNotWritable(fmt.Errorf("%w; the memory must be writable for those rights", syscall.EFAULT))
	}
	r.readOnly.Store(true)
	return nil
}

// ensureRegistered returns the region's registration with m's device, and pins the region if it has
// none. It tries again after an earlier failure. It is slow.
func (r *Region) ensureRegistered(m Memory) (*registration, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	if reg := r.registrationOn(m.device); reg != nil {
		return reg, nil
	}
	if err := r.checkServes(m); err != nil {
		return nil, err
	}
	reg, err := r.registerOn(m.device)
	r.notePinning(m.device, err)
	return reg, err
}

// notePinning records the result of an attempt to pin the region for d.
func (r *Region) notePinning(d *queues.Device, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		delete(r.pinFailures, d)
		return
	}
	if r.pinFailures == nil {
		r.pinFailures = map[*queues.Device]error{}
	}
	r.pinFailures[d] = err
}

// checkServes returns an error unless the region may be pinned for m.
func (r *Region) checkServes(m Memory) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case !r.state.CanRegister():
		return errRevoked
	case !slices.Contains(r.loops, m.loop):
		return errOtherMemory
	}
	return nil
}

// checkPinnable returns an error if a use of the region on m is not to pin it. One failure stands
// for all later uses, which would otherwise each wait for a slow call that fails.
func (r *Region) checkPinnable(m Memory) error {
	if err := r.checkServes(m); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pinFailures[m.device]
}

// isOrWillBeOn reports whether b is registered with m's device, or is to be at its first use there.
func (b *Buffer) isOrWillBeOn(m Memory) bool {
	if _, inPlace := b.asSource(m.device); inPlace {
		return true
	}
	region := b.owner().region
	return region != nil && region.checkPinnable(m) == nil
}
