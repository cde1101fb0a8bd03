// Package datagram encodes and decodes what the soft provider sends over UDP: a UD message behind
// its [Header], and the [Lookup] with which a client finds a server's QP. It does no I/O and trusts
// no input. What it decodes points into the bytes that it was given.
package datagram

import (
	"encoding/binary"
	"errors"
)

const (
	// Version is the version of the format, which every packet states.
	Version = 1
	// HeaderSize is the number of bytes before a message's payload.
	HeaderSize = 40
)

// Every packet starts with the magic, the version and its kind.
const (
	magic = "rl"

	kindUnknown = 0
	kindData    = 1
	kindRequest = 2
	kindReply   = 3
)

const (
	flagImmediate = 0x01
	maxQPNumber   = 1<<24 - 1
)

// ErrMalformed is the error for any packet that is not of the expected kind and version.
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
	b = append(b, magic[0], magic[1], Version, kindData, flags, h.TrafficClass, h.HopLimit, 0)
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
	*h = Header{
		HasImmediate: packet[4]&flagImmediate != 0,
		TrafficClass: packet[5],
		HopLimit:     packet[6],
		DestQP:       binary.BigEndian.Uint32(packet[8:]),
		SourceQP:     binary.BigEndian.Uint32(packet[12:]),
		QKey:         binary.BigEndian.Uint32(packet[16:]),
		Immediate:    binary.BigEndian.Uint32(packet[20:]),
		DestGID:      [16]byte(packet[24:]),
	}
	if h.DestQP > maxQPNumber || h.SourceQP > maxQPNumber {
		return nil, ErrMalformed
	}
	return packet[HeaderSize:], nil
}

// kindOf returns the kind of a packet that has at least four bytes.
func kindOf(packet []byte) byte {
	if string(packet[:len(magic)]) != magic || packet[2] != Version {
		return kindUnknown
	}
	return packet[3]
}
