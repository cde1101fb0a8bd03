package qpactor

import (
	"net/netip"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/gidtable"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file finds the path in a Peer. A path can come from an IP address, from the CM's answer or
// from a datagram, and all three must give the same value for one peer. Its SourceGIDIndex is
// always a stable index (see package gidtable), which newHandle turns into the device's own index.

// datagramHopLimit is the hop limit of every path that has a network header.
const datagramHopLimit = 64

// pathTo returns the path to an IP address.
func (e *Endpoint) pathTo(addr netip.Addr) (verbs.AHAttr, error) {
	port := &e.port.table.Load().PortInfo
	path, err := port.PathTo(addr)
	if err != nil {
		return path, err
	}
	e.useOwnSourceGID(port, &path)
	e.normalizePath(&path)
	return path, nil
}

// resolvedPeer turns the CM's answer into the Peer that the same QP's datagrams will come from.
func (e *Endpoint) resolvedPeer(peer Peer) Peer {
	table := e.port.table.Load()
	route := peer.Path
	peer.Path.SourceGIDIndex = table.StableIndex(route.SourceGIDIndex)
	if table.LinkLayer == verbs.LinkEthernet {
		// On Ethernet a datagram does not show its priority, so no Peer may have one. newHandle
		// takes the priority from the stored route instead.
		e.port.route.Store(&route)
		peer.Path.ServiceLevel = 0
	}
	path, err := e.pathTo(peer.Addr())
	if err == nil && isOverIP(&table.PortInfo, peer.Path.SourceGIDIndex) {
		peer.Path = path
	}
	e.normalizePath(&peer.Path)
	return peer
}

// replyPathCache is the path back to the sender of the latest datagram. One entry is enough, since
// the next datagram usually comes from the same host.
type replyPathCache struct {
	key  replyPathKey
	path verbs.AHAttr
}

// replyPathKey is all that the path back to a datagram's sender depends on.
type replyPathKey struct {
	source       verbs.GID
	destination  verbs.GID
	table        *gidtable.Table
	lid          uint16
	serviceLevel uint8
	pathBits     uint8
	gidType      verbs.GIDType
	hasHeader    bool
}

// replyPathLocked returns the path to a datagram's sender. The result is valid until the next call.
func (e *Endpoint) replyPathLocked(a *arrival, header *verbs.UDHeader) *verbs.AHAttr {
	cache := &e.port.replyPath
	key := replyPathKey{
		source:       header.Source,
		destination:  header.Destination,
		table:        e.port.table.Load(),
		lid:          a.source.lid,
		serviceLevel: a.source.serviceLevel,
		pathBits:     a.source.pathBits,
		gidType:      header.Type,
		hasHeader:    a.hasHeader,
	}
	if key == cache.key {
		return &cache.path
	}

	wc := verbs.Completion{SourceLID: key.lid, ServiceLevel: key.serviceLevel, PathBits: key.pathBits}
	if a.hasHeader {
		wc.Flags = verbs.WithGRH
	}
	port := &key.table.PortInfo
	path, err := port.ReplyPath(wc, networkHeaderIn(a.buf))
	if err != nil {
		// The port has gained an address since it was queried. This datagram gets a guess, and the
		// zero key makes the next one look again.
		path = verbs.AHAttr{Port: e.portNumber, Global: true, DestGID: header.Source}
		key = replyPathKey{}
		e.refreshPort()
	}
	if header.Type == verbs.GIDRoCEv2 && header.Destination.IsMulticast() {
		// A datagram to a group does not say which of the port's addresses to reply from.
		e.useOwnSourceGID(port, &path)
	}
	e.normalizePath(&path)
	*cache = replyPathCache{key: key, path: path}
	return &cache.path
}

// useOwnSourceGID makes a RoCEv2 path start at the endpoint's own address. It changes nothing if
// the destination is of the other IP family, or if the port has no RoCEv2 GID for that address.
func (e *Endpoint) useOwnSourceGID(port *verbs.PortInfo, path *verbs.AHAttr) {
	if path.DestGID.Addr().Is4() != e.local.Addr().Is4() {
		return
	}
	own := verbs.GID(e.local.Addr().As16())
	for _, entry := range port.GIDs {
		if entry.GID == own && entry.Type == verbs.GIDRoCEv2 {
			path.SourceGIDIndex = entry.Index
		}
	}
}

// normalizePath overwrites the fields that vary from packet to packet, so that a peer has one value
// and one address handle.
func (e *Endpoint) normalizePath(path *verbs.AHAttr) {
	path.FlowLabel = 0
	path.StaticRate = 0
	if path.Global {
		path.HopLimit = datagramHopLimit
		path.TrafficClass = e.settings.TOS
		return
	}
	path.DestGID = verbs.GID{}
	path.SourceGIDIndex = 0
	path.HopLimit = 0
	path.TrafficClass = 0
}

// isOverIP reports whether the port's GID with that index is for RoCEv2. It assumes so for a GID
// that the port has gained since it was queried.
func isOverIP(port *verbs.PortInfo, gidIndex uint8) bool {
	for _, entry := range port.GIDs {
		if entry.Index == gidIndex && entry.Type != verbs.GIDRoCEv2 {
			return false
		}
	}
	return true
}
