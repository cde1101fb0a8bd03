// Package ping times a connection to a server of its own: each step of making it, then round
// trips, then a one-way stream. Start with [Run] for the client, and [Listen] for the server.
package ping

import (
	"encoding/binary"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/session"
)

// hello is the private data that both ends send.
const hello = "rdmaloop-ping/1"

var service = session.Service{Command: "rdmaloop ping --listen", Hello: hello}

// MaxMessageSize is the size of the largest message that either end takes.
const MaxMessageSize = 1 << 20

// The first byte of a message says what the server does with it.
const (
	// kindEcho asks for the same bytes back.
	kindEcho = 'e'
	// kindStream asks the server to count the message's bytes, and not to answer.
	kindStream = 's'
	// kindTotal asks for that count.
	kindTotal = 't'
)

// encodeTotal returns the answer to a message of kindTotal.
func encodeTotal(bytes uint64) []byte {
	return binary.BigEndian.AppendUint64(nil, bytes)
}
