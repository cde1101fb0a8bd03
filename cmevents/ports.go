package cmevents

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// localPort is a port of one of the provider's devices.
type localPort struct {
	device *verbs.Device
	verbs.PortInfo
}

// hasAddr reports whether addr is one of the port's addresses, whatever its zone.
func (p localPort) hasAddr(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Addrs, func(own netip.Addr) bool { return own.WithZone("") == addr.WithZone("") })
}

// ports lists the ports of all devices, leaving out any that cannot be queried. It is slow.
func (c *Channel) ports() (ports []localPort) {
	devices, _ := c.provider.Devices()
	for _, device := range devices {
		for number := range device.Info().Ports {
			if info, err := device.Port(uint8(number + 1)); err == nil {
				ports = append(ports, localPort{device: device, PortInfo: info})
			}
		}
	}
	return ports
}

// usableAddrs tells the reader of an error which addresses this host's active ports have.
func usableAddrs(ports []localPort) string {
	var usable []string
	for _, port := range ports {
		if port.State != verbs.PortActive {
			continue
		}
		for _, addr := range port.Addrs {
			usable = append(usable, fmt.Sprintf("%s (%s)", addr, port.device))
		}
	}
	if len(usable) == 0 {
		return "no RDMA port is up and has an IP address; see `rdma link` and `ip address`, " +
			"or set RDMALOOP_PROVIDER=soft to run without one"
	}
	return "this host's RDMA addresses are " + strings.Join(usable, ", ")
}

// anyDeviceHas reports whether some device has the capability. It also reports true if no device
// can be listed, so that the provider's own call reports that failure.
func (c *Channel) anyDeviceHas(capability verbs.Capabilities) bool {
	devices, _ := c.provider.Devices()
	return len(devices) == 0 || slices.ContainsFunc(devices, func(d *verbs.Device) bool {
		return d.Info().Capabilities.Has(capability)
	})
}

// usesSockets reports whether the provider's ids are the host's own sockets. Those serve loopback
// addresses, and take both IP families by themselves.
func (c *Channel) usesSockets() bool {
	devices, _ := c.provider.Devices()
	return slices.ContainsFunc(devices, func(d *verbs.Device) bool {
		return d.Info().Capabilities.Has(verbs.CapLoopbackAddress)
	})
}

// checkAddr refuses an address that the kernel would accept, only to fail later with an obscure
// error.
func (id *ID) checkAddr(addr netip.Addr) error {
	c := id.channel.Load()
	switch {
	case !addr.IsValid():
		return errs.Invalid("the address is the zero value")
	case addr.IsLoopback() && !c.anyDeviceHas(verbs.CapLoopbackAddress):
		return explain("RDMA devices do not serve loopback addresses, even within one host; "+usableAddrs(c.ports()),
			syscall.EADDRNOTAVAIL)
	case id.space.isDatagram() && !c.anyDeviceHas(verbs.CapUD):
		return explain("no RDMA device here supports datagrams (UD) or multicast; iWARP has neither",
			errors.ErrUnsupported)
	}
	return checkZone(addr.Zone())
}

func (p localPort) notActive(all []localPort, cause error) error {
	text := fmt.Sprintf("port %d of %s is %s; bring its link up; %s", p.Number, p.device, p.State, usableAddrs(all))
	return explain(text, syscall.ENETDOWN, cause)
}
