//go:build linux

package soft

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

func TestDialExplainsAServerThatIsNotIWARP(t *testing.T) {
	reply := func(h iwarp.Handshake) string {
		h.Reply, h.Revision, h.Enhanced = true, 2, true
		return string(h.Append(nil))
	}
	for name, c := range map[string]struct {
		says  string
		event provider.EventType
		errno syscall.Errno
		cause string
	}{
		"another protocol": {"SSH-2.0\r\n", provider.EventConnectError, syscall.EINVAL, `does not speak iWARP: it sent "SSH-2.0\r\n"`},
		"truncated":        {reply(iwarp.Handshake{})[:22], provider.EventRejected, syscall.ECONNRESET, "no MPA reply"},
		"oversized":        {"MPA ID Rep Frame\x10\x02\xff\xff", provider.EventConnectError, syscall.EINVAL, "65535 bytes"},
		"markers":          {reply(iwarp.Handshake{Markers: true}), provider.EventConnectError, syscall.EINVAL, "markers"},
		"too deep":         {reply(iwarp.Handshake{ORD: 129}), provider.EventConnectError, syscall.EINVAL, "129 READs"},
	} {
		t.Run(name, func(t *testing.T) {
			client := newEnd(t, testDevice(t))
			p, _ := foreignServer(t, client)
			client.receive(0, 1)
			p.write([]byte(c.says))
			require.NoError(t, p.conn.Close())
			event := client.event(c.event)
			assert.EqualValues(t, -int(c.errno), event.Status)
			assert.ErrorContains(t, event.Cause, c.cause)
			client.completion(provider.StatusFlushed)
		})
	}
}

// hangUpOnFirstRequest has client dial a server that hangs up without a reply, and returns that server's second connection.
func hangUpOnFirstRequest(t *testing.T, client *end) (second *peer) {
	listener := own(net.Listen("tcp", "127.0.0.1:0"))(t)
	client.dial(netip.MustParseAddrPort(listener.Addr().String()), generous())
	accept := func() *peer {
		conn, err := listener.Accept()
		return newPeer(t, conn, err)
	}
	first := accept()
	assert.False(t, first.handshake(false).PeerToPeer, "in that mode a dial that is given up can crash siw")
	require.NoError(t, first.conn.Close())
	return accept()
}

func TestADialAsksForPeerToPeerModeOnlyOfAServerThatHasHungUp(t *testing.T) {
	client := newEnd(t, testDevice(t))
	p := hangUpOnFirstRequest(t, client)
	request := p.handshake(false)
	assert.True(t, request.PeerToPeer && request.RTRWrite)
	request.Reply, request.Extension = true, 0
	p.write(request.Append(nil))
	client.event(provider.EventEstablished)
	assert.Empty(t, p.segment(iwarp.OpWrite).Payload)
	assert.Equal(t, p.conn.RemoteAddr().String(), client.id.Route().Local.String())
}

func TestADialEndsWhenTheServerHangsUpTwice(t *testing.T) {
	client := newEnd(t, testDevice(t))
	p := hangUpOnFirstRequest(t, client)
	p.handshake(false)
	require.NoError(t, p.conn.Close())
	event := client.event(provider.EventRejected)
	assert.EqualValues(t, -int(syscall.ECONNRESET), event.Status)
	assert.ErrorContains(t, event.Cause, "does not speak iWARP")
}

