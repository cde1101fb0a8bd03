package qpactor

import (
	"iter"
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file looks at the host's RDMA ports, for listeners and endpoints alike.

// activePorts yields the ports that are up, and skips those that cannot be queried. It may block.
func activePorts(p *verbs.Provider) iter.Seq2[*verbs.Device, verbs.PortInfo] {
	return func(yield func(*verbs.Device, verbs.PortInfo) bool) {
		devices, _ := p.Devices()
		for _, device := range devices {
			for number := 1; number <= device.Info().Ports; number++ {
				port, err := device.Port(uint8(number))
				if err != nil || port.State != verbs.PortActive {
					continue
				}
				if !yield(device, port) {
					return
				}
			}
		}
	}
}

// hasAddress reports whether addr is one of the port's addresses. It ignores zones.
func hasAddress(port *verbs.PortInfo, addr netip.Addr) bool {
	return slices.ContainsFunc(port.Addrs, func(a netip.Addr) bool { return a.WithZone("") == addr.WithZone("") })
}
