package cmevents

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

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

// ports is slow, and leaves out what it cannot query: it serves only to explain a failure.
func (c *Channel) ports() (ports []localPort) {
	devices, _ := c.provider.Devices()
	for _, device := range devices {
		for number := range device.Info().Ports {
			if info, err := device.Port(uint8(number + 1)); err == nil {
				ports = append(ports, localPort{device, info})
			}
		}
	}
	return ports
}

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
		return "no RDMA port is up and has an IP address; see `rdma link` and `ip address`, or set RDMALOOP_PROVIDER=soft to run without one"
	}
	return "this host's RDMA addresses are " + strings.Join(usable, ", ")
}

// anyDeviceHas also holds if the devices cannot be listed, and leaves that failure to the call itself.
func (c *Channel) anyDeviceHas(capability verbs.Capabilities) bool {
	devices, _ := c.provider.Devices()
	return len(devices) == 0 || slices.ContainsFunc(devices, func(d *verbs.Device) bool {
		return d.Info().Capabilities.Has(capability)
	})
}

// checkAddr refuses at once what the kernel would accept, only to fail later and obscurely.
func (id *ID) checkAddr(addr netip.Addr) error {
	c := id.channel.Load()
	switch {
	case !addr.IsValid():
		return invalid("the address is the zero value")
	case addr.IsLoopback() && !c.anyDeviceHas(verbs.CapLoopbackAddress):
		return explain("RDMA devices do not serve loopback addresses, even within one host; "+usableAddrs(c.ports()),
			syscall.EADDRNOTAVAIL)
	case id.space.datagram() && !c.anyDeviceHas(verbs.CapUD):
		return explain("no RDMA device here supports datagrams (UD) or multicast; iWARP has neither", errors.ErrUnsupported)
	}
	return checkZone(addr.Zone())
}

// bindFailure tells apart the causes that share an errno.
func (id *ID) bindFailure(addr netip.AddrPort, err error) error {
	if errors.Is(err, syscall.EACCES) && addr.Port() != 0 && addr.Port() < 1024 {
		return explain("ports below 1024 need privilege; choose a higher one, or grant CAP_NET_BIND_SERVICE", err)
	}
	if errors.Is(err, syscall.EINVAL) && lacksZone(addr.Addr()) {
		return errNoZone
	}
	if id.space == SpaceIPoIB && errors.Is(err, syscall.EINVAL) && !id.LocalAddr().IsValid() {
		return explain("the IPoIB port space needs an address on an InfiniBand link; on RoCE use SpaceUDP", errors.ErrUnsupported, err)
	}
	inUse := explain("the port is in use; stop its owner (see `rdma resource show cm_id` and `ss -tulp`) or choose another",
		syscall.EADDRINUSE)
	if errors.Is(err, syscall.EADDRINUSE) {
		return inUse
	}
	if !isAny(err, syscall.EADDRNOTAVAIL, syscall.ENODEV, syscall.ENETDOWN, syscall.ENETUNREACH) {
		return err
	}
	ports := id.channel.Load().ports()
	owner := slices.IndexFunc(ports, func(p localPort) bool {
		return slices.ContainsFunc(p.Addrs, func(a netip.Addr) bool { return a.WithZone("") == addr.Addr().WithZone("") })
	})
	switch {
	case owner >= 0 && ports[owner].State != verbs.PortActive:
		return ports[owner].notActive(ports, err)
	case owner < 0 && !addr.Addr().IsUnspecified():
		return explain("no RDMA device has that address; "+usableAddrs(ports), syscall.EADDRNOTAVAIL, err)
	case errors.Is(err, syscall.EADDRNOTAVAIL) && addr.Port() != 0:
		// The kernel says so when either of two clashing ids is on the wildcard.
		return inUse
	}
	return err
}

// routeFailure names the id's port, if that is the cause.
func (id *ID) routeFailure(err error) error {
	ports := id.channel.Load().ports()
	for _, port := range ports {
		if port.device == id.Device() && port.Number == id.Port() && port.State != verbs.PortActive {
			return port.notActive(ports, routeNotResolved(err))
		}
	}
	return routeNotResolved(err)
}

func (p localPort) notActive(all []localPort, cause error) error {
	return explain(fmt.Sprintf("port %d of %s is %s; bring its link up; %s", p.Number, p.device, p.State, usableAddrs(all)),
		syscall.ENETDOWN, cause)
}
