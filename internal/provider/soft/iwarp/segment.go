package iwarp

import (
	"encoding/binary"
	"hash/crc32"
)

const (
	// MaxFrameSize is the longest FPDU that the length field can describe.
	MaxFrameSize = lengthSize + 0xffff + 3 + crcSize
	// MaxOverhead is the most that framing adds to a payload.
	MaxOverhead = lengthSize + untaggedSize + 3 + crcSize

	lengthSize   = 2
	crcSize      = 4
	taggedSize   = 14
	untaggedSize = 18

	flagTagged   = 0x80
	flagLast     = 0x40
	ddpVersion   = 0x01
	rdmapVersion = 0x40
)

// Opcode is an RDMAP message type.
type Opcode uint8

// The messages of RFC 5040 and RFC 7306.
const (
	OpWrite Opcode = iota
	OpReadRequest
	OpReadResponse
	OpSend
	OpSendInvalidate
	OpSendSolicited
	OpSendSolicitedInvalidate
	OpTerminate
	OpImmediate
	OpImmediateSolicited
	OpAtomicRequest
	OpAtomicResponse
)

// The untagged queues.
const (
	queueSend = iota
	queueRequest
	queueTerminate
	queueAtomicResponse
	queueCount
)

// forms gives each untagged message's queue and, where it is fixed, its size.
var forms = [...]struct{ queue, size uint8 }{
	OpReadRequest:        {queueRequest, readRequestSize},
	OpTerminate:          {queue: queueTerminate},
	OpImmediate:          {queueSend, immediateSize},
	OpImmediateSolicited: {queueSend, immediateSize},
	OpAtomicRequest:      {queueRequest, atomicRequestSize},
	OpAtomicResponse:     {queueAtomicResponse, atomicResponseSize},
}

// Tagged reports whether the message names its place in the receiver's memory.
func (op Opcode) Tagged() bool { return op == OpWrite || op == OpReadResponse }

func (op Opcode) headerSize() int {
	if op.Tagged() {
		return taggedSize
	}
	return untaggedSize
}

// Header is a segment's DDP and RDMAP header.
type Header struct {
	Opcode Opcode
	// Last marks a message's final segment.
	Last bool
	// STag is a tagged segment's key or the one to invalidate, and MSN an untagged one's message number.
	STag, MSN uint32
	// Offset is an address if the segment is tagged, and else counts from the message's start.
	Offset uint64
}

// Append starts an FPDU for a payload of that size. The payload and a trailer must follow.
func (h Header) Append(b []byte, payloadSize int) []byte {
	b = binary.BigEndian.AppendUint16(b, uint16(h.Opcode.headerSize()+payloadSize))
	b = append(b, bit[byte](h.Opcode.Tagged(), flagTagged)|bit[byte](h.Last, flagLast)|ddpVersion, rdmapVersion|byte(h.Opcode))
	b = binary.BigEndian.AppendUint32(b, h.STag)
	if h.Opcode.Tagged() {
		return binary.BigEndian.AppendUint64(b, h.Offset)
	}
	b = binary.BigEndian.AppendUint32(b, uint32(forms[h.Opcode].queue))
	b = binary.BigEndian.AppendUint32(b, h.MSN)
	return binary.BigEndian.AppendUint32(b, uint32(h.Offset))
}

// AppendTrailer ends the FPDU that starts at b[start]. Without crc, the payload need not be in b.
func AppendTrailer(b []byte, start int, crc bool) []byte {
	var zeros [3]byte
	b = append(b, zeros[:-(lengthSize+int(binary.BigEndian.Uint16(b[start:])))&3]...)
	var sum uint32
	if crc {
		sum = checksum(b[start:])
	}
	return binary.LittleEndian.AppendUint32(b, sum)
}

// AppendFrame adds a whole FPDU to b.
func AppendFrame(b []byte, h Header, payload []byte, crc bool) []byte {
	return AppendTrailer(append(h.Append(b, len(payload)), payload...), len(b), crc)
}

func checksum(b []byte) uint32 { return crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)) }

// FrameSize returns the size of the FPDU that starts b, or 0 if b is too short to tell.
func FrameSize(b []byte) int {
	if len(b) < lengthSize {
		return 0
	}
	return (lengthSize+int(binary.BigEndian.Uint16(b))+3)&^3 + crcSize
}

// NextFrame returns the FPDU that starts b, or nil if it is not all there.
func NextFrame(b []byte) []byte {
	if size := FrameSize(b); size > 0 && len(b) >= size {
		return b[:size]
	}
	return nil
}

// Segment is a decoded FPDU. Its payload has the size that its opcode demands.
type Segment struct {
	Header
	Payload []byte
}

// Parse decodes into s a frame that NextFrame returned. Its errors are Faults.
func (s *Segment) Parse(frame []byte, crc bool) error {
	if end := len(frame) - crcSize; crc && checksum(frame[:end]) != binary.LittleEndian.Uint32(frame[end:]) {
		return FaultCRC
	}
	return s.parse(frame[lengthSize:][:binary.BigEndian.Uint16(frame)])
}

// ParseStart decodes into s a frame that stops short within its payload. It returns how much of the
// payload is missing and the size of what follows that, or zeros if start is no such thing.
func (s *Segment) ParseStart(start []byte) (missing, trailer int) {
	if len(start) < lengthSize {
		return 0, 0
	}
	end := lengthSize + int(binary.BigEndian.Uint16(start))
	if len(start) >= end || s.parse(start[lengthSize:]) != nil {
		return 0, 0
	}
	return end - len(start), FrameSize(start) - end
}

func (s *Segment) parse(b []byte) error {
	if len(b) < taggedSize {
		return FaultMalformed
	}
	op, tagged := Opcode(b[1]&0x0f), b[0]&flagTagged != 0
	switch {
	case b[0]&0x03 != ddpVersion && tagged:
		return FaultTaggedVersion
	case b[0]&0x03 != ddpVersion:
		return FaultUntaggedVersion
	case b[1]&0xc0 != rdmapVersion:
		return FaultVersion
	case op > OpAtomicResponse || tagged != op.Tagged():
		return FaultOpcode
	case len(b) < op.headerSize():
		return FaultMalformed
	}
	s.Header, s.Payload = Header{Opcode: op, Last: b[0]&flagLast != 0}, b[op.headerSize():]
	if tagged {
		s.STag, s.Offset = binary.BigEndian.Uint32(b[2:]), binary.BigEndian.Uint64(b[6:])
		return nil
	}
	s.MSN, s.Offset = binary.BigEndian.Uint32(b[10:]), uint64(binary.BigEndian.Uint32(b[14:]))
	form := forms[op]
	if binary.BigEndian.Uint32(b[6:]) != uint32(form.queue) {
		return FaultQueue
	}
	if form.size != 0 && (len(s.Payload) != int(form.size) || !s.Last || s.Offset != 0) {
		return FaultMalformed
	}
	return nil
}
