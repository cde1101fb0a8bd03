// Package selftest checks each of the library's operations against a server of its own, on one
// host or between two.
//
// Start with run.go, which lists the checks and runs them. The checks themselves are in the files
// check_*.go. They talk through client.go to server.go, in the protocol that protocol.go defines.
package selftest

import (
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/session"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// A client's private data is hello followed by a checkID, and the server accepts it with hello.
// The server rejects any other request, with refusal as the private data.
const (
	hello   = "rdmaloop-selftest/1"
	refusal = "this is " + hello
)

var service = session.Service{Command: "rdmaloop selftest --listen", Hello: hello}

// MaxConnections is the most connections that a run may hold at once.
const MaxConnections = 4096

const (
	maxMessageSize  = 4<<20 + 1
	maxTransferSize = 1 << 20
	pageSize        = 4096
	// regionSize leaves room for the largest READ or WRITE to start at an odd offset.
	regionSize = maxTransferSize + pageSize
	// regionSeed is the seed of the pattern that a new region holds.
	regionSeed = 1
)

// checkID is a random value that all the connections of one check share. The server keeps a tally,
// or count of how connections ended, for each checkID, so a check's tally leaves out what earlier
// checks and other clients did.
type checkID [8]byte

// request is the first byte of a message, and says what the server does with the message. Every
// request gets one answer. An empty message is echoed.
type request byte

const (
	// askEcho is answered with the same bytes, and the same immediate data.
	askEcho request = 'e'
	// askPeer is answered with a Peer, in JSON.
	askPeer request = 'p'
	// askRegion is answered with the descriptor of a region that lasts as long as the connection.
	askRegion request = 'r'
	// askChecksum is answered with the CRC-32 of the start of that region. The argument says how
	// many bytes the checksum covers.
	askChecksum request = 's'
	// askEndpoint is answered with the port of an endpoint that echoes datagrams.
	askEndpoint request = 'u'
	// askGroup is answered with the address of a multicast group, as text. The server echoes the
	// group's datagrams to their senders.
	askGroup request = 'g'
	// askTally is answered with the check's tally, in JSON.
	askTally request = 't'
	// askClose is answered by a graceful close.
	askClose request = 'c'
)

// Any request but askEcho and askClose has 8 bytes. The last 4 are a big-endian argument.
const (
	requestSize    = 8
	argumentOffset = 4
)

func encodeRequest(what request, argument uint32) []byte {
	message := make([]byte, requestSize)
	message[0] = byte(what)
	binary.BigEndian.PutUint32(message[argumentOffset:], argument)
	return message
}

// The answer to anything but an echo begins with one of these bytes. After answerFailed and
// answerUnsupported comes the text of an error.
const (
	answerOK          = '+'
	answerFailed      = '-'
	answerUnsupported = '?'
)

// Peer describes the device at one end of a connection.
type Peer struct {
	Provider     verbs.ProviderName `json:"provider"`
	Device       string             `json:"device"`
	Driver       string             `json:"driver"`
	Firmware     string             `json:"firmware,omitempty"`
	MTU          int                `json:"mtu"`
	Capabilities verbs.Capabilities `json:"capabilities"`
}

// describeLocal describes the device at this end of c.
func describeLocal(c *qpactor.Conn) Peer {
	device := c.Memory().Device()
	info := device.Info()
	port, _ := device.Port(c.ID().Port()) // A failure leaves the MTU at 0.
	// A QP's capabilities depend on its peer too. The capabilities for datagrams depend on the
	// device alone.
	datagrams := info.Capabilities & (verbs.CapUD | verbs.CapMulticast)
	return Peer{
		Provider:     c.Loop().Provider().Name(),
		Device:       info.Name,
		Driver:       info.Driver,
		Firmware:     info.Firmware,
		MTU:          port.ActiveMTU,
		Capabilities: c.QP().Capabilities() | datagrams,
	}
}

// tally counts one check's connections, as the server has seen them.
type tally struct {
	Open int `json:"open"`
	// Clean counts the connections that closed gracefully, and Broken those that failed.
	Clean  int `json:"clean"`
	Broken int `json:"broken"`
	// OtherCause is the latest cause of a failure, other than a reset by the client.
	OtherCause string `json:"surprise,omitempty"`
}

// The multicast groups that a server may pick.
var (
	testGroups4 = netip.MustParsePrefix("239.255.71.0/24")
	testGroups6 = netip.MustParsePrefix("ff15::7100/120")
)

// pattern returns bytes that differ from place to place and from seed to seed.
func pattern(size int, seed uint64) []byte {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], seed)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data) // Read never fails.
	return data
}

// echoRequest returns a message of size bytes that the server echoes.
func echoRequest(size int, seed uint64) []byte {
	message := pattern(size, seed)
	if size > 0 {
		message[0] = byte(askEcho)
	}
	return message
}

func checksum(data []byte) []byte {
	return binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(data))
}

// writeNotice returns the server's answer to a WRITE with immediate data.
func writeNotice(immediate uint32, length int) []byte {
	notice := binary.BigEndian.AppendUint32(nil, immediate)
	return binary.BigEndian.AppendUint32(notice, uint32(length))
}
