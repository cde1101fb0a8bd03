//go:build linux

package softtest

import (
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

// Peer is an iWARP stack other than this provider, which a test plays on a TCP socket. Its methods
// fail the test on an error.
type Peer struct {
	T    *testing.T
	Conn net.Conn
	CRC  bool
}

// NewPeer takes the results of a dial or an accept, and closes the connection when the test ends.
func NewPeer(t *testing.T, conn net.Conn, err error) *Peer {
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() }) // Some tests have closed it.
	require.NoError(t, conn.SetDeadline(time.Now().Add(Timeout)))
	return &Peer{T: t, Conn: conn}
}

// DialPeer opens a TCP connection, and sends nothing.
func DialPeer(t *testing.T, to netip.AddrPort) *Peer {
	conn, err := net.Dial("tcp", to.String())
	return NewPeer(t, conn, err)
}

// SiwRequest returns a request such as siw sends.
func SiwRequest() iwarp.Handshake {
	return iwarp.Handshake{Revision: 2, Enhanced: true, IRD: 2, ORD: 2}
}

// ForeignClient connects a peer to server, and returns the server's reply.
func ForeignClient(
	t *testing.T, server *End, request iwarp.Handshake, param provider.ConnParam,
) (*Peer, iwarp.Handshake) {
	p := DialPeer(t, server.Listen(provider.SpaceTCP, "127.0.0.1:0"))
	p.Write(request.Append(nil))
	server.Accept(param)
	const expectReply = true
	reply := p.Handshake(expectReply)
	p.CRC = reply.CRC
	return p, reply
}

// ForeignServer has client dial a peer, and returns the client's request.
func ForeignServer(t *testing.T, client *End) (*Peer, iwarp.Handshake) {
	listener := Own(net.Listen("tcp", "127.0.0.1:0"))(t)
	client.Dial(netip.MustParseAddrPort(listener.Addr().String()), Generous())
	conn, err := listener.Accept()
	p := NewPeer(t, conn, err)
	const expectReply = false
	return p, p.Handshake(expectReply)
}

// Write sends data.
func (p *Peer) Write(data []byte) {
	_, err := p.Conn.Write(data)
	require.NoError(p.T, err)
}

func (p *Peer) read(n int) []byte {
	p.T.Helper()
	data := make([]byte, n)
	_, err := io.ReadFull(p.Conn, data)
	require.NoError(p.T, err)
	return data
}

// Handshake reads a request, or a reply if reply is set.
func (p *Peer) Handshake(reply bool) iwarp.Handshake {
	for data := []byte(nil); ; {
		h, missing, err := iwarp.ParseHandshake(data, reply)
		require.NoError(p.T, err)
		if missing == 0 {
			return h
		}
		data = append(data, p.read(missing)...)
	}
}

// Segment reads the next frame, which must have the opcode want.
func (p *Peer) Segment(want iwarp.Opcode) *iwarp.Segment {
	p.T.Helper()
	s := p.AnySegment()
	require.Equal(p.T, want, s.Opcode)
	return s
}

// AnySegment reads the next frame.
func (p *Peer) AnySegment() *iwarp.Segment {
	p.T.Helper()
	data := p.read(4)
	data = append(data, p.read(iwarp.FrameSize(data)-len(data))...)
	s := new(iwarp.Segment)
	require.NoError(p.T, s.Parse(data, p.CRC))
	return s
}

// AwaitClose waits for the other side to close the connection.
func (p *Peer) AwaitClose() {
	p.T.Helper()
	_, err := p.Conn.Read(make([]byte, 1))
	require.Error(p.T, err)
	require.NotErrorIs(p.T, err, os.ErrDeadlineExceeded, "the connection is still open")
}

// Untagged returns the frame, with a CRC, of a whole untagged message.
func Untagged(op iwarp.Opcode, msn uint32, payload []byte) []byte {
	return iwarp.AppendFrame(nil, iwarp.Header{Opcode: op, Last: true, MSN: msn}, payload, true)
}

// Tagged returns the frame, with a CRC, of a whole tagged message.
func Tagged(op iwarp.Opcode, key uint32, addr uint64, payload string) []byte {
	return iwarp.AppendFrame(nil, iwarp.Header{Opcode: op, Last: true, STag: key, Offset: addr}, []byte(payload), true)
}
