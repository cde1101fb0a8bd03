package queues

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Traits is what decides the shape of a loop's queues on a device.
type Traits struct {
	Info    provider.DeviceInfo
	Budgets bufpool.Budgets
	quirks  provider.Quirks
}

// Traits returns those of dev, without opening it. Do not change them.
func (s *Set) Traits(dev *verbs.Device) *Traits {
	s.mu.Lock()
	d := s.open[dev]
	s.mu.Unlock()
	if d != nil {
		return &d.Traits
	}
	return s.newTraits(dev)
}

func (s *Set) newTraits(dev *verbs.Device) *Traits {
	t := &Traits{Info: handle.Get[provider.Device](dev).Info(), Budgets: bufpool.Budgets{s.budget}}
	t.quirks = t.Info.Quirks()
	if t.Can(provider.CapPinsMemory) {
		t.Budgets = append(t.Budgets, bufpool.Process())
	}
	return t
}

// Can reports whether the device has the capabilities.
func (t *Traits) Can(want provider.Capabilities) bool { return t.Info.Capabilities.Has(want) }

// Has reports whether the device has the quirk.
func (t *Traits) Has(quirk provider.Quirks) bool { return t.quirks.Has(quirk) }

// withRing charges the budgets for the ring that a NIC pins for a queue, and then has create
// make the queue. The charge stands only if that succeeds. It is slow.
func (t *Traits) withRing(bytes int, create func() error) error {
	if bytes > 0 {
		if err := t.Budgets.Charge(bytes, bufpool.Newcomer); err != nil {
			return fmt.Errorf("make a queue on %s, which pins its rings: %w", t.Info.Name, err)
		}
	}
	err := create()
	if errors.Is(err, syscall.ENOMEM) {
		// The charge is an estimate, and the kernel's limit also counts our idle slabs.
		t.Budgets.Shed()
		err = create()
	}
	if err != nil {
		t.Budgets.Refund(bytes)
	}
	return err
}
