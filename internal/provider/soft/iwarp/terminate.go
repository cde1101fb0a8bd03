package iwarp

import (
	"encoding/binary"
	"fmt"
)

// Fault is the reason in a Terminate message: a layer and a type of four bits each, and a code.
type Fault uint16 //nolint:errname // Like syscall.Errno, it is a code first.

// The faults that this package or its users raise.
//
//nolint:errname // They are codes on the wire.
const (
	FaultLocal Fault = 0x0000

	FaultSTag   Fault = 0x0100
	FaultBounds Fault = 0x0101
	FaultAccess Fault = 0x0102

	FaultVersion    Fault = 0x0205
	FaultOpcode     Fault = 0x0206
	FaultStream     Fault = 0x0207
	FaultInvalidate Fault = 0x0209
	FaultMalformed  Fault = 0x02ff

	FaultTaggedSTag    Fault = 0x1100
	FaultTaggedBounds  Fault = 0x1101
	FaultTaggedWrap    Fault = 0x1103
	FaultTaggedVersion Fault = 0x1104

	FaultQueue           Fault = 0x1201
	FaultNoBuffer        Fault = 0x1202
	FaultMSN             Fault = 0x1203
	FaultOffset          Fault = 0x1204
	FaultTooLong         Fault = 0x1205
	FaultUntaggedVersion Fault = 0x1206

	FaultCRC Fault = 0x2002
)

// The layers and types of the faults that concern memory: the high byte of a Fault.
const (
	rdmapProtection = 0x01
	ddpTagged       = 0x11
)

// A Terminate's payload starts with the Fault, a byte of flags that say what is quoted after it,
// and a reserved byte.
const (
	terminateHeaderSize = 4

	hasLength  = 0x80
	hasHeader  = 0x40
	hasRequest = 0x20
	// siwFlags is where siw puts those three flags on a little-endian host. It then also swaps the
	// layer and the type.
	siwFlags = 0x07
)

// Protection reports whether f is about a key, bounds or access rights.
func (f Fault) Protection() bool {
	return f.layerAndType() == rdmapProtection || (f.layerAndType() == ddpTagged && f != FaultTaggedVersion)
}

func (f Fault) layerAndType() uint8 { return uint8(f >> 8) }

// Error says what the fault means, and gives its layer, type and code.
func (f Fault) Error() string {
	layer, errorType := f.layerAndType()>>4, f.layerAndType()&0x0f
	return fmt.Sprintf("%s (iWARP error %d/%d/%d)", f.meaning(), layer, errorType, uint8(f))
}

func (f Fault) meaning() string {
	switch f {
	case FaultLocal:
		return "local failure"
	case FaultSTag, FaultTaggedSTag:
		return "invalid remote key"
	case FaultBounds, FaultTaggedBounds, FaultTaggedWrap:
		return "access outside the region"
	case FaultAccess:
		return "the region does not allow this access"
	case FaultVersion, FaultTaggedVersion, FaultUntaggedVersion:
		return "unknown protocol version"
	case FaultOpcode:
		return "unexpected message type"
	case FaultStream:
		return "too many READs and atomics at once, or a misaligned atomic"
	case FaultInvalidate:
		return "keys cannot be invalidated"
	case FaultMalformed:
		return "malformed message"
	case FaultQueue, FaultMSN, FaultOffset:
		return "segment out of sequence"
	case FaultNoBuffer:
		return "no receive was posted for a message"
	case FaultTooLong:
		return "message longer than the receive buffer"
	case FaultCRC:
		return "CRC mismatch"
	}
	return "protocol error"
}

// AppendTerminate adds the payload of an OpTerminate to b. If culprit is a
// frame that parses, its headers are quoted.
func AppendTerminate(b []byte, f Fault, culprit []byte) []byte {
	b = binary.BigEndian.AppendUint16(b, uint16(f))
	var s Segment
	const checkCRC = false
	parses := culprit != nil && s.Parse(culprit, checkCRC) == nil
	// Decoders take the quoted header's form from the fault's type, so the two must agree.
	if !parses || s.Opcode.Tagged() != (f.layerAndType() == ddpTagged) {
		return append(b, 0, 0)
	}
	size := lengthSize + s.Opcode.headerSize()
	flags := byte(hasLength | hasHeader)
	if s.Opcode == OpReadRequest {
		size += readRequestSize
		flags |= hasRequest
	}
	b = append(b, flags, 0)
	return append(b, culprit[:size]...)
}

// Terminate decodes the payload of an OpTerminate.
func (s *Segment) Terminate() Fault {
	b := s.Payload
	if len(b) < terminateHeaderSize {
		return FaultMalformed
	}
	layerAndType := b[0]
	if b[2]&siwFlags != 0 {
		layerAndType = layerAndType<<4 | layerAndType>>4
	}
	return Fault(layerAndType)<<8 | Fault(b[1])
}
