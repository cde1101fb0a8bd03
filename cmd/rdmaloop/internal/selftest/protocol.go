// Package selftest checks each of the library's operations against a server of its own, on one host or between two.
package selftest

import (
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// A connect request's private data is hello and then the run's id, and an acceptance's is hello.
// A request with any other private data is rejected with refusal.
const (
	hello   = "rdmaloop-selftest/1"
	refusal = "this is " + hello

	largestMessage  = 4<<20 + 1
	largestTransfer = 1 << 20
	// regionSize leaves room for the largest transfer to start at an odd offset.
	regionSize = largestTransfer + 4096
	// regionSeed is that of the pattern with which a region starts.
	regionSeed = 1

	// MostConnections is the most that a run may ask for.
	MostConnections = 4096
)

type runID [8]byte

// request is the first byte of a message, and says what the server does with it.
// But for an echo it has 8 bytes, of which the last 4 are an argument. Each gets one answer. An empty message is echoed.
type request byte

const requestSize = 8

const (
	// askEcho is answered with the same bytes, and the same immediate data.
	askEcho request = 'e'
	// askPeer is answered with a Peer, in JSON.
	askPeer request = 'p'
	// askRegion is answered with the descriptor of a region that lasts as long as the connection.
	askRegion request = 'r'
	// askChecksum is answered with the CRC-32 of as many of that region's bytes as its argument says.
	askChecksum request = 's'
	// askEndpoint is answered with the port of an endpoint that echoes datagrams.
	askEndpoint request = 'u'
	// askGroup is answered with a group, in text, whose datagrams are echoed to their senders.
	askGroup request = 'g'
	// askTally is answered with the run's tally, in JSON.
	askTally request = 't'
	// askClose is answered by a graceful close.
	askClose request = 'c'
)

// The answer to anything but an echo begins with one of these. An error's text follows the last two.
const (
	answerOK          = '+'
	answerFailed      = '-'
	answerUnsupported = '?'
)

// Peer describes the device at the server's end.
type Peer struct {
	Provider     verbs.ProviderName `json:"provider"`
	Device       string             `json:"device"`
	Driver       string             `json:"driver"`
	Firmware     string             `json:"firmware,omitempty"`
	MTU          int                `json:"mtu"`
	Capabilities verbs.Capabilities `json:"capabilities"`
}

// tally counts one run's connections, as the server has seen them.
type tally struct {
	Open   int `json:"open"`
	Clean  int `json:"clean"`
	Broken int `json:"broken"`
	// Surprise is the latest cause that was not a reset.
	Surprise string `json:"surprise,omitempty"`
}

// pattern returns bytes that differ from place to place and from seed to seed.
func pattern(size int, seed uint64) []byte {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], seed)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data) // It never fails.
	return data
}

func checksum(data []byte) []byte {
	return binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(data))
}

// writeNotice is the server's answer to a WRITE with immediate data.
func writeNotice(immediate uint32, length int) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, immediate), uint32(length))
}
