// Package wire encodes the managed protocol and region descriptors.
// docs/wire-formats.md describes them. Integers are big-endian.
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
	// OldestVersion is the oldest that is still spoken.
	OldestVersion = 1
	// MaxUserData is how much of the CM's private data is left to the user.
	MaxUserData = 32
	// MinFrameSize is the smallest receive buffer that a peer may announce.
	MinFrameSize = 64
	// MaxWindow is the most credits that a peer may announce.
	MaxWindow = 1<<16 - 1

	helloMagic = "RDLH"
	helloSize  = 20
	// sizedHelloSize is that of a hello with a packet size.
	sizedHelloSize = 22
	refusalMagic   = "RDLR"
	refusalSize    = 7
	// maxRefusalData fits InfiniBand's 148 bytes of private data in a reject.
	maxRefusalData = 148 - refusalSize
)

// ErrNoHello means that private data does not start with a hello.
var ErrNoHello = errors.New("no hello")

// Features is a set of additions to the protocol. One is used only if both ends have it.
type Features uint16

const (
	// LongTransfers adds the frame WritePrefix and the signal Moving. Every peer must have it.
	LongTransfers Features = 1 << iota
	// PacketSizes lets an acceptance name the largest packet that its port takes. Both ends then keep to it.
	PacketSizes
	// Turns makes a large message wait, after its start, until the receiver has room for it. A control frame's upper 24 bits say how far the sender may go.
	Turns
	// Packing adds the frame Pack.
	Packing

	// KnownFeatures is all that this code has.
	KnownFeatures = LongTransfers | PacketSizes | Turns | Packing
)

// Hello opens a managed connection, in each direction. In a reply the range is
// the one version chosen, and the features are those that both ends have.
type Hello struct {
	Oldest, Newest uint8
	Features       Features
	// Window is how many data frames the sender of the hello will take at first.
	Window uint16
	// FrameSize and MaxMessage are the largest frame payload and message that it takes.
	FrameSize, MaxMessage uint32
	// PacketSize is an MTU of InfiniBand, or 0 for no limit. It needs the feature PacketSizes.
	PacketSize uint16
	UserData   []byte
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
		b[6] = sizedHelloSize
	}
	return append(b, h.UserData...)
}

// ParseHello reads a hello, ignoring padding and the fields of later versions.
func ParseHello(b []byte) (Hello, error) {
	if !bytes.HasPrefix(b, []byte(helloMagic)) {
		return Hello{}, ErrNoHello
	}
	if len(b) < helloSize {
		return Hello{}, fmt.Errorf("hello of %d bytes, below the %d it needs", len(b), helloSize)
	}
	start, length := int(b[6]), int(b[7])
	if start < helloSize || length > MaxUserData || start+length > len(b) {
		return Hello{}, fmt.Errorf("hello of %d bytes claims %d bytes of user data at offset %d", len(b), length, start)
	}
	h := Hello{
		Oldest: b[4], Newest: b[5],
		Features:   Features(binary.BigEndian.Uint16(b[8:])),
		Window:     binary.BigEndian.Uint16(b[10:]),
		FrameSize:  binary.BigEndian.Uint32(b[12:]),
		MaxMessage: binary.BigEndian.Uint32(b[16:]),
		UserData:   b[start : start+length : start+length],
	}
	if h.Oldest > h.Newest || h.Window == 0 || h.FrameSize < MinFrameSize {
		return Hello{}, fmt.Errorf("hello with versions %d to %d, a window of %d and frames of %d bytes",
			h.Oldest, h.Newest, h.Window, h.FrameSize)
	}
	if h.Features&PacketSizes != 0 && start >= sizedHelloSize {
		h.PacketSize = binary.BigEndian.Uint16(b[helloSize:])
	}
	if !slices.Contains([]uint16{0, 256, 512, 1024, 2048, 4096}, h.PacketSize) {
		return Hello{}, fmt.Errorf("hello with packets of %d bytes", h.PacketSize)
	}
	return h, nil
}

// Agree returns the newest version that both the hello's sender and this code speak.
func (h Hello) Agree() (uint8, error) {
	version := min(h.Newest, Version)
	if version < max(h.Oldest, OldestVersion) {
		return 0, fmt.Errorf("versions %d to %d of the managed protocol were offered to one that speaks %d to %d; upgrade the older side",
			h.Oldest, h.Newest, OldestVersion, Version)
	}
	return version, nil
}

// Reason is why a managed listener refused a request.
type Reason uint8

// The reasons.
const (
	ByApplication Reason = iota + 1
	NotManaged
	BadHello
	Overloaded
	ShuttingDown
)

// Refusal is the private data of a managed listener's reject. Data is the
// application's, or for any other reason an explanation in English.
type Refusal struct {
	Reason Reason
	Data   []byte
}

// Encode returns the refusal's bytes, with Data cut to what fits.
func (r Refusal) Encode() []byte {
	data := r.Data[:min(len(r.Data), maxRefusalData)]
	return append(append([]byte(refusalMagic), 1, uint8(r.Reason), uint8(len(data))), data...)
}

// ParseRefusal reads a refusal, and reports false for anything else.
func ParseRefusal(b []byte) (Refusal, bool) {
	if len(b) < refusalSize || !bytes.HasPrefix(b, []byte(refusalMagic)) || refusalSize+int(b[6]) > len(b) {
		return Refusal{}, false
	}
	return Refusal{Reason(b[5]), b[refusalSize:][:b[6]:b[6]]}, true
}
