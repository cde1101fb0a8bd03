//go:build cgo && linux

package rdmacore

import (
	"fmt"
	"net"
	"net/netip"
	"syscall"
)

// librdmacm finds an id's device by its node GUID, and takes a GUID of 0 to mean "no device".
// Before rdma-core 56, it crashes when an address resolves to such a device. So an id must be
// refused before it gets that far.

func errNoGUID(name string) error {
	return fmt.Errorf("%s has a node GUID of 0, with which librdmacm cannot use it; give it one on the host "+
		"(ip link set PF vf N node_guid GUID, or on Ethernet a MAC address) and bind its driver again: %w",
		name, syscall.EINVAL)
}

// checkGUID fails if the local address belongs to a device without a GUID. If local is a wildcard
// or the zero value, the address that is checked is the source of the route to remote. If remote is
// the zero value too, the check passes.
func (s *stack) checkGUID(local netip.Addr, remote netip.AddrPort) error {
	for _, value := range s.devices.Range {
		d := value.(*device)
		if d.info.GUID != 0 {
			continue
		}
		if !local.IsValid() || local.IsUnspecified() {
			local = sourceFor(remote)
		}
		for number := range d.info.Ports {
			port, _ := d.Port(uint8(number + 1))
			for _, addr := range port.Addrs {
				if addr.WithZone("") == local.Unmap().WithZone("") {
					return errNoGUID(d.info.Name)
				}
			}
		}
	}
	return nil
}

// sourceFor asks the routing table which address reaches remote. It sends nothing.
func sourceFor(remote netip.AddrPort) netip.Addr {
	if !remote.IsValid() {
		return netip.Addr{}
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(remote))
	if err != nil {
		return netip.Addr{}
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr()
}
