package qpactor

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// defaultAddr picks the address of an endpoint that was given none. It is slow.
func defaultAddr(p *verbs.Provider, family cmevents.Family) (netip.Addr, error) {
	var addrs []netip.Addr
	for device, port := range activePorts(p) {
		if hasUD(device) {
			addrs = append(addrs, port.Addrs...)
		}
	}
	addrs = slices.DeleteFunc(addrs, func(a netip.Addr) bool { return !family.Includes(a) })
	if len(addrs) == 0 {
		return netip.Addr{}, whyNoDefaultAddr(p, family)
	}
	return slices.MinFunc(addrs, func(a, b netip.Addr) int { return addressRank(a) - addressRank(b) }), nil
}

// addressRank puts IPv4 first, and link-local addresses last: an interface has one of those even if nobody has set it up.
func addressRank(addr netip.Addr) (rank int) {
	if addr.IsLinkLocalUnicast() {
		rank += 2
	}
	if addr.Is6() {
		rank++
	}
	return rank
}

func hasUD(device *verbs.Device) bool { return device.Info().Capabilities.Has(verbs.CapUD) }

func whyNoDefaultAddr(p *verbs.Provider, family cmevents.Family) error {
	devices, err := p.Devices()
	switch {
	case err != nil:
		return err
	case !slices.ContainsFunc(devices, hasUD):
		return errs.Worded(errors.ErrUnsupported, "no RDMA device here supports datagrams (UD) or multicast; iWARP has neither")
	}
	text := "no RDMA port with UD is up and has an IP address"
	if family != cmevents.AnyFamily {
		text += " of Config.Family"
	}
	text += "; see `rdma link` and `ip address`, and give one such an address"
	if others := addressedInterfaces(family); len(others) > 0 {
		text += ", or add a device on an interface that has one: " + strings.Join(others, ", ")
	}
	return errs.Worded(syscall.EADDRNOTAVAIL, "%s", text)
}

// addressedInterfaces names a few interfaces that are up and can reach other hosts, each with an address. It serves only to explain a failure.
func addressedInterfaces(family cmevents.Family) (named []string) {
	const most = 4
	interfaces, _ := net.Interfaces()
	for _, ifc := range interfaces {
		if ifc.Flags&net.FlagUp == 0 || len(named) == most {
			continue
		}
		addrs, _ := ifc.Addrs()
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err == nil && prefix.Addr().IsGlobalUnicast() && family.Includes(prefix.Addr()) {
				named = append(named, fmt.Sprintf("%s (%s)", ifc.Name, prefix.Addr()))
				break
			}
		}
	}
	return named
}
