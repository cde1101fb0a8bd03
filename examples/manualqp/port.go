package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// port is an active port of a device whose QPs can be connected without the connection manager.
type port struct {
	device *verbs.Device
	verbs.PortInfo
}

// usablePorts returns all such ports. If there are none, its error says what is wrong with each
// device or port that it found.
func usablePorts() ([]port, error) {
	provider, err := verbs.Open(verbs.Auto)
	if err != nil {
		return nil, err
	}
	devices, err := provider.Devices()
	if err != nil {
		return nil, err
	}
	var ports []port
	reasons := []error{errors.New("found no active InfiniBand or RoCE port")}
	for _, device := range devices {
		info := device.Info()
		if !info.Capabilities.Has(verbs.CapManualConnect) {
			reasons = append(reasons, fmt.Errorf("%s is an %s device, whose QPs connect only through "+
				"the connection manager (package cmevents)", device, info.Transport))
			continue
		}
		for i := range info.Ports {
			p, err := device.Port(uint8(i + 1)) // Ports are numbered from 1.
			switch {
			case err != nil:
				reasons = append(reasons, err)
			case p.State != verbs.PortActive:
				reasons = append(reasons, fmt.Errorf("port %d of %s is %s", p.Number, device, p.State))
			default:
				ports = append(ports, port{device: device, PortInfo: p})
			}
		}
	}
	if len(ports) == 0 {
		return nil, errors.Join(reasons...)
	}
	return ports, nil
}

// pickPort returns the port that has addr, or else the first InfiniBand port, which needs no IP
// address.
func pickPort(ports []port, addr netip.Addr) (port, error) {
	for _, p := range ports {
		if slices.Contains(p.Addrs, addr) {
			return p, nil
		}
	}
	for _, p := range ports {
		if p.LinkLayer == verbs.LinkInfiniBand {
			return p, nil
		}
	}
	return port{}, fmt.Errorf("no RoCE port has the address %s; %s has %v", addr, ports[0].device, ports[0].Addrs)
}
