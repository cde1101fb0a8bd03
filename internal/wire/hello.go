package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

const (
	// Version is the newest version of the managed protocol.
	Version = 1
	// OldestVersion is the oldest version that this code still speaks.
	OldestVersion = 1
	// MaxUserData is how much of the CM's private data is left to the user.
	MaxUserData = 32
	// MinFrameSize is the smallest receive buffer that a peer may announce.
	MinFrameSize = 64
	// MaxWindow is the most credits that a peer may announce.
	MaxWindow = 1<<16 - 1
)

const (
	helloMagic = "RDLH"
	// helloSize is the length of the fields that every hello has. PacketSize may follow them.
	helloSize               = 20
	helloSizeWithPacketSize = 22
	// userDataOffsetAt is the index of the byte that says where the user data starts. Later
	// versions can therefore add fields in front of the user data.
	userDataOffsetAt = 6
)

// validPacketSizes is the MTUs of InfiniBand, and 0 for no limit.
var validPacketSizes = []uint16{0, 256, 512, 1024, 2048, 4096}

// ErrNoHello means that private data does not start with a hello.
var ErrNoHello = errors.New("no hello")

// Features is a set of additions to the protocol. Each is used only if both ends have it.
type Features uint16

const (
	// LongTransfers adds the frame WritePrefix and the signal Moving. Every peer must have it.
	LongTransfers Features = 1 << iota
	// PacketSizes lets the accepting side name the largest packet that its port takes. Both ends
	// then keep to that size.
	PacketSizes
	// Turns makes the sender of a large message wait, after the start of it, until the receiver has
	// room for the rest. The upper 24 bits of a control frame's Value say how far it may go.
	Turns
	// Packing adds the frame Pack.
	Packing

	// KnownFeatures is the set of all features that this code implements.
	KnownFeatures = LongTransfers | PacketSizes | Turns | Packing
)

// Hello is the private data with which each side opens a managed connection.
type Hello struct {
	// Oldest and Newest are the range of versions that the hello's sender speaks. In a reply both
	// are the version that was chosen.
	Oldest, Newest uint8
	// Features is what the sender has. In a reply it is what both ends have.
	Features Features
	// Window is how many data frames the sender will take at first.
	Window uint16
	// FrameSize and MaxMessage are the largest frame payload and message that the sender takes.
	FrameSize, MaxMessage uint32
	// PacketSize is an MTU of InfiniBand, or 0 for no limit. It needs the feature PacketSizes.
	PacketSize uint16
	// UserData is the application's own, and has at most MaxUserData bytes.
	UserData []byte
}

// Encode returns the hello's bytes.
func (h Hello) Encode() []byte {
	b := append([]byte(helloMagic), h.Oldest, h.Newest, helloSize, uint8(len(h.UserData)))
	b = binary.BigEndian.AppendUint16(b, uint16(h.Features))
	b = binary.BigEndian.AppendUint16(b, h.Window)
	b = binary.BigEndian.AppendUint32(b, h.FrameSize)
	b = binary.BigEndian.AppendUint32(b, h.MaxMessage)
	if h.PacketSize != 0 {
		b = binary.BigEndian.AppendUint16(b, h.PacketSize)
		b[userDataOffsetAt] = helloSizeWithPacketSize
	}
	return append(b, h.UserData...)
}

// ParseHello decodes a hello, and ignores padding and the fields of later versions. The result's
// UserData points into b.
func ParseHello(b []byte) (Hello, error) {
	if !bytes.HasPrefix(b, []byte(helloMagic)) {
		return Hello{}, ErrNoHello
	}
	if len(b) < helloSize {
		return Hello{}, fmt.Errorf("hello of %d bytes, below the %d it needs", len(b), helloSize)
	}
	dataStart := int(b[userDataOffsetAt])
	dataLength := int(b[userDataOffsetAt+1])
	dataEnd := dataStart + dataLength
	if dataStart < helloSize || dataLength > MaxUserData || dataEnd > len(b) {
		return Hello{}, fmt.Errorf("hello of %d bytes claims %d bytes of user data at offset %d",
			len(b), dataLength, dataStart)
	}
	h := Hello{
		Oldest:     b[4],
		Newest:     b[5],
		Features:   Features(binary.BigEndian.Uint16(b[8:])),
		Window:     binary.BigEndian.Uint16(b[10:]),
		FrameSize:  binary.BigEndian.Uint32(b[12:]),
		MaxMessage: binary.BigEndian.Uint32(b[16:]),
		UserData:   b[dataStart:dataEnd:dataEnd],
	}
	if h.Oldest > h.Newest || h.Window == 0 || h.FrameSize < MinFrameSize {
		return Hello{}, fmt.Errorf("hello with versions %d to %d, a window of %d and frames of %d bytes",
			h.Oldest, h.Newest, h.Window, h.FrameSize)
	}
	if h.Features&PacketSizes != 0 && dataStart >= helloSizeWithPacketSize {
		h.PacketSize = binary.BigEndian.Uint16(b[helloSize:])
	}
	if !slices.Contains(validPacketSizes, h.PacketSize) {
		return Hello{}, fmt.Errorf("hello with packets of %d bytes", h.PacketSize)
	}
	return h, nil
}

// Agree returns the newest version that both the hello's sender and this code speak.
func (h Hello) Agree() (uint8, error) {
	version := min(h.Newest, Version)
	if version < max(h.Oldest, OldestVersion) {
		return 0, fmt.Errorf("versions %d to %d of the managed protocol were offered to one that speaks "+
			"%d to %d; upgrade the older side",
			h.Oldest, h.Newest, OldestVersion, Version)
	}
	return version, nil
}
