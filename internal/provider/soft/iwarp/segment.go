package iwarp

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
)

// An FPDU is a length, a header, a payload, padding to a multiple of four bytes, and a CRC. The
// length counts only the header and the payload. The CRC is 0 on a connection that does not use
// one.
const (
	// MaxFrameSize is the longest FPDU that the length field can describe.
	MaxFrameSize = lengthSize + 0xffff + maxPadding + crcSize
	// MaxOverhead is the most that framing adds to a payload.
	MaxOverhead = lengthSize + untaggedSize + maxPadding + crcSize

	lengthSize   = 2
	maxPadding   = 3
	crcSize      = 4
	taggedSize   = 14
	untaggedSize = 18
)

// The fields of a header's first byte, which is DDP's, and of its second, which is RDMAP's.
const (
	flagTagged     = 0x80
	flagLast       = 0x40
	ddpVersionMask = 0x03
	ddpVersion     = 0x01

	rdmapVersionMask = 0xc0
	rdmapVersion     = 0x40
	opcodeMask       = 0x0f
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
	// OpRingStep is rdmaloop's extension, for peers that have agreed on ExtensionRings.
	OpRingStep
	// OpReadBlocks and OpWriteBlocks are rdmaloop's too, for peers that have agreed on
	// ExtensionBlocks or later.
	OpReadBlocks
	OpWriteBlocks
)

// The queues of untagged messages. Each queue numbers its messages separately.
const (
	queueSend = iota
	queueRequest
	queueTerminate
	queueAtomicResponse
	queueRingStep
	queueCount
)

// forms gives each untagged message's queue and, where it is fixed, the size of its payload.
var forms = [...]struct{ queue, size uint8 }{
	OpReadRequest:        {queue: queueRequest, size: readRequestSize},
	OpTerminate:          {queue: queueTerminate},
	OpImmediate:          {queue: queueSend, size: immediateSize},
	OpImmediateSolicited: {queue: queueSend, size: immediateSize},
	OpAtomicRequest:      {queue: queueRequest, size: atomicRequestSize},
	OpAtomicResponse:     {queue: queueAtomicResponse, size: atomicResponseSize},
	OpRingStep:           {queue: queueRingStep, size: ringStepSize},
	OpReadBlocks:         {queue: queueRequest},
	OpWriteBlocks:        {queue: queueRequest},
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
	// STag is the key of a tagged segment's memory, or the key that a Send invalidates.
	STag uint32
	// MSN is the number of an untagged segment's message within its queue.
	MSN uint32
	// Offset is an address if the segment is tagged. Otherwise it counts from the message's start.
	Offset uint64
}

// Append starts an FPDU for a payload of that size. The payload and a trailer must follow.
func (h *Header) Append(b []byte, payloadSize int) []byte {
	start := len(b)
	b = slices.Grow(b, lengthSize+untaggedSize)
	to := b[start:][:lengthSize+untaggedSize]
	size := h.Opcode.headerSize()
	binary.BigEndian.PutUint16(to, uint16(size+payloadSize))
	to[2] = bitIf[byte](h.Opcode.Tagged(), flagTagged) | bitIf[byte](h.Last, flagLast) | ddpVersion
	to[3] = rdmapVersion | byte(h.Opcode)
	binary.BigEndian.PutUint32(to[4:], h.STag)
	if h.Opcode.Tagged() {
		binary.BigEndian.PutUint64(to[8:], h.Offset)
	} else {
		binary.BigEndian.PutUint32(to[8:], uint32(forms[h.Opcode].queue))
		binary.BigEndian.PutUint32(to[12:], h.MSN)
		binary.BigEndian.PutUint32(to[16:], uint32(h.Offset))
	}
	return b[:start+lengthSize+size]
}

// AppendTrailer ends the FPDU that starts at b[start], with its padding and CRC. Unless crc is set,
// the payload need not be in b.
func AppendTrailer(b []byte, start int, crc bool) []byte {
	unpadded := lengthSize + int(binary.BigEndian.Uint16(b[start:]))
	for range -unpadded & maxPadding {
		b = append(b, 0)
	}
	var sum uint32
	if crc {
		sum = checksum(b[start:])
	}
	return binary.LittleEndian.AppendUint32(b, sum)
}

// AppendFrame adds a whole FPDU to b.
func AppendFrame(b []byte, h Header, payload []byte, crc bool) []byte {
	start := len(b)
	b = h.Append(b, len(payload))
	b = append(b, payload...)
	return AppendTrailer(b, start, crc)
}

func checksum(b []byte) uint32 { return crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)) }

// FrameSize returns the size of the FPDU that starts b, or 0 if b is too short to tell.
func FrameSize(b []byte) int {
	if len(b) < lengthSize {
		return 0
	}
	unpadded := lengthSize + int(binary.BigEndian.Uint16(b))
	return ((unpadded + maxPadding) &^ maxPadding) + crcSize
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

// Parse decodes into s a frame that NextFrame returned, and checks its CRC if crc is set. Its
// errors are of type [Fault].
func (s *Segment) Parse(frame []byte, crc bool) error {
	end := len(frame) - crcSize
	if crc && checksum(frame[:end]) != binary.LittleEndian.Uint32(frame[end:]) {
		return FaultCRC
	}
	return s.parse(frame[lengthSize:][:binary.BigEndian.Uint16(frame)])
}

// ParseStart decodes into s the start of a frame, which has a whole header and only part of its
// payload. It returns how many bytes of the payload are missing, and how many of padding and CRC
// follow them. It returns zeros if start has less or more than that, or if its header is not valid.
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

// parse decodes a header and the payload behind it.
func (s *Segment) parse(b []byte) error {
	if len(b) < taggedSize {
		return FaultMalformed
	}
	ddpControl, rdmapControl := b[0], b[1]
	op := Opcode(rdmapControl & opcodeMask)
	tagged := ddpControl&flagTagged != 0
	switch {
	case ddpControl&ddpVersionMask != ddpVersion && tagged:
		return FaultTaggedVersion
	case ddpControl&ddpVersionMask != ddpVersion:
		return FaultUntaggedVersion
	case rdmapControl&rdmapVersionMask != rdmapVersion:
		return FaultVersion
	case op > OpWriteBlocks || tagged != op.Tagged():
		return FaultOpcode
	case len(b) < op.headerSize():
		return FaultMalformed
	}
	s.Header = Header{Opcode: op, Last: ddpControl&flagLast != 0}
	s.Payload = b[op.headerSize():]
	if tagged {
		s.STag = binary.BigEndian.Uint32(b[2:])
		s.Offset = binary.BigEndian.Uint64(b[6:])
		return nil
	}
	s.MSN = binary.BigEndian.Uint32(b[10:])
	s.Offset = uint64(binary.BigEndian.Uint32(b[14:]))
	form := forms[op]
	if queue := binary.BigEndian.Uint32(b[6:]); queue != uint32(form.queue) {
		return FaultQueue
	}
	// A message of fixed size must come whole, in one segment.
	if form.size != 0 && (len(s.Payload) != int(form.size) || !s.Last || s.Offset != 0) {
		return FaultMalformed
	}
	return nil
}
