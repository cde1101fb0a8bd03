package fallback

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func isIWARP(d *verbs.Device) bool { return d.Info().Transport == verbs.TransportIWARP }

// HasIWARP reports whether some of p's devices are iWARP, and whether all of them are.
func HasIWARP(p *verbs.Provider) (some, all bool) {
	devices, _ := p.Devices() // A provider that cannot list its devices has none to dial from.
	count := 0
	for _, device := range devices {
		if isIWARP(device) {
			count++
		}
	}
	return count > 0, count == len(devices)
}

// Remedies holds the advice for a dial that fails because only one of the two hosts has an RDMA
// device. An empty string means that the remedy is already in place, so there is nothing to advise.
type Remedies struct{ ClientLacksDevice, ServerLacksDevice string }

// Suggest returns the error of a dial on p, with a remedy added if it is the error that one gets
// when only one of the two hosts has a device.
func (r Remedies) Suggest(p *verbs.Provider, err error) error {
	// A provider's Fallback means that it is the embedded one, chosen for lack of a device.
	hasDevice := !p.Fallback()
	switch {
	case !hasDevice && errors.Is(err, cmevents.ErrNoListener) && r.ClientLacksDevice != "":
		return withAdvice(err, "this host has no RDMA device; if the server has one, "+r.ClientLacksDevice)
	case hasDevice && errors.Is(err, cmevents.ErrUnreachable) && r.ServerLacksDevice != "":
		return withAdvice(err, "if the server has no RDMA device, "+r.ServerLacksDevice)
	}
	return err
}

// withAdvice adds advice to err. In a *qpactor.Error the advice is added to the cause, so that it
// survives when a caller replaces the operation and the address with its own.
func withAdvice(err error, advice string) error {
	if failure, ok := errors.AsType[*qpactor.Error](err); ok {
		return &qpactor.Error{Op: failure.Op, Addr: failure.Addr, Err: fmt.Errorf("%w (%s)", failure.Err, advice)}
	}
	return fmt.Errorf("%w (%s)", err, advice)
}
