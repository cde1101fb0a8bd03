package rdmanet

import (
	"context"
	"fmt"
	"net"
	"net/netip"
)

const networkName = "rdma"

// Addr is the [net.Addr] of a listener, or of one end of a connection.
type Addr struct {
	// AddrPort is an IP address of an RDMA device, and a port of the connection manager.
	AddrPort netip.AddrPort
}

// Network returns "rdma".
func (Addr) Network() string { return networkName }

// String returns "host:port", which can be dialled.
func (a Addr) String() string { return a.AddrPort.String() }

// tcpNetwork checks a network's name, and returns that of TCP with the same IP version.
func tcpNetwork(network string) (string, error) {
	switch network {
	case networkName, networkName + "4", networkName + "6":
		return "tcp" + network[len(networkName):], nil
	case "tcp", "tcp4", "tcp6":
		return network, nil
	}
	return "", fmt.Errorf(`%w; use "rdma" or "tcp", which mean the same here`, net.UnknownNetworkError(network))
}

// withinNetwork checks the network's name, and holds address to its IP version if it has one.
func withinNetwork(ctx context.Context, network, address string) (string, error) {
	var family string
	var wildcard netip.Addr
	switch network, err := tcpNetwork(network); network {
	case "tcp4":
		family, wildcard = "ip4", netip.IPv4Unspecified()
	case "tcp6":
		family, wildcard = "ip6", netip.IPv6Unspecified()
	default:
		return address, err
	}
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return "", err
	}
	if host == "" {
		return net.JoinHostPort(wildcard.String(), port), nil
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		if ip.Unmap().Is4() != wildcard.Is4() {
			return "", &net.AddrError{Err: "the wrong IP version for network " + network, Addr: host}
		}
		return address, nil
	}
	found, err := net.DefaultResolver.LookupNetIP(ctx, family, host)
	if err != nil {
		return "", err
	}
	return net.JoinHostPort(found[0].Unmap().String(), port), nil
}
