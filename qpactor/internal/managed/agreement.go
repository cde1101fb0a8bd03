package managed

import (
	"errors"
	"math"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// Limits is what one side of a connection can take.
type Limits struct {
	// Window is how many data frames the other side may send ahead.
	Window int
	// FrameSize is the largest payload of one frame, and MaxMessage is the longest message.
	FrameSize  int
	MaxMessage int
	// LargestCopy keeps a peer that asks for huge frames from making this side pin much memory.
	// This side sends no frame that is larger than both LargestCopy and its own FrameSize.
	LargestCopy int
	// PacketSize is the largest packet that an acceptor's port takes, or 0 if that does not matter.
	PacketSize int
}

// Agreement is what a peer's hello, the private data of its handshake, has settled.
type Agreement struct {
	Version uint8
	// Features are those that both ends have.
	Features wire.Features
	Peer     Limits
	UserData []byte
}

// Agree reads a peer's private data. It gives [wire.ErrNoHello] for a peer that is not managed.
func Agree(privateData []byte) (Agreement, error) {
	hello, err := wire.ParseHello(privateData)
	if err != nil {
		return Agreement{}, err
	}
	version, err := hello.Agree()
	if err != nil {
		return Agreement{}, err
	}
	if hello.Features&wire.LongTransfers == 0 {
		return Agreement{}, errors.New("one side's rdmaloop is too old: " +
			"its managed protocol lacks long transfers; upgrade that side")
	}
	return Agreement{
		Version:  version,
		Features: hello.Features & wire.KnownFeatures,
		UserData: hello.UserData,
		Peer: Limits{
			Window:     int(hello.Window),
			FrameSize:  int(min(hello.FrameSize, math.MaxInt32)),
			MaxMessage: int(min(hello.MaxMessage, math.MaxInt32)),
			PacketSize: int(hello.PacketSize),
		},
	}, nil
}

// Offer returns a dialler's private data.
func (l Limits) Offer(userData []byte) []byte {
	return l.hello(wire.OldestVersion, wire.Version, wire.KnownFeatures, userData)
}

// Accept returns an acceptor's private data.
func (l Limits) Accept(a Agreement, userData []byte) []byte {
	if a.Features&wire.PacketSizes == 0 {
		// Such a dialler keeps its own packet size, and both ends must use the same one.
		l.PacketSize = 0
	}
	return l.hello(a.Version, a.Version, a.Features, userData)
}

func (l Limits) hello(oldest, newest uint8, features wire.Features, userData []byte) []byte {
	return wire.Hello{
		Oldest:     oldest,
		Newest:     newest,
		Features:   features,
		UserData:   userData,
		Window:     uint16(l.Window),
		FrameSize:  uint32(l.FrameSize),
		MaxMessage: uint32(l.MaxMessage),
		PacketSize: uint16(l.PacketSize),
	}.Encode()
}
