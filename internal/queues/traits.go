package queues

import (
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

// Traits returns those of dev, without opening it.
func (s *Set) Traits(dev *verbs.Device) *Traits {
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
