package iwarp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
)

const (
	// Revision is the newest revision of MPA, that of RFC 6581.
	Revision = 2
	// MaxPrivateData is the most application data that Linux's siw takes in a handshake.
	MaxPrivateData = 251
	// ExtensionVersion is the first version of rdmaloop's extensions, which every embedded provider
	// has.
	ExtensionVersion = 1
	// ExtensionBlocks is the version that adds OpReadBlocks and OpWriteBlocks.
	ExtensionBlocks = 2
	// ExtensionRings is the version that adds OpRingStep.
	ExtensionRings = 3
	// DepthNotNegotiated is the IRD or ORD that leaves the depth to the applications.
	DepthNotNegotiated = depthMask
	// RequestKey is how every request begins.
	RequestKey = "MPA ID Req Frame"

	replyKey = "MPA ID Rep Frame"
	// probeRevision is a revision that no stack knows.
	probeRevision = 3
)

// A handshake's header is the key, a byte of flags, the revision, and the size of the body. An
// enhanced body starts with two words that hold the IRD and the ORD. The rest is private data.
const (
	flagsOffset         = len(RequestKey)
	revisionOffset      = flagsOffset + 1
	bodySizeOffset      = revisionOffset + 1
	handshakeHeaderSize = bodySizeOffset + 2

	enhancedSize     = 4
	maxHandshakeBody = 512
)

// The bits of the header's flags.
const (
	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10
	// The extension version travels in reserved bits. siw copies those from the request to its
	// reply, so a real answer also sets flagExtensionAnswer, which no request has.
	flagExtensionAnswer = 0x04
	extensionMask       = 0x03
)

// The bits of the IRD's word, and of the ORD's.
const (
	depthMask = 0x3fff

	irdPeerToPeer = 0x8000
	irdRTRSend    = 0x4000
	ordRTRWrite   = 0x8000
	ordRTRRead    = 0x4000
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
	// Extension is the version of rdmaloop's extensions that a request offers or a reply chooses.
	// It is 0 for none.
	Extension uint8

	// Enhanced means that the fields from here to RTRRead are on the wire.
	Enhanced bool
	// IRD and ORD are how many READs and atomics the sender serves, and issues, at once.
	IRD, ORD uint16
	// PeerToPeer has the client open with an empty ready-to-receive (RTR) message.
	PeerToPeer bool
	// These are the kinds of RTR message that a request offers, or the one that a reply chooses.
	RTRSend, RTRWrite, RTRRead bool

	PrivateData []byte
}

// Append adds h's encoding to b.
func (h *Handshake) Append(b []byte) []byte {
	flags := h.Extension & extensionMask
	flags |= bitIf[byte](h.Markers, flagMarkers)
	flags |= bitIf[byte](h.CRC, flagCRC)
	flags |= bitIf[byte](h.Reject, flagReject)
	flags |= bitIf[byte](h.Enhanced, flagEnhanced)
	flags |= bitIf[byte](h.Reply && h.Extension != 0, flagExtensionAnswer)
	bodySize := len(h.PrivateData)
	if h.Enhanced {
		bodySize += enhancedSize
	}
	b = append(b, key(h.Reply)...)
	b = append(b, flags, h.Revision)
	b = binary.BigEndian.AppendUint16(b, uint16(bodySize))
	if h.Enhanced {
		irdFlags := bitIf[uint16](h.PeerToPeer, irdPeerToPeer) | bitIf[uint16](h.RTRSend, irdRTRSend)
		ordFlags := bitIf[uint16](h.RTRWrite, ordRTRWrite) | bitIf[uint16](h.RTRRead, ordRTRRead)
		b = binary.BigEndian.AppendUint16(b, irdFlags|(h.IRD&depthMask))
		b = binary.BigEndian.AppendUint16(b, ordFlags|(h.ORD&depthMask))
	}
	return append(b, h.PrivateData...)
}

// ParseHandshake decodes the frame that starts b, which must be a reply if reply is set, and
// otherwise a request. While b is too short, it returns how many more bytes may be read without
// passing the end of the frame.
func ParseHandshake(b []byte, reply bool) (h Handshake, missing int, err error) {
	start := b[:min(len(b), len(RequestKey))]
	if !strings.HasPrefix(key(reply), string(start)) {
		return h, 0, fmt.Errorf("%w: it sent %q where %q belongs", ErrNotIWARP, start, key(reply))
	}
	if len(b) < handshakeHeaderSize {
		return h, handshakeHeaderSize - len(b), nil
	}
	flags := b[flagsOffset]
	revision := b[revisionOffset]
	bodySize := int(binary.BigEndian.Uint16(b[bodySizeOffset:]))
	switch {
	case revision == probeRevision && !reply:
		return h, 0, ErrProbe
	case revision > Revision:
		return h, 0, fmt.Errorf("MPA revision %d is unknown", revision)
	case bodySize > maxHandshakeBody:
		return h, 0, fmt.Errorf("MPA private data of %d bytes is over the limit of %d", bodySize, maxHandshakeBody)
	case len(b) < handshakeHeaderSize+bodySize:
		return h, handshakeHeaderSize + bodySize - len(b), nil
	}
	h = Handshake{
		Reply:       reply,
		Reject:      flags&flagReject != 0,
		Markers:     flags&flagMarkers != 0,
		CRC:         flags&flagCRC != 0,
		Revision:    revision,
		PrivateData: b[handshakeHeaderSize:][:bodySize],
	}
	// A reply without the answer's flag has only echoed the request's bits, and so has chosen no
	// extension.
	if isAnswer := flags&flagExtensionAnswer != 0; isAnswer == reply {
		h.Extension = flags & extensionMask
	}
	enhanced := revision == Revision && flags&flagEnhanced != 0
	rejection := reply && h.Reject
	switch {
	case enhanced && bodySize >= enhancedSize:
		h.cutEnhanced()
	case enhanced && !rejection:
		return Handshake{}, 0, errors.New("enhanced MPA frame lacks its READ depths")
	}
	return h, 0, nil
}

// cutEnhanced decodes the two words at the start of h.PrivateData, and takes them off it.
func (h *Handshake) cutEnhanced() {
	ird := binary.BigEndian.Uint16(h.PrivateData)
	ord := binary.BigEndian.Uint16(h.PrivateData[2:])
	h.Enhanced = true
	h.IRD = ird & depthMask
	h.ORD = ord & depthMask
	h.PeerToPeer = ird&irdPeerToPeer != 0
	h.RTRSend = ird&irdRTRSend != 0
	h.RTRWrite = ord&ordRTRWrite != 0
	h.RTRRead = ord&ordRTRRead != 0
	h.PrivateData = h.PrivateData[enhancedSize:]
}

func key(reply bool) string {
	if reply {
		return replyKey
	}
	return RequestKey
}

// bitIf returns bit if set is true, and otherwise 0.
func bitIf[T byte | uint16](set bool, bit T) T {
	if set {
		return bit
	}
	return 0
}
