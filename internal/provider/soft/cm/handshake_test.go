//go:build linux

package cm_test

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
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/cm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

func TestDialExplainsAServerThatIsNotIWARP(t *testing.T) {
	reply := func(h iwarp.Handshake) string {
		h.Reply, h.Revision, h.Enhanced = true, 2, true
		return string(h.Append(nil))
	}
	for name, c := range map[string]struct {
		says  string
		kind  provider.EventType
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
			client := softtest.NewEnd(t, softtest.NewDevice(t))
			p, _ := softtest.ForeignServer(t, client)
			client.Receive(0, 1)
			p.Write([]byte(c.says))
			require.NoError(t, p.Conn.Close())
			event := client.Event(c.kind)
			assert.EqualValues(t, -int(c.errno), event.Status)
			assert.ErrorContains(t, event.Cause, c.cause)
			client.Completion(provider.StatusFlushed)
		})
	}
}

// hangUpOnFirstRequest has client dial a server that hangs up without a reply, and returns that server's second connection.
func hangUpOnFirstRequest(t *testing.T, client *softtest.End) (second *softtest.Peer) {
	listener := softtest.Own(net.Listen("tcp", "127.0.0.1:0"))(t)
	client.Dial(netip.MustParseAddrPort(listener.Addr().String()), softtest.Generous())
	accept := func() *softtest.Peer {
		conn, err := listener.Accept()
		return softtest.NewPeer(t, conn, err)
	}
	first := accept()
	assert.False(t, first.Handshake(false).PeerToPeer, "in that mode a dial that is given up can crash siw")
	require.NoError(t, first.Conn.Close())
	return accept()
}

func TestADialAsksForPeerToPeerModeOnlyOfAServerThatHasHungUp(t *testing.T) {
	client := softtest.NewEnd(t, softtest.NewDevice(t))
	p := hangUpOnFirstRequest(t, client)
	request := p.Handshake(false)
	assert.True(t, request.PeerToPeer && request.RTRWrite)
	request.Reply, request.Extension = true, 0
	p.Write(request.Append(nil))
	client.Event(provider.EventEstablished)
	assert.Empty(t, p.Segment(iwarp.OpWrite).Payload)
	assert.Equal(t, p.Conn.RemoteAddr().String(), client.ID.Route().Local.String())
}

func TestADialEndsWhenTheServerHangsUpTwice(t *testing.T) {
	client := softtest.NewEnd(t, softtest.NewDevice(t))
	p := hangUpOnFirstRequest(t, client)
	p.Handshake(false)
	require.NoError(t, p.Conn.Close())
	event := client.Event(provider.EventRejected)
	assert.EqualValues(t, -int(syscall.ECONNRESET), event.Status)
	assert.ErrorContains(t, event.Cause, "does not speak iWARP")
}

