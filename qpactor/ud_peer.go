package qpactor

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/gidtable"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const hopLimit = 64

// Peer is the address of a UD QP, as seen from one local port. It is a plain
// value: keep it, compare it, or key a map with it. An endpoint gives equal
// values for one peer, whether they come from a datagram, a dial or
// [Endpoint.PeerAt]. A [cmevents.UDInfo] converts to one.
type Peer struct {
	// Path leads to the peer's port. On InfiniBand its DestLID, and beyond the subnet its DestGID, tell which.
	Path verbs.AHAttr
	// QPNumber is the number of the peer's QP.
	QPNumber uint32
	// QKey must be the peer's, or it drops the datagram. A datagram's sender is taken to have the receiver's.
	QKey uint32
}

// Addr returns the peer's IP address on RoCEv2, and elsewhere its GID in that
// form. It is the zero value for a peer that is known only by its LID.
func (p Peer) Addr() netip.Addr {
	if !p.Path.Global {
		return netip.Addr{}
	}
	return p.Path.DestGID.Addr()
}

// String gives the address and the QP number.
func (p Peer) String() string {
	if p.QPNumber == verbs.MulticastQP {
		return "group " + p.Path.String()
	}
	return fmt.Sprintf("%s QP %d", p.Path, p.QPNumber)
}

// PeerAt addresses a QP by hand. The peer's [Endpoint.LocalAddr],
// [Endpoint.QPNumber] and [Endpoint.QKey] are the arguments. An InfiniBand link
// has no IP addresses, and gives [errors.ErrUnsupported]: fill in a [Peer] there.
func (e *Endpoint) PeerAt(addr netip.Addr, qp, qkey uint32) (Peer, error) {
	if e.port.table.Load() == nil {
		return Peer{}, &Error{Op: "address a peer", Err: errNoDevice}
	}
	path, err := e.pathTo(addr)
	peer := Peer{path, qp, qkey}
	if err == nil {
		err = e.checkPeer(&peer)
	}
	if err != nil {
		return Peer{}, &Error{Op: "address a peer", Err: err}
	}
	return peer, nil
}

func (e *Endpoint) checkPeer(to *Peer) error {
	switch {
	case to.Path.Port != e.portNumber:
		return errs.Invalid("the Peer is the zero value, or not for port %d; take one from this endpoint", e.portNumber)
	case to.QPNumber < 2 || to.QPNumber > verbs.MulticastQP:
		return errs.Invalid("%d is not the number of a UD QP, which is from 2 to %d", to.QPNumber, verbs.MulticastQP)
	}
	return nil
}

func (e *Endpoint) pathTo(addr netip.Addr) (verbs.AHAttr, error) {
	port := &e.port.table.Load().PortInfo
	path, err := port.PathTo(addr)
	if err == nil {
		e.leaveFromHome(port, &path)
		e.normalize(&path)
	}
	return path, err
}

// leaveFromHome makes a RoCEv2 path start at the endpoint's own address, if it can.
func (e *Endpoint) leaveFromHome(port *verbs.PortInfo, path *verbs.AHAttr) {
	if path.DestGID.Addr().Is4() != e.local.Addr().Is4() {
		return
	}
	home := verbs.GID(e.local.Addr().As16())
	for _, entry := range port.GIDs {
		if entry.GID == home && entry.Type == verbs.GIDRoCEv2 {
			path.SourceGIDIndex = entry.Index
		}
	}
}

// normalize drops what varies from packet to packet, so that a peer has one value and one address handle.
func (e *Endpoint) normalize(path *verbs.AHAttr) {
	path.FlowLabel, path.StaticRate = 0, 0
	if path.Global {
		path.HopLimit, path.TrafficClass = hopLimit, e.settings.TOS
	} else {
		path.DestGID, path.SourceGIDIndex, path.HopLimit, path.TrafficClass = verbs.GID{}, 0, 0, 0
	}
}

// resolvedPeer turns the CM's answer into the value that the peer's datagrams will have.
func (e *Endpoint) resolvedPeer(peer Peer) Peer {
	table, route := e.port.table.Load(), peer.Path
	peer.Path.SourceGIDIndex = table.Lasting(route.SourceGIDIndex)
	if table.LinkLayer == verbs.LinkEthernet {
		// A datagram does not show its priority, so the Peer goes without, and its handle gets it.
		e.port.route.Store(&route)
		peer.Path.ServiceLevel = 0
	}
	if path, err := e.pathTo(peer.Addr()); err == nil && isOverIP(&table.PortInfo, peer.Path.SourceGIDIndex) {
		peer.Path = path
	}
	e.normalize(&peer.Path)
	return peer
}

// isOverIP reports whether a source is RoCEv2's. A row that is newer than the table is taken for that.
func isOverIP(port *verbs.PortInfo, source uint8) bool {
	return !slices.ContainsFunc(port.GIDs, func(entry verbs.GIDEntry) bool { return entry.Index == source && entry.Type != verbs.GIDRoCEv2 })
}

// origin is all that the path back to a datagram's sender depends on.
type origin struct {
	source, destination    verbs.GID
	table                  *gidtable.Table
	lid                    uint16
	serviceLevel, pathBits uint8
	framing                verbs.GIDType
	hasHeader              bool
}

// replyPath is the path back to the latest datagram's sender. The next mostly comes from the same host.
type replyPath struct {
	from origin
	path verbs.AHAttr
}

// pathBackLocked returns the path to a datagram's sender, which is good until the next call.
func (e *Endpoint) pathBackLocked(a *arrival, header *verbs.UDHeader) *verbs.AHAttr {
	latest := &e.port.reply
	from := origin{header.Source, header.Destination, e.port.table.Load(), a.source.lid, a.source.serviceLevel, a.source.pathBits, header.Type, a.hasHeader}
	if from == latest.from {
		return &latest.path
	}
	wc := verbs.Completion{SourceLID: from.lid, ServiceLevel: from.serviceLevel, PathBits: from.pathBits}
	if a.hasHeader {
		wc.Flags = verbs.WithGRH
	}
	port := &from.table.PortInfo
	path, err := port.ReplyPath(wc, headerOf(a.buf))
	if err != nil {
		// The port has gained an address since it was queried. The next datagram asks again.
		path, from = verbs.AHAttr{Port: e.portNumber, Global: true, DestGID: header.Source}, origin{}
		e.refreshPort()
	}
	if header.Type == verbs.GIDRoCEv2 && header.Destination.IsMulticast() {
		e.leaveFromHome(port, &path)
	}
	e.normalize(&path)
	*latest = replyPath{from, path}
	return &latest.path
}
