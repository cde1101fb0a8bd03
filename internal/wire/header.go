package wire

import (
	"encoding/binary"
	"math/bits"
)

const (
	// HeaderSize is the length of the header that starts every managed frame.
	HeaderSize = 8
	// ControlWindow is how many receives each side keeps for control frames.
	ControlWindow = 4
)

// Kind is a frame's type.
type Kind uint8

// The kinds of frame.
const (
	// Begin starts a message, whose whole length is the header's Value.
	Begin Kind = iota + 1
	// More continues a message, at the offset in Value.
	More
	// Control has no payload. Its Value holds Signals.
	Control
	// WritePrefix has no payload. It says that the next WRITE with immediate data is the last slice
	// of a longer WRITE, whose earlier slices had Value bytes.
	WritePrefix
	// Pack carries several whole messages. The upper half of Value is their number, and the lower
	// half is the length of the first.
	Pack
)

// Signals is what a control frame says besides returning credits.
type Signals uint32

// The signals.
const (
	// Ping asks for any frame in reply.
	Ping Signals = 1 << iota
	// End says that no data follows.
	End
	// Leave comes with or after End, and asks the peer to end its own data too.
	Leave
	// EndSeen confirms that everything up to End has arrived.
	EndSeen
	// Moving answers a ping. It says that the sender's READs or WRITEs are making progress, or that
	// its handler is working through a pack.
	Moving

	// KnownSignals is the set of all signals that this code understands.
	KnownSignals = Ping | End | Leave | EndSeen | Moving
)

// Header is the start of every managed frame.
type Header struct {
	Kind Kind
	// ControlCredits and Credits give the peer permission to send that many more control frames
	// and data frames.
	ControlCredits uint8
	Credits        uint16
	// Value has a meaning that depends on Kind.
	Value uint32
}

// Put writes the header to the first HeaderSize bytes of b.
func (h Header) Put(b []byte) {
	word := uint64(h.Kind)<<56 | uint64(h.ControlCredits)<<48 | uint64(h.Credits)<<32 | uint64(h.Value)
	// This is a big-endian store. If it were written as one, the compiler would split it into four
	// stores wherever Kind is a constant.
	binary.LittleEndian.PutUint64(b, bits.ReverseBytes64(word))
}

// ParseHeader reads a frame's header, and reports false if the frame is too short to have one.
func ParseHeader(frame []byte) (Header, bool) {
	if len(frame) < HeaderSize {
		return Header{}, false
	}
	word := binary.BigEndian.Uint64(frame)
	return Header{
		Kind:           Kind(word >> 56),
		ControlCredits: uint8(word >> 48),
		Credits:        uint16(word >> 32),
		Value:          uint32(word),
	}, true
}
