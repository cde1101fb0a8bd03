// Package datagram encodes and decodes what the soft provider sends over UDP.
// It does no I/O and trusts no input. What it decodes points into the bytes that it was given.
package datagram

import (
	"encoding/binary"
	"errors"
	"net/netip"
)

const (
	// Version is that of every packet here.
	Version = 1
	// HeaderSize is what precedes a datagram's payload.
	HeaderSize = 40
	// GRHSize is the size of what AppendGRH adds.
	GRHSize = 40

	magic = "rl"

	kindData    = 1
	kindRequest = 2
	kindReply   = 3

	flagImmediate = 0x01
)

// ErrMalformed is any packet that is not of the expected kind and version.
var ErrMalformed = errors.New("not a soft datagram of version 1")

// Header starts a UD message.
type Header struct {
	DestQP, SourceQP, QKey uint32
	HasImmediate           bool
	Immediate              uint32
	TrafficClass, HopLimit uint8
	// DestGID is the address or group that the sender named.
	DestGID [16]byte
}

// Append adds h's encoding to b.
func (h *Header) Append(b []byte) []byte {
	var flags byte
	if h.HasImmediate {
		flags = flagImmediate
	}
	b = append(append(b, magic...), Version, kindData, flags, h.TrafficClass, h.HopLimit, 0)
	for _, word := range [...]uint32{h.DestQP, h.SourceQP, h.QKey, h.Immediate} {
		b = binary.BigEndian.AppendUint32(b, word)
	}
	return append(b, h.DestGID[:]...)
}

// Parse decodes packet into h, and returns the payload.
func (h *Header) Parse(packet []byte) ([]byte, error) {
	if len(packet) < HeaderSize || kindOf(packet) != kindData {
		return nil, ErrMalformed
	}
	order := binary.BigEndian
	*h = Header{
		HasImmediate: packet[4]&flagImmediate != 0, TrafficClass: packet[5], HopLimit: packet[6],
		DestQP: order.Uint32(packet[8:]), SourceQP: order.Uint32(packet[12:]), QKey: order.Uint32(packet[16:]),
		Immediate: order.Uint32(packet[20:]), DestGID: [16]byte(packet[24:]),
	}
	if (h.DestQP|h.SourceQP)>>24 != 0 {
		return nil, ErrMalformed
	}
	return packet[HeaderSize:], nil
}

func kindOf(packet []byte) byte {
	if string(packet[:len(magic)]) != magic || packet[2] != Version {
		return 0
	}
	return packet[3]
}

// AppendGRH adds what RoCEv2 puts in front of a received message: an IPv6
// header, or 20 zero bytes and an IPv4 header.
func (h *Header) AppendGRH(b []byte, source netip.Addr, payloadSize int) []byte {
	const udp, ipv4Size, dontFragment = 17, 20, 0x4000
	// RoCEv2's UDP, base transport and datagram headers, and its CRC.
	size := uint16(8 + 12 + 8 + (payloadSize+3)&^3 + 4)
	if h.HasImmediate {
		size += 4
	}
	order, from := binary.BigEndian, source.As16()
	if !source.Is4() || !netip.AddrFrom16(h.DestGID).Is4In6() {
		b = order.AppendUint16(order.AppendUint32(b, 6<<28|uint32(h.TrafficClass)<<20), size)
		return append(append(append(b, udp, h.HopLimit), from[:]...), h.DestGID[:]...)
	}
	var grh [GRHSize]byte
	ip := grh[GRHSize-ipv4Size:]
	ip[0], ip[1], ip[8], ip[9] = 0x45, h.TrafficClass, h.HopLimit, udp
	order.PutUint16(ip[2:], ipv4Size+size)
	order.PutUint16(ip[6:], dontFragment)
	copy(ip[12:], from[12:])
	copy(ip[16:], h.DestGID[12:])
	var sum uint32
	for i := 0; i < ipv4Size; i += 2 {
		sum += uint32(order.Uint16(ip[i:]))
	}
	sum = sum&0xffff + sum>>16
	order.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	return append(b, grh[:]...)
}
