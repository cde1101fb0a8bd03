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
	// More continues one, at the offset in Value.
	More
	// Control has no payload, and Signals in Value.
	Control
	// WritePrefix has no payload, and says that the next WRITE with
	// immediate data is the last slice of one whose earlier slices had Value bytes.
	WritePrefix
	// Pack carries several whole messages. Value has their number in its upper half, and the first one's length in its lower.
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
	// Leave comes with or after End, and asks the peer to end too.
	Leave
	// EndSeen confirms that everything up to End has arrived.
	EndSeen
	// Moving answers a ping with the news that the sender's READs or WRITEs are making progress, or its handler is within a pack.
	Moving

	// KnownSignals is all of them.
	KnownSignals = Ping | End | Leave | EndSeen | Moving
)

// Header starts a frame.
type Header struct {
	Kind Kind
	// ControlCredits and Credits return receives for control and for data frames.
	ControlCredits uint8
	Credits        uint16
	Value          uint32
}

// Put writes the header to the start of b.
func (h Header) Put(b []byte) {
	word := uint64(h.Kind)<<56 | uint64(h.ControlCredits)<<48 | uint64(h.Credits)<<32 | uint64(h.Value)
	// For a constant kind, the compiler would split a big-endian store in four.
	binary.LittleEndian.PutUint64(b, bits.ReverseBytes64(word))
}

// ParseHeader reads a frame's header, and reports false if the frame is too short to have one.
func ParseHeader(frame []byte) (Header, bool) {
	if len(frame) < HeaderSize {
		return Header{}, false
	}
	word := binary.BigEndian.Uint64(frame)
	return Header{Kind(word >> 56), uint8(word >> 48), uint16(word >> 32), uint32(word)}, true
}
