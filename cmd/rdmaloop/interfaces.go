package main

import (
	"fmt"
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
	// subnets has its addresses, each with its prefix length, but for link-local ones.
	subnets []netip.Prefix
}

func hostInterfaces() (all []hostInterface) {
	interfaces, _ := net.Interfaces() // Without them the advice is only less exact.
	for _, candidate := range interfaces {
		if candidate.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp {
			continue
		}
		entry := hostInterface{name: candidate.Name, ethernet: len(candidate.HardwareAddr) == 6}
		addrs, _ := candidate.Addrs()
		for _, addr := range addrs {
			if subnet, err := netip.ParsePrefix(addr.String()); err == nil && subnet.Addr().IsGlobalUnicast() {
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
	return "INTERFACE"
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

// keepsARPApart reports whether the interface uses only its own addresses in ARP.
// With arp_filter, the administrator's routing rules decide that.
func (h hostInterface) keepsARPApart() bool {
	ignore := h.setting("arp_ignore")
	return (ignore == 1 || ignore == 2) && h.setting("arp_announce") == 2 || h.setting("arp_filter") == 1
}

// setting returns an IPv4 setting as Linux applies it: the greater of the interface's own and that for all.
func (h hostInterface) setting(name string) (value int) {
	for _, scope := range []string{"all", h.name} {
		text, _ := os.ReadFile("/proc/sys/net/ipv4/conf/" + scope + "/" + name)
		number, _ := strconv.Atoi(strings.TrimSpace(string(text)))
		value = max(value, number)
	}
	return value
}

// arpProblem finds a device's interface for whose address another interface may answer. By default Linux answers
// ARP on every interface for every address. TCP does not mind, but a device drops packets for another's address.
func arpProblem(devices []deviceReport, all []hostInterface) (p problem, found bool) {
	hasDevice := map[string]bool{}
	for _, device := range devices {
		for _, port := range device.Ports {
			hasDevice[port.Interface] = true
		}
	}
	for _, own := range all {
		for _, other := range all {
			subnet, shared := own.sharedSubnet(other)
			if !shared || !hasDevice[own.name] || own.name == other.name || other.keepsARPApart() {
				continue
			}
			what := fmt.Sprintf("%s and %s are both on %s, and %[2]s may answer ARP for the address of %[1]s. "+
				"Peers then send to the wrong port, and their dials time out", own.name, other.name, subnet)
			return problem{"arp", what, []fix{
				{"sudo sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2", "and put both in /etc/sysctl.d, to keep them"},
				{"sudo ip neigh flush to " + subnet.String(), "then on each peer"},
			}}, true
		}
	}
	return problem{}, false
}
