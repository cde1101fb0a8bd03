package main

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// hostInterface is a network interface that is up, other than loopback.
type hostInterface struct {
	name     string
	ethernet bool
	// subnets has the interface's addresses with their prefix lengths. It omits link-local ones.
	subnets []netip.Prefix
}

func hostInterfaces() []hostInterface {
	const ethernetAddressSize = 6
	var all []hostInterface
	interfaces, _ := net.Interfaces() // A failure only makes the advice less exact.
	for _, candidate := range interfaces {
		if candidate.Flags&net.FlagUp == 0 || candidate.Flags&net.FlagLoopback != 0 {
			continue
		}
		entry := hostInterface{name: candidate.Name, ethernet: len(candidate.HardwareAddr) == ethernetAddressSize}
		addrs, _ := candidate.Addrs()
		for _, addr := range addrs {
			subnet, err := netip.ParsePrefix(addr.String())
			if err == nil && subnet.Addr().IsGlobalUnicast() {
				entry.subnets = append(entry.subnets, subnet)
			}
		}
		all = append(all, entry)
	}
	return all
}

// likelyInterface names an interface that Soft-RoCE could run on, and that peers could dial.
func likelyInterface(all []hostInterface) string {
	for _, candidate := range all {
		if candidate.ethernet && len(candidate.subnets) > 0 {
			return candidate.name
		}
	}
	return unknownInterface
}

// sharedSubnet returns an IPv4 subnet that both interfaces are on.
func (h hostInterface) sharedSubnet(other hostInterface) (_ netip.Prefix, found bool) {
	for _, subnet := range h.subnets {
		if subnet.Addr().Is4() && slices.ContainsFunc(other.subnets, subnet.Overlaps) {
			return subnet.Masked(), true
		}
	}
	return netip.Prefix{}, false
}

// usesOnlyOwnAddressesInARP reports whether the interface leaves the addresses of other interfaces
// out of its ARP replies and requests.
func (h hostInterface) usesOnlyOwnAddressesInARP() bool {
	// With arp_filter, the administrator's routing rules decide, and are taken to be right.
	if h.ipv4Setting("arp_filter") == 1 {
		return true
	}
	ignore := h.ipv4Setting("arp_ignore")
	repliesForOwn := ignore == 1 || ignore == 2
	return repliesForOwn && h.ipv4Setting("arp_announce") == 2
}

// ipv4Setting returns a setting as Linux applies it, which is the greater of the interface's own
// value and the value for all interfaces. A value that cannot be read counts as 0.
func (h hostInterface) ipv4Setting(name string) int {
	value := 0
	for _, scope := range []string{"all", h.name} {
		text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + scope + "/" + name)
		number, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		value = max(value, number)
	}
	return value
}

// arpProblem looks for an interface that may answer ARP for the address of an RDMA device's
// interface. By default, Linux answers ARP on every interface for all of the host's addresses. That
// does TCP no harm, but an RDMA device drops packets for the address of another interface.
func arpProblem(devices []deviceReport, all []hostInterface) (_ problem, found bool) {
	hasDevice := map[string]bool{}
	for _, device := range devices {
		for _, port := range device.Ports {
			hasDevice[port.Interface] = true
		}
	}
	for _, own := range all {
		if !hasDevice[own.name] {
			continue
		}
		for _, other := range all {
			subnet, shared := own.sharedSubnet(other)
			if shared && other.name != own.name && !other.usesOnlyOwnAddressesInARP() {
				return sharedSubnetProblem(own.name, other.name, subnet), true
			}
		}
	}
	return problem{}, false
}
