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

// defaultAddr picks the local address of an endpoint whose config has none. It may block.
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

// addressRank is lower for a better default address. IPv4 comes before IPv6. Link-local addresses
// come last, because an interface has one even if nobody has configured it.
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

// whyNoDefaultAddr returns an error that tells the user what the host lacks, and how to mend that.
func whyNoDefaultAddr(p *verbs.Provider, family cmevents.Family) error {
	devices, err := p.Devices()
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(devices, hasUD) {
		return errs.Worded(errors.ErrUnsupported,
			"no RDMA device here supports datagrams (UD) or multicast; iWARP has neither")
	}
	text := "no RDMA port with UD is up and has an IP address"
	if family != cmevents.AnyFamily {
		text += " of Config.Family"
	}
	text += "; see `rdma link` and `ip address`, and give one such an address"
	if suggestions := suggestInterfaces(family); len(suggestions) > 0 {
		text += ", or add a device on an interface that has one: " + strings.Join(suggestions, ", ")
	}
	return errs.Worded(syscall.EADDRNOTAVAIL, "%s", text)
}

// suggestInterfaces names a few interfaces that are up and can reach other hosts, each with one of
// its addresses. The names only go into an error's text, so it skips what it cannot list.
func suggestInterfaces(family cmevents.Family) (suggestions []string) {
	const mostSuggestions = 4
	interfaces, _ := net.Interfaces()
	for _, iface := range interfaces {
		if len(suggestions) == mostSuggestions {
			break
		}
		if iface.Flags&net.FlagUp == 0 {
			continue
		}
		addrs, _ := iface.Addrs()
		for _, addr := range addrs {
			prefix, err := netip.ParsePrefix(addr.String())
			if err == nil && prefix.Addr().IsGlobalUnicast() && family.Includes(prefix.Addr()) {
				suggestions = append(suggestions, fmt.Sprintf("%s (%s)", iface.Name, prefix.Addr()))
				break
			}
		}
	}
	return suggestions
}
