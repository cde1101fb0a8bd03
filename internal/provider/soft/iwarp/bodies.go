package iwarp

import "encoding/binary"

const (
	readRequestSize    = 28
	immediateSize      = 8
	atomicRequestSize  = 52
	atomicResponseSize = 12

	// MaxBodySize is the size of the longest fixed payload.
	MaxBodySize = atomicRequestSize

	// forNextSend is "rl", extension version 1, kind 1.
	forNextSend = 0x726c0101
)

// ReadRequest is the payload of OpReadRequest.
type ReadRequest struct {
	SinkSTag     uint32
	SinkOffset   uint64
	Size         uint32
	SourceSTag   uint32
	SourceOffset uint64
}

// Append adds r's encoding to b.
func (r ReadRequest) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, r.SinkSTag)
	b = binary.BigEndian.AppendUint64(b, r.SinkOffset)
	b = binary.BigEndian.AppendUint32(b, r.Size)
	b = binary.BigEndian.AppendUint32(b, r.SourceSTag)
	return binary.BigEndian.AppendUint64(b, r.SourceOffset)
}

// ReadRequest decodes the payload of an OpReadRequest.
func (s *Segment) ReadRequest() ReadRequest {
	b, order := s.Payload, binary.BigEndian
	return ReadRequest{order.Uint32(b), order.Uint64(b[4:]), order.Uint32(b[12:]), order.Uint32(b[16:]), order.Uint64(b[20:])}
}

// Immediate is the payload of OpImmediate.
type Immediate struct {
	Value uint32
	// ForNextSend is rdmaloop's extension: the value belongs to the Send that
	// follows, and takes no receive of its own. Otherwise it ends a Write.
	ForNextSend bool
}

// Append adds i's encoding to b.
func (i Immediate) Append(b []byte) []byte {
	var kind uint32
	if i.ForNextSend {
		kind = forNextSend
	}
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, i.Value), kind)
}

// Immediate decodes the payload of an OpImmediate.
func (s *Segment) Immediate() Immediate {
	return Immediate{binary.BigEndian.Uint32(s.Payload), binary.BigEndian.Uint32(s.Payload[4:]) == forNextSend}
}

// AtomicOp is the operation of an atomic request.
type AtomicOp uint32

// The operations of RFC 7306.
const (
	FetchAdd    AtomicOp = 0
	CompareSwap AtomicOp = 2
)

// AtomicRequest is the payload of OpAtomicRequest.
type AtomicRequest struct {
	Op       AtomicOp
	ID, STag uint32
	Offset   uint64
	// Data is added or swapped in. DataMask marks the bits to swap or, in an
	// addition, the top bit of each field, out of which nothing carries.
	Data, DataMask       uint64
	Compare, CompareMask uint64
}

// Append adds r's encoding to b.
func (r AtomicRequest) Append(b []byte) []byte {
	for _, word := range [...]uint32{uint32(r.Op), r.ID, r.STag} {
		b = binary.BigEndian.AppendUint32(b, word)
	}
	for _, word := range [...]uint64{r.Offset, r.Data, r.DataMask, r.Compare, r.CompareMask} {
		b = binary.BigEndian.AppendUint64(b, word)
	}
	return b
}

// Apply returns what r makes of a word that holds old.
func (r AtomicRequest) Apply(old uint64) uint64 {
	switch {
	case r.Op == FetchAdd:
		return (old&^r.DataMask + r.Data&^r.DataMask) ^ (old^r.Data)&r.DataMask
	case (old^r.Compare)&r.CompareMask == 0:
		return old&^r.DataMask | r.Data&r.DataMask
	}
	return old
}

// AtomicRequest decodes the payload of an OpAtomicRequest.
func (s *Segment) AtomicRequest() AtomicRequest {
	b, order := s.Payload, binary.BigEndian
	return AtomicRequest{
		AtomicOp(order.Uint32(b) & 0x0f), order.Uint32(b[4:]), order.Uint32(b[8:]), order.Uint64(b[12:]),
		order.Uint64(b[20:]), order.Uint64(b[28:]), order.Uint64(b[36:]), order.Uint64(b[44:]),
	}
}

// AtomicResponse is the payload of OpAtomicResponse.
type AtomicResponse struct {
	ID       uint32
	Original uint64
}

// Append adds r's encoding to b.
func (r AtomicResponse) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(b, r.ID), r.Original)
}

// AtomicResponse decodes the payload of an OpAtomicResponse.
func (s *Segment) AtomicResponse() AtomicResponse {
	return AtomicResponse{binary.BigEndian.Uint32(s.Payload), binary.BigEndian.Uint64(s.Payload[4:])}
}
