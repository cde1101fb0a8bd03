package wire

import (
	"encoding/binary"
	"fmt"
)

const (
	// MaxPacked is the most messages in one frame.
	MaxPacked = 256
	// LengthSize is what a packed message's length takes in front of it. The first one's lies in the header.
	LengthSize = 2
)

// Packed is whole messages, each behind its length. In a frame of kind Pack it begins LengthSize bytes before the payload.
type Packed []byte

// PutLength writes a message's length to the start of entry, which has just the room for both. It returns the message's bytes to be filled in.
func PutLength(entry []byte) (message []byte) {
	binary.BigEndian.PutUint16(entry, uint16(len(entry)-LengthSize))
	return entry[LengthSize:]
}

// Value returns the Value in the header of a pack of these messages, which are count in number.
func (p Packed) Value(count int) uint32 {
	return uint32(count)<<16 | uint32(binary.BigEndian.Uint16(p))
}

// PackedIn returns the messages of a frame that has passed CheckPack, their number, and the sum of their lengths.
func PackedIn(frame []byte) (messages Packed, count, bytes int) {
	messages, count = frame[HeaderSize-LengthSize:], int(binary.BigEndian.Uint16(frame[4:]))
	return messages, count, len(messages) - count*LengthSize
}

// At returns the message whose length lies at offset, with no spare capacity, and the offset of the next, or 0 after the last.
func (p Packed) At(offset int) (message []byte, next int) {
	start := offset + LengthSize
	end := start + int(p[offset])<<8 + int(p[offset+1])
	if end < len(p) {
		next = end
	}
	return p[start:end:end], next
}

// CheckPack checks that a frame of kind Pack holds just the messages that its header counts, and returns the length of the longest.
func CheckPack(frame []byte) (longest uint32, err error) {
	messages, count, _ := PackedIn(frame)
	if count < 2 || count > MaxPacked {
		return 0, fmt.Errorf("a pack claims %d messages, where it may have 2 to %d", count, MaxPacked)
	}
	end, missing := uint(0), count
	for ; missing > 0 && end+1 < uint(len(messages)); missing-- {
		size := uint32(messages[end])<<8 | uint32(messages[end+1])
		longest = max(longest, size)
		end += LengthSize + uint(size)
	}
	if missing > 0 || end != uint(len(messages)) {
		return 0, fmt.Errorf("the lengths of a pack's %d messages do not add up to its frame of %d bytes", count, len(frame))
	}
	return longest, nil
}
