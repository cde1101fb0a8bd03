package cmevents

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

var errNoZone = errs.Invalid("a link-local address needs its interface as a zone, as in [fe80::1%%eth0]:7471")

func lacksZone(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == ""
}

// checkZone accepts an empty zone, an interface's index, or the name of an interface that exists.
func checkZone(zone string) error {
	if _, err := strconv.ParseUint(zone, 10, 32); err == nil || zone == "" {
		return nil
	}
	if _, err := net.InterfaceByName(zone); err != nil {
		text := fmt.Sprintf("this host has no interface %q; see `ip link`", zone)
		return explain(text, syscall.ENODEV, syscall.EINVAL)
	}
	return nil
}

// zoneKey is the place at which a connect request came in.
type zoneKey struct {
	device provider.Device
	port   uint8
	local  netip.Addr
}

// zoneOf names the interface by which a connect request came, if the request has a link-local
// address, because the kernel gives such an address no zone. The channel caches the answer, since
// Next must be fast. The caller holds c.fetchMu.
func (c *Channel) zoneOf(route provider.Route) string {
	needsZone := lacksZone(route.Local.Addr()) || lacksZone(route.Remote.Addr())
	if route.Device == nil || !needsZone {
		return ""
	}
	at := zoneKey{device: route.Device, port: route.Port, local: route.Local.Addr()}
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
		c.zones = map[zoneKey]string{}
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
