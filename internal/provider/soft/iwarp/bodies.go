package iwarp

import "encoding/binary"

const (
	readRequestSize    = 28
	immediateSize      = 8
	atomicRequestSize  = 52
	atomicResponseSize = 12

	// MaxBodySize is the size of the longest fixed payload.
	MaxBodySize = atomicRequestSize

	// forNextSend marks immediate data that belongs to a Send. Its bytes are "rl", extension
	// version 1 and kind 1.
	forNextSend = 0x726c0101
	// atomicOpMask covers the bits of an atomic request's first word that are not reserved.
	atomicOpMask = 0x0f
)

// ReadRequest is the payload of OpReadRequest. The source is the memory that is read, and the sink
// is where the response is to go.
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
	b := s.Payload
	return ReadRequest{
		SinkSTag:     binary.BigEndian.Uint32(b),
		SinkOffset:   binary.BigEndian.Uint64(b[4:]),
		Size:         binary.BigEndian.Uint32(b[12:]),
		SourceSTag:   binary.BigEndian.Uint32(b[16:]),
		SourceOffset: binary.BigEndian.Uint64(b[20:]),
	}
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
	b = binary.BigEndian.AppendUint32(b, i.Value)
	return binary.BigEndian.AppendUint32(b, kind)
}

// Immediate decodes the payload of an OpImmediate.
func (s *Segment) Immediate() Immediate {
	return Immediate{
		Value:       binary.BigEndian.Uint32(s.Payload),
		ForNextSend: binary.BigEndian.Uint32(s.Payload[4:]) == forNextSend,
	}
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
	// Data is what is added or swapped in. In a swap, DataMask marks the bits to swap. In an
	// addition it divides the word into fields: it marks the top bit of each, out of which nothing
	// carries.
	Data, DataMask uint64
	// A swap happens only if the word equals Compare in the bits of CompareMask.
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

// Apply returns the value that r leaves in a word that held old.
func (r AtomicRequest) Apply(old uint64) uint64 {
	switch {
	case r.Op == FetchAdd:
		// The marked bits are left out of the sum, and are then added with no carry.
		sum := (old &^ r.DataMask) + (r.Data &^ r.DataMask)
		return sum ^ ((old ^ r.Data) & r.DataMask)
	case (old^r.Compare)&r.CompareMask == 0:
		return (old &^ r.DataMask) | (r.Data & r.DataMask)
	}
	return old
}

// AtomicRequest decodes the payload of an OpAtomicRequest.
func (s *Segment) AtomicRequest() AtomicRequest {
	b := s.Payload
	return AtomicRequest{
		Op:          AtomicOp(binary.BigEndian.Uint32(b) & atomicOpMask),
		ID:          binary.BigEndian.Uint32(b[4:]),
		STag:        binary.BigEndian.Uint32(b[8:]),
		Offset:      binary.BigEndian.Uint64(b[12:]),
		Data:        binary.BigEndian.Uint64(b[20:]),
		DataMask:    binary.BigEndian.Uint64(b[28:]),
		Compare:     binary.BigEndian.Uint64(b[36:]),
		CompareMask: binary.BigEndian.Uint64(b[44:]),
	}
}

// AtomicResponse is the payload of OpAtomicResponse.
type AtomicResponse struct {
	ID       uint32
	Original uint64
}

// Append adds r's encoding to b.
func (r AtomicResponse) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, r.ID)
	return binary.BigEndian.AppendUint64(b, r.Original)
}

// AtomicResponse decodes the payload of an OpAtomicResponse.
func (s *Segment) AtomicResponse() AtomicResponse {
	return AtomicResponse{ID: binary.BigEndian.Uint32(s.Payload), Original: binary.BigEndian.Uint64(s.Payload[4:])}
}
