package rdmanet

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

const networkName = "rdma"

// Addr is the [net.Addr] of a listener, or of one end of a connection, on the network "rdma".
type Addr struct {
	// AddrPort is an IP address of an RDMA device, and a port of the connection manager.
	AddrPort netip.AddrPort
}

// Network returns "rdma".
func (Addr) Network() string { return networkName }

// String returns "host:port", which can be dialled.
func (a Addr) String() string { return a.AddrPort.String() }

// familyOf returns the IP version that a network's name asks for, or an error for an unknown name.
func familyOf(network string) (cmevents.Family, error) {
	switch network {
	case networkName, "tcp":
		return cmevents.AnyFamily, nil
	case networkName + "4", "tcp4":
		return cmevents.IPv4, nil
	case networkName + "6", "tcp6":
		return cmevents.IPv6, nil
	}
	return 0, fmt.Errorf(`%w; use "rdma" or "tcp", which both use RDMA here`, net.UnknownNetworkError(network))
}
