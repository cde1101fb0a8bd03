package verbs

import (
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type pdHandle = handle.Of[provider.PD]

// PD is a protection domain. A QP can use only the MRs, AHs and SRQs that were made from its own
// PD.
type PD struct {
	pdHandle
	device *Device
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	inner, err := d.raw().NewPD()
	if err != nil {
		return nil, d.createFailed("PD", err)
	}
	return &PD{pdHandle: handle.To(inner), device: d}, nil
}

func (pd *PD) raw() provider.PD { return handle.Get[provider.PD](pd) }

// Device returns the PD's device.
func (pd *PD) Device() *Device { return pd.device }

// Close releases the PD. It fails while anything made from it is open.
func (pd *PD) Close() error {
	return closeFailed("PD", "close its QPs, SRQs, AHs and MRs", pd.raw().Close())
}
