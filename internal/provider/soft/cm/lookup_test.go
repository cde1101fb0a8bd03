//go:build linux

package cm_test

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

func TestLookupOutcomes(t *testing.T) {
	d := softtest.NewDevice(t)
	client, server := softtest.NewEnd(t, d), softtest.NewUDEnd(t, d, "127.0.0.2")
	addr := server.Listen(provider.SpaceUDP, "127.0.0.2:0")
	ask := func(space provider.PortSpace, to netip.AddrPort) {
		client.Resolve(space, to)
		require.NoError(t, client.ID.Connect(provider.ConnParam{PrivateData: []byte("who")}))
	}

	ask(provider.SpaceUDP, addr)
	request := server.Event(provider.EventConnectRequest)
	assert.Equal(t, "who", string(request.Conn.PrivateData))
	assert.Equal(t, addr, request.ID.Route().Local)
	require.NoError(t, softtest.Own(request.ID, nil)(t).Accept(provider.ConnParam{QP: server.QP.Number(), PrivateData: []byte("me")}))
	answer := client.Event(provider.EventEstablished)
	assert.Equal(t, "me", string(answer.Conn.PrivateData))
	assert.Equal(t, server.QP.Number(), answer.UD.QP)
	assert.Equal(t, addr.Addr().As16(), answer.UD.Path.DestGID)

	ask(provider.SpaceUDP, addr)
	require.NoError(t, softtest.Own(server.Event(provider.EventConnectRequest).ID, nil)(t).Reject([]byte("no")))
	answer = client.Event(provider.EventUnreachable)
	assert.EqualValues(t, 2, answer.Status)
	assert.Equal(t, "no", string(answer.Conn.PrivateData))

	ask(provider.SpaceUDP, server.ID.Route().Local)
	assert.EqualValues(t, 1, client.Event(provider.EventUnreachable).Status, "bound, and not listening")
	ask(provider.SpaceIPoIB, addr)
	assert.EqualValues(t, 1, client.Event(provider.EventUnreachable).Status)
	ask(provider.SpaceUDP, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.3"), addr.Port()))
	assert.EqualValues(t, 1, client.Event(provider.EventUnreachable).Status)
}

func TestLookupRetriesThenGivesUp(t *testing.T) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.LookupResend, d.CM.Timeouts.Reply = time.Millisecond, 7*time.Millisecond
	client := softtest.NewEnd(t, d)
	silent := softtest.Own(net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))(t)
	client.Resolve(provider.SpaceUDP, netip.MustParseAddrPort(silent.LocalAddr().String()))
	require.NoError(t, client.ID.Connect(provider.ConnParam{}))
	assert.ErrorContains(t, client.Event(provider.EventUnreachable).Cause, "no answer")
	require.NoError(t, silent.SetDeadline(time.Now().Add(softtest.Timeout)))
	for range 3 {
		_, err := silent.Read(make([]byte, 1))
		require.NoError(t, err)
	}
}

func TestRepeatedLookupRaisesOneEvent(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	client := softtest.Own(net.Dial("udp", server.Listen(provider.SpaceUDP, "127.0.0.1:0").String()))(t)
	require.NoError(t, client.SetDeadline(time.Now().Add(softtest.Timeout)))
	request := (&datagram.Lookup{Space: uint16(provider.SpaceUDP), Token: 9}).Append(nil)
	for try := range 2 {
		_, err := client.Write(request)
		require.NoError(t, err)
		if try == 0 {
			require.NoError(t, softtest.Own(server.Event(provider.EventConnectRequest).ID, nil)(t).Accept(provider.ConnParam{QP: 77}))
		}
		packet := make([]byte, datagram.LookupSize)
		_, err = client.Read(packet)
		require.NoError(t, err)
		reply, err := datagram.ParseLookup(packet, true)
		require.NoError(t, err)
		assert.EqualValues(t, 77, reply.QP)
	}
	server.NoEvent()
}
