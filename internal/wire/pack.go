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

// Packer lays out the payload of a frame that whole messages share. The zero value has no room.
type Packer struct {
	// payload's capacity is the most that the frame may carry.
	payload      []byte
	first, count uint16
}

// NewPacker starts with the one message in payload, and adds others in its spare capacity, which must be under 64 KiB.
func NewPacker(payload []byte) Packer { return Packer{payload, uint16(len(payload)), 1} }

// Fits reports whether a message of size bytes can be added.
func (p *Packer) Fits(size int) bool {
	return LengthSize+size <= cap(p.payload)-len(p.payload) && p.count < MaxPacked
}

// Add adds a message of a size that Fits, and returns its bytes to be filled in.
func (p *Packer) Add(size int) []byte {
	start := len(p.payload)
	p.payload = p.payload[:start+LengthSize+size]
	p.count++
	entry := p.payload[start:]
	binary.BigEndian.PutUint16(entry, uint16(size))
	return entry[LengthSize:]
}

// Payload returns what follows the frame's header.
func (p *Packer) Payload() []byte { return p.payload }

// Count returns the number of messages.
func (p *Packer) Count() int { return int(p.count) }

// Describe sets the kind and the value in the frame's header, and leaves the credits as they are.
func (p *Packer) Describe(header []byte) {
	kind, value := Begin, uint32(p.first)
	if p.count > 1 {
		kind, value = Pack, uint32(p.count)<<16|value
	}
	header[0] = byte(kind)
	binary.BigEndian.PutUint32(header[4:], value)
}

// Packed is messages of a frame of kind Pack, each behind its length.
type Packed []byte

// PackedIn returns the messages of a frame that has passed CheckPack, their number, and the sum of their lengths.
func PackedIn(frame []byte) (messages Packed, count, bytes int) {
	messages, count = frame[HeaderSize-LengthSize:], int(binary.BigEndian.Uint16(frame[4:]))
	return messages, count, len(messages) - count*LengthSize
}

// Next returns the first message, which has no spare capacity, and those after it.
func (p Packed) Next() (message []byte, rest Packed) {
	end := LengthSize + int(binary.BigEndian.Uint16(p))
	return p[LengthSize:end:end], p[end:]
}

// CheckPack checks that a frame of kind Pack holds just the messages that its header counts, and returns the length of the longest.
func CheckPack(frame []byte) (longest uint32, err error) {
	messages, count, _ := PackedIn(frame)
	if count < 2 || count > MaxPacked {
		return 0, fmt.Errorf("a pack claims %d messages, where it may have 2 to %d", count, MaxPacked)
	}
	end, missing := 0, count
	for ; missing > 0 && end < len(messages)-1; missing-- {
		size := uint32(messages[end])<<8 | uint32(messages[end+1])
		longest = max(longest, size)
		end += LengthSize + int(size)
	}
	if missing > 0 || end != len(messages) {
		return 0, fmt.Errorf("the lengths of a pack's %d messages do not add up to its frame of %d bytes", count, len(frame))
	}
	return longest, nil
}
