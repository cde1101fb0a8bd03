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

// Traits is what decides the shape of a loop's queues on a device. It never changes, and any
// goroutine may use it.
type Traits struct {
	Info provider.DeviceInfo
	// Budgets holds the limits that memory on the device counts against: the loop's limit and, if
	// the device pins memory, the process's limit.
	Budgets bufpool.Budgets
	quirks  provider.Quirks
}

// Traits returns the traits of dev, without opening it. The caller must not change them. Any
// goroutine may call it.
func (s *Set) Traits(dev *verbs.Device) *Traits {
	s.mu.Lock()
	d := s.devices[dev]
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

// Can reports whether the device has all the wanted capabilities.
func (t *Traits) Can(want provider.Capabilities) bool { return t.Info.Capabilities.Has(want) }

// Has reports whether the device has the quirk.
func (t *Traits) Has(quirk provider.Quirks) bool { return t.quirks.Has(quirk) }

// chargeAndCreate charges the budgets for the ring that a NIC pins for a queue, and then calls
// create to make that queue. The charge is refunded if create fails. It is slow.
func (t *Traits) chargeAndCreate(ringBytes int, create func() error) error {
	if ringBytes > 0 {
		if err := t.Budgets.Charge(ringBytes, bufpool.Newcomer); err != nil {
			return fmt.Errorf("make a queue on %s, which pins its rings: %w", t.Info.Name, err)
		}
	}
	err := create()
	if errors.Is(err, syscall.ENOMEM) {
		// The charge is only an estimate, so the kernel can run out first. Its limit also counts
		// the pools' idle slabs, which can be freed.
		t.Budgets.Shed()
		err = create()
	}
	if err != nil {
		t.Budgets.Refund(ringBytes)
	}
	return err
}