func TestADialThatIsGivenUpHangsUpOnlyOnceTheServerHasAnswered(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.ServerAccept = time.Hour
	client := softtest.NewEnd(t, d)
	p, request := softtest.ForeignServer(t, client)
	require.NoError(t, client.ID.Disconnect())
	client.Event(provider.EventConnectError)

	require.NoError(t, p.Conn.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	_, err := p.Conn.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	request.Reply = true
	p.Write(request.Append(nil))
	require.NoError(t, p.Conn.SetReadDeadline(time.Now().Add(time.Minute)))
	_, err = p.Conn.Read(make([]byte, 1))
	assert.True(t, cm.IsHangUp(err), err)
}

func TestDialGivesUpOnASilentServer(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.Reply = 10 * time.Millisecond
	client := softtest.NewEnd(t, d)
	client.Dial(netip.MustParseAddrPort(softtest.Own(net.Listen("tcp", "127.0.0.1:0"))(t).Addr().String()), softtest.Generous())
	assert.EqualValues(t, -int(syscall.ETIMEDOUT), client.Event(provider.EventUnreachable).Status)
}

func TestAFullBacklogDelaysClientsAndLosesNone(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	listener := softtest.Own(server.Events.NewID(provider.SpaceTCP))(t)
	require.NoError(t, listener.Bind(netip.MustParseAddrPort("127.0.0.1:0")))
	require.NoError(t, listener.Listen(1))
	request := softtest.SiwRequest()
	var peers [40]*softtest.Peer
	for i := range peers {
		peers[i] = softtest.DialPeer(t, listener.Route().Local)
		peers[i].Write(request.Append(nil))
	}
	for range peers {
		require.NoError(t, server.Event(provider.EventConnectRequest).ID.Close())
	}
	for _, p := range peers {
		assert.True(t, p.Handshake(true).Reject)
	}
}

func TestAServerThatEchoesOurFlagsIsForeign(t *testing.T) {
	d := softtest.NewDevice(t)
	d.RC.Timeouts.RepeatRTR = time.Millisecond
	client := softtest.NewEnd(t, d)
	p, request := softtest.ForeignServer(t, client)
	request.Reply = true
	reply := request.Append(nil)
	reply[16] = 0x10 | iwarp.ExtensionVersion
	p.Write(reply)
	client.Event(provider.EventEstablished)
	const softOnly = provider.CapAtomics | provider.CapSendImmediate | provider.CapWriteImmediate | provider.CapWaitsForReceive
	assert.Equal(t, base.Capabilities&^softOnly, client.QP.Capabilities())
	for _, op := range []provider.Opcode{provider.OpSendImmediate, provider.OpWriteImmediate, provider.OpFetchAdd, provider.OpCompareSwap} {
		assert.ErrorIs(t, client.TryPost(provider.SendWR{Opcode: op}, client.SGE(0, 8)), errors.ErrUnsupported)
	}
	for range 2 {
		assert.Empty(t, p.Segment(iwarp.OpWrite).Payload, "the opening WRITE, and then a nudge")
	}
}

func TestAServerMaySendWithItsReply(t *testing.T) {
	client := softtest.NewEnd(t, softtest.NewDevice(t))
	p, _ := softtest.ForeignServer(t, client)
	client.Receive(0, 2)
	p.Write(append((&iwarp.Handshake{Reply: true, Revision: 1}).Append(nil), softtest.Untagged(iwarp.OpSend, 1, []byte("hi"))...))
	client.Event(provider.EventEstablished)
	client.Success()
	assert.Equal(t, "hi", string(client.Mem[:2]))
}

func TestAcceptorLetsAForeignClientSpeakFirst(t *testing.T) {
	for name, c := range map[string]struct {
		request iwarp.Handshake
		opening []byte
	}{
		"plain":        {iwarp.Handshake{Revision: 1}, softtest.Tagged(iwarp.OpWrite, 1, 0, "")},
		"RTR by WRITE": {iwarp.Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTRWrite: true}, softtest.Tagged(iwarp.OpWrite, 1, 0, "")},
		"RTR by SEND":  {iwarp.Handshake{Revision: 2, Enhanced: true, PeerToPeer: true, RTRSend: true}, softtest.Untagged(iwarp.OpSend, 1, nil)},
	} {
		t.Run(name, func(t *testing.T) {
			d := softtest.NewDevice(t)
			d.CM.Timeouts.FirstFrame, d.CM.Timeouts.Request = time.Hour, time.Hour
			server := softtest.NewEnd(t, d)
			p, reply := softtest.ForeignClient(t, server, c.request, softtest.Generous())
			c.request.Reply, c.request.PrivateData = true, []byte{}
			require.Equal(t, c.request, reply)
			server.Receive(0, 1)
			server.Send(0, 1)
			n, err := server.CQ.Poll(make([]provider.Completion, 1))
			require.NoError(t, err)
			require.Zero(t, n)
			p.Write(c.opening)
			p.Segment(iwarp.OpSend)
			assert.Equal(t, provider.CompletedSend, server.Success().Opcode)
		})
	}
}

func TestAcceptorSpeaksFirstInTheEnd(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.FirstFrame = 10 * time.Millisecond
	server := softtest.NewEnd(t, d)
	p, _ := softtest.ForeignClient(t, server, softtest.SiwRequest(), softtest.Generous())
	server.Send(0, 1)
	p.Segment(iwarp.OpSend)
}

func TestEitherSideCanAskForCRC(t *testing.T) {
	for _, c := range []struct {
		variable   string
		asks, want bool
	}{{"", false, false}, {"", true, true}, {"1", false, true}} {
		t.Setenv(softtest.CRCVariable, c.variable)
		request := softtest.SiwRequest()
		request.CRC = c.asks
		server := softtest.NewEnd(t, softtest.NewDevice(t))
		p, reply := softtest.ForeignClient(t, server, request, softtest.Generous())
		require.Equal(t, c.want, reply.CRC)
		p.Write(softtest.Tagged(iwarp.OpWrite, 1, 0, ""))
		server.Send(0, 5)
		p.Segment(iwarp.OpSend)
	}
}

func TestAPortIsHeldByAnIDAndNotByItsPastConnections(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	bind := func(addr netip.AddrPort) (provider.ID, error) {
		id := softtest.Own(server.Events.NewID(provider.SpaceTCP))(t)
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
	p, request := softtest.DialPeer(t, addr), softtest.SiwRequest()
	p.Write(request.Append(nil))
	require.NoError(t, server.Event(provider.EventConnectRequest).ID.Close())
	require.NoError(t, second.Close())
	third, err := bind(addr)
	require.NoError(t, err)
	require.NoError(t, third.Listen(0))

	sharer := softtest.Own(server.Events.NewID(provider.SpaceTCP))(t)
	require.NoError(t, sharer.SetReuseAddr(true))
	require.NoError(t, sharer.Bind(netip.AddrPortFrom(addr.Addr(), 0)))
	_, err = bind(sharer.Route().Local)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
}