func TestADialThatIsGivenUpHangsUpOnlyOnceTheServerHasAnswered(t *testing.T) {
	d := testDevice(t)
	d.timeouts.unaccepted = time.Hour
	client := newEnd(t, d)
	p, request := foreignServer(t, client)
	require.NoError(t, client.id.Disconnect())
	client.event(provider.EventConnectError)

	require.NoError(t, p.conn.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	_, err := p.conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	request.Reply = true
	p.write(request.Append(nil))
	require.NoError(t, p.conn.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = p.conn.Read(make([]byte, 1))
	assert.True(t, isHangUp(err), err)
}

func TestDialGivesUpOnASilentServer(t *testing.T) {
	d := testDevice(t)
	d.timeouts.reply = 10 * time.Millisecond
	client := newEnd(t, d)
	client.dial(netip.MustParseAddrPort(own(net.Listen("tcp", "127.0.0.1:0"))(t).Addr().String()), generous())
	assert.EqualValues(t, -int(syscall.ETIMEDOUT), client.event(provider.EventUnreachable).Status)
}

func TestAFullBacklogDelaysClientsAndLosesNone(t *testing.T) {
	server := newEnd(t, testDevice(t))
	listener := own(server.events.NewID(provider.SpaceTCP))(t)
	require.NoError(t, listener.Bind(netip.MustParseAddrPort("127.0.0.1:0")))
	require.NoError(t, listener.Listen(1))
	request := siwRequest()
	var peers [40]*peer
	for i := range peers {
		peers[i] = dialPeer(t, listener.Route().Local)
		peers[i].write(request.Append(nil))
	}
	for range peers {
		require.NoError(t, server.event(provider.EventConnectRequest).ID.Close())
	}
	for _, p := range peers {
		assert.True(t, p.handshake(true).Reject)
	}
}

func TestAServerThatEchoesOurFlagsIsForeign(t *testing.T) {
	d := testDevice(t)
	d.timeouts.nudge = time.Millisecond
	client := newEnd(t, d)
	p, request := foreignServer(t, client)
	request.Reply = true
	reply := request.Append(nil)
	reply[16] = 0x10 | iwarp.ExtensionVersion
	p.write(reply)
	client.event(provider.EventEstablished)
	assert.Equal(t, capabilities&^softOnly, client.qp.Capabilities())
	for _, op := range []provider.Opcode{provider.OpSendImmediate, provider.OpWriteImmediate, provider.OpFetchAdd, provider.OpCompareSwap} {
		assert.ErrorIs(t, client.tryPost(provider.SendWR{Opcode: op}, client.sge(0, 8)), errors.ErrUnsupported)
	}
	for range 2 {
		assert.Empty(t, p.segment(iwarp.OpWrite).Payload, "the opening WRITE, and then a nudge")
	}
}

func TestAServerMaySendWithItsReply(t *testing.T) {
	client := newEnd(t, testDevice(t))
	p, _ := foreignServer(t, client)
	client.receive(0, 2)
	p.write(append((&iwarp.Handshake{Reply: true, Revision: 1}).Append(nil), untagged(iwarp.OpSend, 1, []byte("hi"))...))
	client.event(provider.EventEstablished)
	client.success()
	assert.Equal(t, "hi", string(client.mem[:2]))
}

func TestAcceptorLetsAForeignClientSpeakFirst(t *testing.T) {
	for name, c := range map[string]struct {
		request iwarp.Handshake
		opening []byte
	}{
		"plain":        {iwarp.Handshake{Revision: 1}, tagged(iwarp.OpWrite, 1, 0, "")},
		"RTR by WRITE": {iwarp.Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTRWrite: true}, tagged(iwarp.OpWrite, 1, 0, "")},
		"RTR by SEND":  {iwarp.Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTRSend: true}, untagged(iwarp.OpSend, 1, nil)},
	} {
		t.Run(name, func(t *testing.T) {
			d := testDevice(t)
			d.timeouts.firstWord, d.timeouts.request = time.Hour, time.Hour
			server := newEnd(t, d)
			p, reply := foreignClient(t, server, c.request, generous())
			c.request.Reply, c.request.PrivateData = true, []byte{}
			require.Equal(t, c.request, reply)
			server.receive(0, 1)
			server.send(0, 1)
			n, err := server.cq.Poll(make([]provider.Completion, 1))
			require.NoError(t, err)
			require.Zero(t, n)
			p.write(c.opening)
			p.segment(iwarp.OpSend)
			assert.Equal(t, provider.CompletedSend, server.success().Opcode)
		})
	}
}

func TestAcceptorSpeaksFirstInTheEnd(t *testing.T) {
	d := testDevice(t)
	d.timeouts.firstWord = 10 * time.Millisecond
	server := newEnd(t, d)
	p, _ := foreignClient(t, server, siwRequest(), generous())
	server.send(0, 1)
	p.segment(iwarp.OpSend)
}

func TestEitherSideCanAskForCRC(t *testing.T) {
	for _, c := range []struct {
		variable   string
		asks, want bool
	}{{"", false, false}, {"", true, true}, {"1", false, true}} {
		t.Setenv(crcVariable, c.variable)
		request := siwRequest()
		request.CRC = c.asks
		server := newEnd(t, testDevice(t))
		p, reply := foreignClient(t, server, request, generous())
		require.Equal(t, c.want, reply.CRC)
		p.write(tagged(iwarp.OpWrite, 1, 0, ""))
		server.send(0, 5)
		p.segment(iwarp.OpSend)
	}
}

func TestAPortIsHeldByAnIDAndNotByItsPastConnections(t *testing.T) {
	server := newEnd(t, testDevice(t))
	bind := func(addr netip.AddrPort) (provider.ID, error) {
		id := own(server.events.NewID(provider.SpaceTCP))(t)
		return id, id.Bind(addr)
	}
	first, err := bind(netip.MustParseAddrPort("127.0.0.9:0"))
	require.NoError(t, err)
	addr := first.Route().Local
	require.NoError(t, first.Close())
	second, err := bind(addr)
	require.NoError(t, err)
	_, err = bind(addr)
	require.ErrorIs(t, err, syscall.EADDRINUSE)

	require.NoError(t, second.Listen(0))
	p, request := dialPeer(t, addr), siwRequest()
	p.write(request.Append(nil))
	require.NoError(t, server.event(provider.EventConnectRequest).ID.Close())
	require.NoError(t, second.Close())
	third, err := bind(addr)
	require.NoError(t, err)
	require.NoError(t, third.Listen(0))

	sharer := own(server.events.NewID(provider.SpaceTCP))(t)
	require.NoError(t, sharer.SetReuseAddr(true))
	require.NoError(t, sharer.Bind(netip.AddrPortFrom(addr.Addr(), 0)))
	_, err = bind(sharer.Route().Local)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
}
