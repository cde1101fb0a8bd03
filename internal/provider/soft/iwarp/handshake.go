// Package iwarp encodes and decodes iWARP: MPA (RFC 5044 and 6581), DDP (RFC
// 5041) and RDMAP (RFC 5040 and 7306). It does no I/O and trusts no input.
// What it decodes points into the bytes that it was given.
package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

const (
	// MaxPrivateData is the most application data that Linux's siw takes in a handshake.
	MaxPrivateData = 251
	// ExtensionVersion is the newest version of rdmaloop's extensions.
	ExtensionVersion = 1
	// DepthNotNegotiated is the IRD or ORD that leaves the depth to the applications.
	DepthNotNegotiated = depthMask

	requestKey = "MPA ID Req Frame"
	replyKey   = "MPA ID Rep Frame"

	handshakeHeaderSize = 20
	enhancedSize        = 4
	maxHandshakeBody    = 512

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10
	// The extension version travels in reserved bits. siw copies those from
	// request to reply, so a real answer sets a bit that no request has.
	flagExtensionAnswer = 0x04
	extensionMask       = 0x03

	highFlag  = 0x8000
	lowFlag   = 0x4000
	depthMask = 0x3fff
)

// ErrNotIWARP means that a stream does not begin as an MPA handshake does.
var ErrNotIWARP = errors.New("the peer does not speak iWARP")

// ErrProbe means a request of revision 3, with which rdmaloop asks whether a port speaks iWARP.
var ErrProbe = errors.New("MPA revision 3 is unknown")

// Handshake is an MPA request or reply.
type Handshake struct {
	Reply, Reject bool
	Markers, CRC  bool
	Revision      uint8
	// Extension is the version of rdmaloop's extensions that a request offers or a reply chooses; 0 is none.
	Extension uint8

	// Enhanced says that the fields from here to RTRRead are on the wire.
	Enhanced bool
	// IRD and ORD are how many READs and atomics the sender serves and issues at once.
	IRD, ORD uint16
	// PeerToPeer has the client open with an empty message, of one of the RTR kinds.
	PeerToPeer                 bool
	RTRSend, RTRWrite, RTRRead bool

	PrivateData []byte
}

// Append adds h's encoding to b.
func (h *Handshake) Append(b []byte) []byte {
	flags := bit[byte](h.Markers, flagMarkers) | bit[byte](h.CRC, flagCRC) | bit[byte](h.Reject, flagReject) |
		bit[byte](h.Enhanced, flagEnhanced) | bit[byte](h.Reply && h.Extension != 0, flagExtensionAnswer) |
		h.Extension&extensionMask
	b = append(append(b, key(h.Reply)...), flags, h.Revision)
	b = binary.BigEndian.AppendUint16(b, uint16(len(h.PrivateData))+bit[uint16](h.Enhanced, enhancedSize))
	if h.Enhanced {
		b = binary.BigEndian.AppendUint16(b, h.IRD&depthMask|bit[uint16](h.PeerToPeer, highFlag)|bit[uint16](h.RTRSend, lowFlag))
		b = binary.BigEndian.AppendUint16(b, h.ORD&depthMask|bit[uint16](h.RTRWrite, highFlag)|bit[uint16](h.RTRRead, lowFlag))
	}
	return append(b, h.PrivateData...)
}

// ParseHandshake decodes the request or reply that starts b. While b is too
// short it returns how many more bytes may be read without passing the frame's end.
func ParseHandshake(b []byte, reply bool) (h Handshake, missing int, err error) {
	if start := b[:min(len(b), len(requestKey))]; !strings.HasPrefix(key(reply), string(start)) {
		return h, 0, fmt.Errorf("%w: it sent %q where %q belongs", ErrNotIWARP, start, key(reply))
	}
	if len(b) < handshakeHeaderSize {
		return h, handshakeHeaderSize - len(b), nil
	}
	flags, revision, size := b[16], b[17], int(binary.BigEndian.Uint16(b[18:]))
	enhanced := revision == 2 && flags&flagEnhanced != 0
	switch {
	case revision == 3 && !reply:
		return h, 0, ErrProbe
	case revision > 2:
		return h, 0, fmt.Errorf("MPA revision %d is unknown", revision)
	case size > maxHandshakeBody:
		return h, 0, fmt.Errorf("MPA private data of %d bytes is over the limit of %d", size, maxHandshakeBody)
	case len(b) < handshakeHeaderSize+size:
		return h, handshakeHeaderSize + size - len(b), nil
	}
	h = Handshake{
		Reply: reply, Reject: flags&flagReject != 0, Markers: flags&flagMarkers != 0, CRC: flags&flagCRC != 0,
		Revision: revision, PrivateData: b[handshakeHeaderSize:][:size],
	}
	if reply == (flags&flagExtensionAnswer != 0) {
		h.Extension = flags & extensionMask
	}
	if enhanced && size >= enhancedSize {
		in, out := binary.BigEndian.Uint16(h.PrivateData), binary.BigEndian.Uint16(h.PrivateData[2:])
		h.Enhanced, h.PrivateData = true, h.PrivateData[enhancedSize:]
		h.IRD, h.PeerToPeer, h.RTRSend = in&depthMask, in&highFlag != 0, in&lowFlag != 0
		h.ORD, h.RTRWrite, h.RTRRead = out&depthMask, out&highFlag != 0, out&lowFlag != 0
	} else if enhanced && (!reply || !h.Reject) {
		return Handshake{}, 0, errors.New("enhanced MPA frame lacks its READ depths")
	}
	return h, 0, nil
}

func key(reply bool) string {
	if reply {
		return replyKey
	}
	return requestKey
}

func bit[T byte | uint16](set bool, value T) T {
	if set {
		return value
	}
	return 0
}
