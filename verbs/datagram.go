package verbs

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// UDHeaderSize is the bytes that precede the payload in every UD receive.
const UDHeaderSize = 40

// UDHeader is the network header of a received datagram.
type UDHeader struct {
	// Source and Destination are IP addresses on RoCEv2; see [GID.Addr].
	// Destination tells which group a datagram was sent to.
	Source, Destination GID
	// Type is the framing that the datagram came in. RoCEv1 looks the same as
	// InfiniBand, and is reported as that.
	Type         GIDType
	TrafficClass uint8
	HopLimit     uint8
	FlowLabel    uint32
}

var (
	errShortHeader   = errs.Invalid("parse UD header: it is shorter than 40 bytes")
	errUnknownHeader = errs.Invalid("parse UD header: it is neither a GRH nor an IP header; did the completion have WithGRH?")
)

const (
	ipv4Offset  = 20
	protocolUDP = 17
	defaultHops = 64
)

// ParseUDHeader reads the start of a UD receive buffer whose completion has
// [WithGRH]: an InfiniBand GRH, or RoCEv2's IPv6 or IPv4 header. It allocates nothing.
func ParseUDHeader(received []byte) (UDHeader, error) {
	if len(received) < UDHeaderSize {
		return UDHeader{}, errShortHeader
	}
	// An IPv4 header fills the last 20 bytes and leaves the first undefined, so
	// only its checksum tells it from the addresses of an IPv6 header.
	ipv4 := received[ipv4Offset:UDHeaderSize]
	version6 := received[0]>>4 == 6
	switch {
	case ipv4[0] == 0x45 && (!version6 || checksumHolds(ipv4)):
		return UDHeader{
			Source:      netip.AddrFrom4([4]byte(ipv4[12:])).As16(),
			Destination: netip.AddrFrom4([4]byte(ipv4[16:])).As16(),
			Type:        GIDRoCEv2, TrafficClass: ipv4[1], HopLimit: ipv4[8],
		}, nil
	case !version6:
		return UDHeader{}, errUnknownHeader
	}
	first := binary.BigEndian.Uint32(received)
	header := UDHeader{
		Source: GID(received[8:]), Destination: GID(received[24:]),
		TrafficClass: uint8(first >> 20), FlowLabel: first & 0xFFFFF, HopLimit: received[7],
	}
	if received[6] == protocolUDP {
		header.Type = GIDRoCEv2
	}
	return header, nil
}

func checksumHolds(ipv4 []byte) bool {
	var sum uint32
	for i := 0; i < len(ipv4); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(ipv4[i:]))
	}
	return sum%0xFFFF == 0
}

// ReplyPath returns the path back to the sender of a datagram that arrived on
// this port, also if it was sent to a group. received is the start of its
// receive buffer. Send the reply to the completion's SourceQP. It reads only p,
// and allocates nothing.
func (p *PortInfo) ReplyPath(c Completion, received []byte) (AHAttr, error) {
	if err := c.Err(); err != nil {
		return AHAttr{}, failed("find reply path", err)
	}
	path := AHAttr{Port: p.Number}
	if p.LinkLayer == LinkInfiniBand {
		path.DestLID, path.ServiceLevel, path.SourcePathBits = c.SourceLID, c.ServiceLevel, c.PathBits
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
		header.Type = GIDRoCEv1
	}
	path.Global, path.DestGID, path.HopLimit = true, header.Source, defaultHops
	path.TrafficClass, path.FlowLabel = header.TrafficClass, header.FlowLabel
	if header.Type == GIDRoCEv2 {
		path.TrafficClass &^= 3 // congestion marks belong to the packet, not to the path
	}
	path.SourceGIDIndex, err = p.sourceFor(header.Source, header.Destination, header.Type)
	return path, err
}

// PathTo returns the path from this Ethernet port to an IP address or group, by
// RoCEv2. It reads only p. InfiniBand finds paths through package cmevents.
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
	return AHAttr{Port: p.Number, Global: true, DestGID: to, SourceGIDIndex: index, HopLimit: defaultHops}, err
}

// sourceFor picks the row that holds preferred, or else the one of the peer's
// family and scope that shares the longest prefix with it.
func (p *PortInfo) sourceFor(peer, preferred GID, kind GIDType) (uint8, error) {
	to := peer.Addr()
	index, best := uint8(0), -1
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
			index, best = entry.Index, score
		}
	}
	if best < 0 {
		return 0, errs.Worded(syscall.EADDRNOTAVAIL, "find path to %s: port %d has no %s address of that IP family; "+
			"give its interface one, and query the port again", to, p.Number, kind)
	}
	return index, nil
}
