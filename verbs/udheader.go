package verbs

import (
	"encoding/binary"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// UDHeaderSize is the number of bytes that precede the payload in every UD receive.
const UDHeaderSize = 40

// UDHeader is the network header of a received datagram.
type UDHeader struct {
	// Source and Destination are IP addresses on RoCEv2; see [GID.Addr].
	// Destination tells which group a datagram was sent to.
	Source, Destination GID
	// Type is the framing that the datagram came in. RoCEv1 has the same header as InfiniBand, and
	// is reported as GIDInfiniBand.
	Type         GIDType
	TrafficClass uint8
	HopLimit     uint8
	FlowLabel    uint32
}

var (
	errShortHeader   = errs.Invalid("parse UD header: it is shorter than 40 bytes")
	errUnknownHeader = errs.Invalid("parse UD header: it is neither a GRH nor an IP header; " +
		"did the completion have WithGRH?")
)

const (
	// ipv4Offset is where an IPv4 header starts within the UD header.
	ipv4Offset = 20
	// ipv4FirstByte says version 4, and a header of five words.
	ipv4FirstByte = 0x45
	flowLabelMask = 1<<20 - 1
	protocolUDP   = 17
)

// ParseUDHeader reads the header at the start of a UD receive buffer whose completion has
// [WithGRH]. The header is an InfiniBand GRH, or the IPv6 or IPv4 header of RoCEv2. ParseUDHeader
// allocates nothing.
func ParseUDHeader(received []byte) (UDHeader, error) {
	if len(received) < UDHeaderSize {
		return UDHeader{}, errShortHeader
	}
	// An IPv4 header fills the last 20 bytes and leaves the first 20 undefined. If the bytes could
	// be either version, only the checksum tells an IPv4 header from the addresses in an IPv6 one.
	ipv4 := received[ipv4Offset:UDHeaderSize]
	maybeIPv4 := ipv4[0] == ipv4FirstByte
	maybeIPv6 := received[0]>>4 == 6
	switch {
	case maybeIPv4 && (!maybeIPv6 || checksumIsValid(ipv4)):
		return UDHeader{
			Source:       netip.AddrFrom4([4]byte(ipv4[12:])).As16(),
			Destination:  netip.AddrFrom4([4]byte(ipv4[16:])).As16(),
			Type:         GIDRoCEv2,
			TrafficClass: ipv4[1],
			HopLimit:     ipv4[8],
		}, nil
	case !maybeIPv6:
		return UDHeader{}, errUnknownHeader
	}
	// A GRH has the layout of an IPv6 header.
	firstWord := binary.BigEndian.Uint32(received)
	header := UDHeader{
		Source:       GID(received[8:]),
		Destination:  GID(received[24:]),
		TrafficClass: uint8(firstWord >> 20),
		FlowLabel:    firstWord & flowLabelMask,
		HopLimit:     received[7],
	}
	if nextHeader := received[6]; nextHeader == protocolUDP {
		header.Type = GIDRoCEv2
	}
	return header, nil
}

func checksumIsValid(ipv4 []byte) bool {
	var sum uint32
	for i := 0; i < len(ipv4); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(ipv4[i:]))
	}
	return sum%0xFFFF == 0
}
