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

const (
	hasLength  = 0x80
	hasHeader  = 0x40
	hasRequest = 0x20
	// siwFlags is where siw puts those three on a little-endian host. It swaps layer and type too.
	siwFlags = 0x07
)

// Protection reports whether f is about a key, bounds or access rights.
func (f Fault) Protection() bool { return f>>8 == 0x01 || f>>8 == 0x11 && f != FaultTaggedVersion }

func (f Fault) Error() string {
	return fmt.Sprintf("%s (iWARP error %d/%d/%d)", f.meaning(), uint8(f>>12), uint8(f>>8&0x0f), uint8(f))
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
	// Decoders take the quoted header's form from the fault's type, so the two must agree.
	if culprit == nil || s.Parse(culprit, false) != nil || s.Opcode.Tagged() != (f>>8 == 0x11) {
		return append(b, 0, 0)
	}
	size, flags := lengthSize+s.Opcode.headerSize(), byte(hasLength|hasHeader)
	if s.Opcode == OpReadRequest {
		size, flags = size+readRequestSize, flags|hasRequest
	}
	return append(append(b, flags, 0), culprit[:size]...)
}

// Terminate decodes the payload of an OpTerminate.
func (s *Segment) Terminate() Fault {
	b := s.Payload
	if len(b) < 4 {
		return FaultMalformed
	}
	kind := b[0]
	if b[2]&siwFlags != 0 {
		kind = kind<<4 | kind>>4
	}
	return Fault(kind)<<8 | Fault(b[1])
}
