package verbs

import (
	"fmt"
	"net/netip"
	"slices"
)

// PortInfo is a port's state at the time of [Device.Port].
type PortInfo struct {
	Number    uint8
	State     PortState
	LinkLayer LinkLayer
	// ActiveMTU and MaxMTU are in bytes. A datagram must fit ActiveMTU.
	ActiveMTU, MaxMTU int
	MaxMessageSize    uint32
	// LID is the port's address on an InfiniBand link.
	LID uint16
	// Interface names the network interface behind the port, if there is exactly one.
	Interface string
	// Addrs are the IP addresses at which the connection manager reaches this port, best first.
	Addrs []netip.Addr
	// GIDs are the used rows of the port's GID table.
	GIDs []GIDEntry
}

// Port queries a port's present state. Port numbers start at 1. The query reads the whole GID
// table, so keep the result until an [AsyncEvent] says that the port has changed.
func (d *Device) Port(number uint8) (PortInfo, error) {
	if err := within("the port number", int(number), 1, d.info.Ports, d.info.Name); err != nil {
		return PortInfo{}, failed("query port", err)
	}
	p, err := d.raw().Port(number)
	if err != nil {
		return PortInfo{}, fmt.Errorf("query port %d of %s: %w", number, d, err)
	}
	d.mtus.put(number, p.ActiveMTU)
	info := PortInfo{
		Number: number, State: PortState(p.State), LinkLayer: LinkLayer(p.LinkLayer),
		ActiveMTU: p.ActiveMTU, MaxMTU: p.MaxMTU, MaxMessageSize: p.MaxMessageSize,
		LID: p.LID, Interface: p.Interface, Addrs: slices.Clone(p.Addrs),
	}
	for _, entry := range p.GIDs {
		info.GIDs = append(info.GIDs, GIDEntry{Index: entry.Index, GID: entry.GID, Type: GIDType(entry.Type)})
	}
	return info, nil
}

// PortState is the logical state of a link.
type PortState uint8

// The port states. Only an active port carries traffic.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

// String names the state.
func (s PortState) String() string {
	return nameOf(s, "PortState", []string{1: "down", "initializing", "armed", "active", "active (deferred)"})
}

// LinkLayer is the kind of network behind a port.
type LinkLayer uint8

// The link layers.
const (
	LinkInfiniBand LinkLayer = iota + 1
	LinkEthernet
)

// String names the link layer.
func (l LinkLayer) String() string {
	return nameOf(l, "LinkLayer", []string{1: "InfiniBand", "Ethernet"})
}

// GID is the 128-bit address of a port or a group. On RoCEv2 it is an IP
// address, and GID(addr.As16()) converts one.
type GID [16]byte

// Addr returns the GID as an IP address, IPv4 if it is an IPv4-mapped one.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

// IsMulticast reports whether the GID names a group.
func (g GID) IsMulticast() bool { return g.Addr().IsMulticast() }

// String spells the GID as an IPv6 address.
func (g GID) String() string { return netip.AddrFrom16(g).String() }

// GIDType is the framing that a GID is used with.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

// String names the type.
func (t GIDType) String() string {
	return nameOf(t, "GIDType", []string{"InfiniBand", "RoCEv1", "RoCEv2"})
}

// GIDEntry is a row of a port's GID table.
type GIDEntry struct {
	Index uint8
	GID   GID
	Type  GIDType
}
