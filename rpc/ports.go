package rpc

import (
	"cmp"
	"math/bits"
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file finds a host's ports, and pairs them with a peer's into the routes that rails take.

// portNumber tells the ports of one host's devices apart, within one list.
type portNumber uint16

// portAddress is an address of a port. In a server's list it also has a listener's port.
type portAddress struct {
	netip.AddrPort
	port portNumber
}

// hostPorts is the addresses of a provider's active ports.
type hostPorts struct {
	addresses []portAddress
	// routed is set if the device sends through whichever interface the host's routes choose, as
	// the embedded provider's does. Each address then counts as a port.
	routed bool
}

// findPorts lists the ports in the calling thread's network namespace. It leaves out whatever
// cannot be queried, since a device can go at any moment.
func findPorts(provider *verbs.Provider) (found hostPorts) {
	devices, _ := provider.Devices()
	var next portNumber
	for _, device := range devices {
		info := device.Info()
		found.routed = info.Capabilities.Has(verbs.CapLoopbackAddress)
		for number := 1; number <= info.Ports; number++ {
			port, err := device.Port(uint8(number))
			if err != nil || port.State != verbs.PortActive {
				continue
			}
			for _, addr := range port.Addrs {
				found.addresses = append(found.addresses, portAddress{AddrPort: netip.AddrPortFrom(addr, 0), port: next})
				if found.routed {
					next++
				}
			}
			next++
		}
	}
	return found
}

// isAlike reports whether a session whose first connection used the address first may use addr too.
// So a distant server cannot send a client to its own loopback, nor a local one send it away.
func isAlike(addr, first netip.Addr) bool {
	if first.IsLoopback() {
		return addr.IsLoopback() && addr.Is4() == first.Is4()
	}
	return addr.IsGlobalUnicast() && addr.Is4() == first.Is4()
}

// railRoute is the two ends of a connection. local is the zero value if the host is to choose it.
type railRoute struct {
	local  netip.Addr
	remote netip.AddrPort
}

// fabric is what a client knows of the ports at both ends of a session.
type fabric struct {
	local  hostPorts
	remote []portAddress
}

// routes returns every way from a local port to a remote one. Addresses that share a longer prefix
// come first, since those are the likeliest to be on one network.
func (f fabric) routes() (all []railRoute) {
	for _, remote := range f.remote {
		if f.local.routed {
			all = append(all, railRoute{remote: remote.AddrPort})
			continue
		}
		for _, local := range f.local.addresses {
			if isAlike(local.Addr(), remote.Addr()) {
				all = append(all, railRoute{local: local.Addr(), remote: remote.AddrPort})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b railRoute) int { return cmp.Compare(b.commonBits(), a.commonBits()) })
	return all
}

// commonBits returns the length of the prefix that the route's two addresses share.
func (r railRoute) commonBits() (count int) {
	local := r.local.As16()
	remote := r.remote.Addr().As16()
	for i := range local {
		count += bits.LeadingZeros8(local[i] ^ remote[i])
		if local[i] != remote[i] {
			break
		}
	}
	return count
}

// overlap reports whether two routes share a port at either end.
func (f fabric) overlap(a, b railRoute) bool {
	if !f.local.routed && onOnePort(f.local.addresses, a.local, b.local) {
		return true
	}
	return onOnePort(f.remote, a.remote.Addr(), b.remote.Addr())
}

func onOnePort(addresses []portAddress, a, b netip.Addr) bool {
	first := indexOf(addresses, a)
	second := indexOf(addresses, b)
	if first < 0 || second < 0 {
		return a == b
	}
	return addresses[first].port == addresses[second].port
}

func indexOf(addresses []portAddress, addr netip.Addr) int {
	return slices.IndexFunc(addresses, func(other portAddress) bool { return other.Addr() == addr })
}
