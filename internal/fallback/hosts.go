package fallback

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func isIWARP(d *verbs.Device) bool { return d.Info().Transport == verbs.TransportIWARP }

// IWARPShare reports whether some, and whether all, of p's devices are iWARP.
func IWARPShare(p *verbs.Provider) (some, all bool) {
	devices, _ := p.Devices() // A provider that cannot list its devices has none to dial from.
	others := len(slices.DeleteFunc(slices.Clone(devices), isIWARP))
	return others < len(devices), others == 0
}

// Remedies says what lets a host with an RDMA device and one without meet. An empty one is already in place.
type Remedies struct{ ClientLacksDevice, ServerLacksDevice string }

// Suggest adds a remedy to the errors that a dial on p gets when only one of the two hosts has a device.
func (r Remedies) Suggest(p *verbs.Provider, err error) error {
	switch {
	case p.Fallback() && errors.Is(err, cmevents.ErrNoListener) && r.ClientLacksDevice != "":
		return withRemark(err, "this host has no RDMA device; if the server has one, "+r.ClientLacksDevice)
	case !p.Fallback() && errors.Is(err, cmevents.ErrUnreachable) && r.ServerLacksDevice != "":
		return withRemark(err, "if the server has no RDMA device, "+r.ServerLacksDevice)
	}
	return err
}

// withRemark puts the remark on the cause, where it outlives a change of the operation and the address around that.
func withRemark(err error, remark string) error {
	if below, ok := errors.AsType[*qpactor.Error](err); ok {
		return &qpactor.Error{Op: below.Op, Addr: below.Addr, Err: fmt.Errorf("%w (%s)", below.Err, remark)}
	}
	return fmt.Errorf("%w (%s)", err, remark)
}
