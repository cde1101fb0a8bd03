package cmevents

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

var errNoZone = invalid("a link-local address needs its interface as a zone, as in [fe80::1%%eth0]:7471")

func lacksZone(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == ""
}

func checkZone(zone string) error {
	if _, err := strconv.ParseUint(zone, 10, 32); err == nil || zone == "" {
		return nil
	}
	if _, err := net.InterfaceByName(zone); err != nil {
		return explain(fmt.Sprintf("this host has no interface %q; see `ip link`", zone), syscall.ENODEV, syscall.EINVAL)
	}
	return nil
}

// arrival is where a connect request came in.
type arrival struct {
	device provider.Device
	port   uint8
	local  netip.Addr
}

// zoneOf names the interface by which a request came, if its addresses need that:
// the kernel gives them no zone. The channel remembers the answer, since Next must be fast.
func (c *Channel) zoneOf(route provider.Route) string {
	if route.Device == nil || !lacksZone(route.Local.Addr()) && !lacksZone(route.Remote.Addr()) {
		return ""
	}
	at := arrival{route.Device, route.Port, route.Local.Addr()}
	zone, known := c.zones[at]
	if known {
		return zone
	}
	port, err := at.device.Port(at.port)
	if err != nil {
		return ""
	}
	zone = port.Interface
	for _, addr := range port.Addrs {
		if addr.Zone() != "" && addr.WithZone("") == at.local {
			zone = addr.Zone()
		}
	}
	if c.zones == nil {
		c.zones = map[arrival]string{}
	}
	c.zones[at] = zone
	return zone
}

func (id *ID) withZone(addr netip.AddrPort) netip.AddrPort {
	if id.zone == "" || !lacksZone(addr.Addr()) {
		return addr
	}
	return netip.AddrPortFrom(addr.Addr().WithZone(id.zone), addr.Port())
}
