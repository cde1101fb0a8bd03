//go:build linux

package soft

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

// peer is a foreign iWARP stack, played by hand on a TCP socket.
type peer struct {
	t    *testing.T
	conn net.Conn
	crc  bool
}

func newPeer(t *testing.T, conn net.Conn, err error) *peer {
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() }) // Some tests have closed it.
	require.NoError(t, conn.SetDeadline(time.Now().Add(patience)))
	return &peer{t: t, conn: conn}
}

func dialPeer(t *testing.T, to netip.AddrPort) *peer {
	conn, err := net.Dial("tcp", to.String())
	return newPeer(t, conn, err)
}

func siwRequest() iwarp.Handshake {
	return iwarp.Handshake{Revision: 2, Enhanced: true, IRD: 2, ORD: 2}
}

// foreignClient connects a peer to server, and returns the server's reply.
func foreignClient(t *testing.T, server *end, request iwarp.Handshake, param provider.ConnParam) (*peer, iwarp.Handshake) {
	p := dialPeer(t, server.listen(provider.SpaceTCP, "127.0.0.1:0"))
	p.write(request.Append(nil))
	server.accept(param)
	reply := p.handshake(true)
	p.crc = reply.CRC
	return p, reply
}

// foreignServer has client dial a peer, and returns its request.
func foreignServer(t *testing.T, client *end) (*peer, iwarp.Handshake) {
	listener := own(net.Listen("tcp", "127.0.0.1:0"))(t)
	client.dial(netip.MustParseAddrPort(listener.Addr().String()), generous())
	conn, err := listener.Accept()
	p := newPeer(t, conn, err)
	return p, p.handshake(false)
}

func (p *peer) write(data []byte) {
	_, err := p.conn.Write(data)
	require.NoError(p.t, err)
}

func (p *peer) read(n int) []byte {
	p.t.Helper()
	data := make([]byte, n)
	_, err := io.ReadFull(p.conn, data)
	require.NoError(p.t, err)
	return data
}

func (p *peer) handshake(reply bool) iwarp.Handshake {
	for data := []byte(nil); ; {
		h, missing, err := iwarp.ParseHandshake(data, reply)
		require.NoError(p.t, err)
		if missing == 0 {
			return h
		}
		data = append(data, p.read(missing)...)
	}
}

func (p *peer) segment(want iwarp.Opcode) *iwarp.Segment {
	p.t.Helper()
	data := p.read(4)
	for iwarp.NextFrame(data) == nil {
		data = append(data, p.read(4)...)
	}
	s := new(iwarp.Segment)
	require.NoError(p.t, s.Parse(data, p.crc))
	require.Equal(p.t, want, s.Opcode)
	return s
}

func (p *peer) awaitClose() {
	p.t.Helper()
	_, err := p.conn.Read(make([]byte, 1))
	require.Error(p.t, err)
	require.NotErrorIs(p.t, err, os.ErrDeadlineExceeded, "the connection is still open")
}

func untagged(op iwarp.Opcode, msn uint32, payload []byte) []byte {
	return iwarp.AppendFrame(nil, iwarp.Header{Opcode: op, Last: true, MSN: msn}, payload, true)
}

func tagged(op iwarp.Opcode, key uint32, addr uint64, payload string) []byte {
	return iwarp.AppendFrame(nil, iwarp.Header{Opcode: op, Last: true, STag: key, Offset: addr}, []byte(payload), true)
}
