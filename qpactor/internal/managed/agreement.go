// Package managed is the managed protocol as a state machine: negotiation,
// credits, framing, keepalive and the close. It has no lock, link or clock.
// Its user feeds it frames and elapsed time, and asks what to send.
// docs/wire-formats.md describes the protocol.
package managed

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// Limits is what one side takes.
type Limits struct {
	// Window is how many data frames the peer may send ahead, and FrameSize the largest payload of one.
	Window, FrameSize int
	MaxMessage        int
	// A peer's FrameSize is followed up to LargestCopy, or up to this side's own, so that it cannot make us pin much.
	LargestCopy int
	// PacketSize is the largest packet that an acceptor's port takes, or 0 if that does not matter.
	PacketSize int
}

// Agreement is what a peer's hello settles.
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
		return Agreement{}, errors.New("one side's rdmaloop is too old: its managed protocol lacks long transfers; upgrade that side")
	}
	const largest = 1<<31 - 1
	return Agreement{
		Version: version, Features: hello.Features & wire.KnownFeatures, UserData: hello.UserData,
		Peer: Limits{
			Window: int(hello.Window), FrameSize: int(min(hello.FrameSize, largest)), MaxMessage: int(min(hello.MaxMessage, largest)),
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
		// The dialler would keep its own size, and the two must have the same.
		l.PacketSize = 0
	}
	return l.hello(a.Version, a.Version, a.Features, userData)
}

func (l Limits) hello(oldest, newest uint8, features wire.Features, userData []byte) []byte {
	return wire.Hello{
		Oldest: oldest, Newest: newest, Features: features, UserData: userData,
		Window: uint16(l.Window), FrameSize: uint32(l.FrameSize), MaxMessage: uint32(l.MaxMessage), PacketSize: uint16(l.PacketSize),
	}.Encode()
}
