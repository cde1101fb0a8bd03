package wire

import (
	"encoding/binary"
	"fmt"
)

const (
	// MaxPacked is the most messages in one frame.
	MaxPacked = 256
	// LengthSize is the size of the length that stands in front of each packed message.
	LengthSize = 2
)

// Packed is a sequence of whole messages, each with its length in front of it. In a frame of kind
// Pack, the first length is the last two bytes of the header, so the sequence starts LengthSize
// bytes before the payload.
type Packed []byte

// PutLength starts an entry of a pack, which must have exactly the room for a length and a message.
// It writes the length, and returns the rest of entry for the caller to fill with the message.
func PutLength(entry []byte) (message []byte) {
	binary.BigEndian.PutUint16(entry, uint16(len(entry)-LengthSize))
	return entry[LengthSize:]
}

// Value returns the header's Value for a frame that carries p, which holds count messages.
func (p Packed) Value(count int) uint32 {
	return uint32(count)<<16 | uint32(binary.BigEndian.Uint16(p))
}

// PackedIn returns the messages in a frame that has passed CheckPack, their number, and the sum of
// their lengths. The messages point into frame.
func PackedIn(frame []byte) (messages Packed, count, bytes int) {
	const countAt = 4 // The upper half of the header's Value.
	messages = frame[HeaderSize-LengthSize:]
	count = int(binary.BigEndian.Uint16(frame[countAt:]))
	return messages, count, len(messages) - count*LengthSize
}

// At returns the message whose entry starts at offset, and the offset of the next entry, which is 0
// after the last. The message has no spare capacity, so appending to it cannot overwrite the next.
func (p Packed) At(offset int) (message []byte, next int) {
	start := offset + LengthSize
	end := start + int(p[offset])<<8 + int(p[offset+1])
	if end < len(p) {
		next = end
	}
	return p[start:end:end], next
}

// CheckPack checks that a frame of kind Pack holds exactly the messages that its header counts. It
// returns the length of the longest one.
func CheckPack(frame []byte) (longest uint32, err error) {
	messages, count, _ := PackedIn(frame)
	if count < 2 || count > MaxPacked {
		return 0, fmt.Errorf("a pack claims %d messages, where it may have 2 to %d", count, MaxPacked)
	}
	end := uint(0)
	missing := count
	for ; missing > 0 && end+1 < uint(len(messages)); missing-- {
		size := uint32(messages[end])<<8 | uint32(messages[end+1])
		longest = max(longest, size)
		end += LengthSize + uint(size)
	}
	if missing > 0 || end != uint(len(messages)) {
		return 0, fmt.Errorf("the lengths of a pack's %d messages do not add up to its frame of %d bytes",
			count, len(frame))
	}
	return longest, nil
}
