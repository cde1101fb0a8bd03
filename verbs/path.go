package verbs

import (
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

const (
	// defaultHopLimit is the hop limit of the paths that this file builds.
	defaultHopLimit = 64
	// ecnBits are the bits of a traffic class that carry congestion marks.
	ecnBits = 0b11
)

// ReplyPath returns the path back to the sender of a datagram that arrived on this port, even if
// the datagram was sent to a group. Pass the datagram's completion and the start of its receive
// buffer, and send the reply to the completion's SourceQP. ReplyPath does not query the device, and
// allocates nothing.
func (p *PortInfo) ReplyPath(c Completion, received []byte) (AHAttr, error) {
	if err := c.Err(); err != nil {
		return AHAttr{}, failed("find reply path", err)
	}
	path := AHAttr{Port: p.Number}
	if p.LinkLayer == LinkInfiniBand {
		path.DestLID = c.SourceLID
		path.ServiceLevel = c.ServiceLevel
		path.SourcePathBits = c.PathBits
		if !c.Flags.Has(WithGRH) {
			return path, nil
		}
	} else if !c.Flags.Has(WithGRH) {
		return AHAttr{}, errs.Invalid("find reply path: the completion is not that of a received datagram")
	}
	header, err := ParseUDHeader(received)
	if err != nil {
		return AHAttr{}, err
	}
	if header.Type == GIDInfiniBand && p.LinkLayer == LinkEthernet {
		// RoCEv1 has InfiniBand's header, so only the link layer tells the two apart.
		header.Type = GIDRoCEv1
	}
	path.Global = true
	path.DestGID = header.Source
	path.HopLimit = defaultHopLimit
	path.TrafficClass = header.TrafficClass
	path.FlowLabel = header.FlowLabel
	if header.Type == GIDRoCEv2 {
		path.TrafficClass &^= ecnBits // Congestion marks belong to the packet, not to the path.
	}
	path.SourceGIDIndex, err = p.sourceFor(header.Source, header.Destination, header.Type)
	return path, err
}

// PathTo returns the RoCEv2 path from this Ethernet port to an IP address or a group. It does not
// query the device. On InfiniBand, find paths with package cmevents instead.
func (p *PortInfo) PathTo(addr netip.Addr) (AHAttr, error) {
	switch {
	case !addr.IsValid() || addr.Unmap().IsUnspecified():
		return AHAttr{}, errs.Invalid("find path to %s: that is not the address of a host or group", addr)
	case p.LinkLayer == LinkInfiniBand:
		return AHAttr{}, errs.Worded(syscall.EOPNOTSUPP,
			"find path to %s: an InfiniBand link is addressed by LID; resolve the address with package cmevents", addr)
	}
	to := GID(addr.As16())
	index, err := p.sourceFor(to, to, GIDRoCEv2)
	return AHAttr{Port: p.Number, Global: true, DestGID: to, SourceGIDIndex: index, HopLimit: defaultHopLimit}, err
}

// sourceFor returns the index of the GID from which to send to peer. It considers only the GIDs
// that have the given type and the peer's IP family. In order, it favours:
//
//   - the GID preferred;
//   - a GID with the peer's scope, which is link-local, loopback or neither;
//   - the GID that shares the longest prefix with the peer.
func (p *PortInfo) sourceFor(peer, preferred GID, kind GIDType) (uint8, error) {
	to := peer.Addr()
	var index uint8
	best := -1
	for _, entry := range p.GIDs {
		from := entry.GID.Addr()
		if entry.Type != kind || from.Is4() != to.Is4() {
			continue
		}
		if entry.GID == preferred {
			return entry.Index, nil
		}
		score := 0
		for score < len(peer) && entry.GID[score] == peer[score] {
			score++
		}
		if from.IsLinkLocalUnicast() == to.IsLinkLocalUnicast() && from.IsLoopback() == to.IsLoopback() {
			score += len(peer)
		}
		if score > best {
			index = entry.Index
			best = score
		}
	}
	if best < 0 {
		return 0, errs.Worded(syscall.EADDRNOTAVAIL, "find path to %s: port %d has no %s address of that IP family; "+
			"give its interface one, and query the port again", to, p.Number, kind)
	}
	return index, nil
}
