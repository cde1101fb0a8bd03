package rpc

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// version is the only version of the wire format so far.
const version = 1

const helloMagic = "RRPC"

// These are the offsets of the fields of an encoded hello, which begins with helloMagic.
const (
	helloOldestAt   = 4
	helloNewestAt   = 5
	helloRoleAt     = 6
	helloFeaturesAt = 7
	helloTokenAt    = 8
	helloMaxCallsAt = 24
	// A client has no limits to tell, so its connection's number takes the place of the first.
	helloNumberAt   = helloMaxCallsAt
	helloMaxBytesAt = 28
	helloSize       = 32
)

var errNotRPC = fmt.Errorf("%w: the peer does not speak package rpc's protocol; is that the right port?",
	qpactor.ErrProtocol)

// role says what a connection is for. A rail has roleBulk.
type role uint8

const (
	roleMain role = iota
	roleBulk
	// roles is the number of roles.
	roles
)

// token is a client's random name for a session. Its later connections find the session by it.
type token [16]byte

// features has a bit for each thing that this version leaves optional. Each side ignores the bits
// that it does not know.
type features uint8

const (
	// featureSendTime, from a server, lets a request say when it was sent.
	featureSendTime features = 1 << iota
	// featureSessions says that the sender knows the kinds from kindCredential to kindOfferFree.
	featureSessions
	// featureCredential, from a server, asks for a kindCredential.
	featureCredential
	// featureNotices, from a client, says that it takes notices.
	featureNotices
	// featureRails is a client's wish for rails, and the server's consent.
	featureRails
)

func (f features) has(want features) bool { return f&want == want }

// hello is the private data of a connect request, of its acceptance, and of its rejection.
type hello struct {
	// oldest and newest are the range of versions that the sender speaks.
	oldest, newest uint8
	role           role
	token          token
	// maxCalls and maxBytes are the server's limits for one session.
	maxCalls, maxBytes uint32
	features           features
	// number is the client's for this connection. It shares its bytes with maxCalls, so parseHello
	// sets both.
	number connNumber
}

func (h hello) encode() []byte {
	b := make([]byte, helloSize)
	copy(b, helloMagic)
	b[helloOldestAt] = h.oldest
	b[helloNewestAt] = h.newest
	b[helloRoleAt] = byte(h.role)
	b[helloFeaturesAt] = byte(h.features)
	copy(b[helloTokenAt:], h.token[:])
	binary.BigEndian.PutUint32(b[helloMaxCallsAt:], h.maxCalls|uint32(h.number))
	binary.BigEndian.PutUint32(b[helloMaxBytesAt:], h.maxBytes)
	return b
}

// parseHello decodes a hello, and checks that this side can talk to its sender.
func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize || string(b[:len(helloMagic)]) != helloMagic {
		return hello{}, errNotRPC
	}
	h := hello{
		oldest:   b[helloOldestAt],
		newest:   b[helloNewestAt],
		role:     role(b[helloRoleAt]),
		features: features(b[helloFeaturesAt]),
		token:    token(b[helloTokenAt:]),
		maxCalls: binary.BigEndian.Uint32(b[helloMaxCallsAt:]),
		maxBytes: binary.BigEndian.Uint32(b[helloMaxBytesAt:]),
		number:   connNumber(binary.BigEndian.Uint32(b[helloNumberAt:])),
	}
	switch {
	case h.oldest > version || h.newest < version:
		return hello{}, violation("the peer speaks versions %d to %d of rpc, and this side version %d; "+
			"upgrade the older side", h.oldest, h.newest, version)
	case h.role >= roles:
		return hello{}, violation("a connection of unknown role %d", h.role)
	}
	return h, nil
}
