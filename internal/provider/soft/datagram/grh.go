package datagram

import (
	"encoding/binary"
	"net/netip"
)

// GRHSize is the size of the global route header that precedes each received message.
const GRHSize = 40

// The sizes of what a RoCEv2 packet has around its payload.
const (
	ipv4HeaderSize          = 20
	udpHeaderSize           = 8
	baseTransportHeaderSize = 12
	datagramHeaderSize      = 8
	immediateSize           = 4
	crcSize                 = 4
)

const (
	protocolUDP = 17
	// ipv4VersionAndLength is version 4, and a header of five words.
	ipv4VersionAndLength = 0x45
	ipv4DontFragment     = 0x4000
)

// AppendGRH adds to b what RoCEv2 would put in front of this message when it is received: an IPv6
// header, or 20 zero bytes and an IPv4 header.
func (h *Header) AppendGRH(b []byte, source netip.Addr, payloadSize int) []byte {
	paddedPayload := (payloadSize + 3) &^ 3
	udpSize := uint16(udpHeaderSize + baseTransportHeaderSize + datagramHeaderSize + paddedPayload + crcSize)
	if h.HasImmediate {
		udpSize += immediateSize
	}
	from := source.As16()
	if !source.Is4() || !netip.AddrFrom16(h.DestGID).Is4In6() {
		// The first word has the version, the traffic class, and a flow label of 0.
		b = binary.BigEndian.AppendUint32(b, 6<<28|uint32(h.TrafficClass)<<20)
		b = binary.BigEndian.AppendUint16(b, udpSize)
		b = append(b, protocolUDP, h.HopLimit)
		b = append(b, from[:]...)
		return append(b, h.DestGID[:]...)
	}
	var grh [GRHSize]byte
	ip := grh[GRHSize-ipv4HeaderSize:]
	ip[0] = ipv4VersionAndLength
	ip[1] = h.TrafficClass
	binary.BigEndian.PutUint16(ip[2:], ipv4HeaderSize+udpSize)
	binary.BigEndian.PutUint16(ip[6:], ipv4DontFragment)
	ip[8] = h.HopLimit
	ip[9] = protocolUDP
	// An IPv4 address is the last four bytes of its mapped form.
	copy(ip[12:], from[12:])
	copy(ip[16:], h.DestGID[12:])
	binary.BigEndian.PutUint16(ip[10:], ipv4Checksum(ip))
	return append(b, grh[:]...)
}

// ipv4Checksum returns the complement of the ones' complement sum of header's 16-bit words.
func ipv4Checksum(header []byte) uint16 {
	var sum uint32
	for i := 0; i < ipv4HeaderSize; i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	sum = (sum & 0xffff) + (sum >> 16)
	return ^uint16(sum + (sum >> 16))
}
