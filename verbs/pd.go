package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider"

// PD is a protection domain. A QP can use only the MRs, AHs and SRQs that were made from its own
// PD.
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
