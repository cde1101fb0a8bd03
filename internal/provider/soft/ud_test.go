//go:build linux

package soft

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
)

func needIPv6(t *testing.T, addr string) {
	if netip.MustParseAddr(addr).Is6() {
		probe, err := net.ListenPacket("udp", "[::1]:0")
		if err != nil {
			t.Skipf("no IPv6 loopback: %v", err)
		}
		require.NoError(t, probe.Close())
	}
}

func udEnd(t testing.TB, d *device, addr string) *end {
	e := newEnd(t, d)
	e.id = own(e.events.NewID(provider.SpaceUDP))(t)
	require.NoError(t, e.id.Bind(netip.AddrPortFrom(netip.MustParseAddr(addr), 0)))
	e.qp = own(e.id.NewQP(e.pd, e.config(provider.UD)))(t)
	return e
}

// sender returns a func that sends the first size bytes of e's memory.
func (e *end) sender(to provider.UDParam) func(size int) {
	path := own(e.pd.NewAH(to.Path))(e.t)
	return func(size int) {
		e.batch.AHs = append(e.batch.AHs, path)
		e.post(provider.SendWR{Opcode: provider.OpSendImmediate, Immediate: 7, RemoteQP: to.QP, RemoteKey: to.QKey}, e.sge(0, size))
	}
}

func (e *end) byHand() provider.UDParam {
	return provider.UDParam{
		Path: provider.AHAttr{DestGID: e.id.Route().Local.Addr().As16(), Global: true, Port: 1, HopLimit: 9, TrafficClass: 0x20},
		QP:   e.qp.Number(), QKey: provider.DefaultQKey,
	}
}

func grhAddrs(grh []byte) (source, dest string) {
	if grh[0]>>4 == 6 {
		return netip.AddrFrom16([16]byte(grh[8:])).String(), netip.AddrFrom16([16]byte(grh[24:])).String()
	}
	return netip.AddrFrom4([4]byte(grh[32:])).String(), netip.AddrFrom4([4]byte(grh[36:])).String()
}

func TestDatagramsCarryTheirTrueAddresses(t *testing.T) {
	for from, to := range map[string]string{"127.1.2.3": "127.4.5.6", "::1": "::1"} {
		t.Run(from, func(t *testing.T) {
			needIPv6(t, from)
			d := testDevice(t)
			a, b := udEnd(t, d, from), udEnd(t, d, to)
			send := a.sender(b.byHand())
			send(1)
			a.success()
			b.receive(0, provider.GRHSize+mtu)
			fillPattern(a.mem[:mtu])
			send(mtu)
			a.success()
			require.Equal(t, provider.Completion{
				Opcode: provider.CompletedRecv, Length: provider.GRHSize + mtu, Immediate: 7,
				QPNumber: b.qp.Number(), SourceQP: a.qp.Number(), Flags: provider.WithGRH | provider.WithImmediate,
			}, b.success(), "the first found no receive")
			source, dest := grhAddrs(b.mem)
			assert.Equal(t, []string{from, to}, []string{source, dest})
			assert.Equal(t, a.mem[:mtu], b.mem[provider.GRHSize:][:mtu])

			send(mtu + 1)
			a.completion(provider.StatusLocalLength)
			send(1)
			a.completion(provider.StatusFlushed)
			require.NoError(t, a.qp.Modify(provider.QPAttr{State: provider.StateRTS}, provider.AttrState))
			b.receive(0, provider.GRHSize)
			send(1)
			b.completion(provider.StatusLocalLength)
		})
	}
}

func TestDatagramsWaitForARepost(t *testing.T) {
	d := testDevice(t)
	d.timeouts.repost = patience
	a, b := udEnd(t, d, "127.0.0.1"), udEnd(t, d, "127.0.0.1")
	send := a.sender(b.byHand())
	b.receive(0, 200)
	for size := range 100 {
		send(size)
	}
	for size := range 100 {
		require.EqualValues(t, provider.GRHSize+size, b.success().Length)
		b.receive(0, 200)
	}
}

func TestStrayDatagramsTakeNoReceive(t *testing.T) {
	b := udEnd(t, testDevice(t), "127.0.0.1")
	b.receive(0, 4096)
	stranger := own(net.DialUDP("udp", nil, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(uint16(b.qp.Number()))}))(t)
	good := datagram.Header{DestQP: b.qp.Number(), SourceQP: 5, QKey: provider.DefaultQKey, DestGID: loopback4().As16()}
	wrongQP, wrongKey, forgedGroup, newer := good, good, good, good.Append(nil)
	wrongQP.DestQP ^= 1 << 16
	wrongKey.QKey++
	forgedGroup.DestGID = netip.MustParseAddr("239.1.1.1").As16()
	newer[2]++
	for _, packet := range [][]byte{
		{}, good.Append(nil)[:datagram.HeaderSize-1], newer, wrongQP.Append(nil), wrongKey.Append(nil), forgedGroup.Append(nil),
		append(good.Append(nil), make([]byte, mtu+1)...), append(good.Append(nil), "hi"...),
	} {
		_, err := stranger.Write(packet)
		require.NoError(t, err)
	}
	assert.EqualValues(t, provider.GRHSize+2, b.success().Length)
}

func TestGroupsOnLoopback(t *testing.T) {
	// Other processes on this host hear these groups too, so they are this one's own.
	pid := os.Getpid()
	for local, pattern := range map[string]string{
		"127.0.0.7": fmt.Sprintf("239.%d.%d.%%d", pid>>8&0x7f, pid&0xff), "::1": fmt.Sprintf("ff05::%x:%%d", pid&0xffff),
	} {
		t.Run(local, func(t *testing.T) {
			needIPv6(t, local)
			d := testDevice(t)
			publisher, member := udEnd(t, d, local), udEnd(t, d, local)
			join := func(e *end, n int, sendOnly bool) provider.Event {
				require.NoError(t, e.id.Join(netip.MustParseAddr(fmt.Sprintf(pattern, n)), sendOnly))
				event := e.event(provider.EventMulticastJoin)
				t.Cleanup(func() { assert.NoError(t, e.id.Leave(event.Group)) })
				return event
			}
			publisher.receive(1000, 100)
			for n := 1; n <= 30; n++ {
				group := join(member, n, false).Group
				member.receive(0, 100)
				publisher.sender(join(publisher, 100+n, true).UD)(1)
				publisher.sender(join(publisher, n, true).UD)(2)
				publisher.success()
				require.Equal(t, provider.CompletedSend, publisher.success().Opcode)
				require.EqualValues(t, provider.GRHSize+2, member.success().Length)
				source, dest := grhAddrs(member.mem)
				require.Equal(t, []string{local, group.String()}, []string{source, dest})
			}
			publisher.sender(join(publisher, 99, false).UD)(3)
			publisher.success()
			assert.EqualValues(t, provider.GRHSize+3, publisher.success().Length, "a member hears itself")
		})
	}
}

func TestLookupOutcomes(t *testing.T) {
	d := testDevice(t)
	client, server := newEnd(t, d), udEnd(t, d, "127.0.0.2")
	addr := server.listen(provider.SpaceUDP, "127.0.0.2:0")
	ask := func(space provider.PortSpace, to netip.AddrPort) {
		client.resolve(space, to)
		require.NoError(t, client.id.Connect(provider.ConnParam{PrivateData: []byte("who")}))
	}

	ask(provider.SpaceUDP, addr)
	request := server.event(provider.EventConnectRequest)
	assert.Equal(t, "who", string(request.Conn.PrivateData))
	assert.Equal(t, addr, request.ID.Route().Local)
	require.NoError(t, own(request.ID, nil)(t).Accept(provider.ConnParam{QP: server.qp.Number(), PrivateData: []byte("me")}))
	answer := client.event(provider.EventEstablished)
	assert.Equal(t, "me", string(answer.Conn.PrivateData))
	assert.Equal(t, server.qp.Number(), answer.UD.QP)
	assert.Equal(t, addr.Addr().As16(), answer.UD.Path.DestGID)

	ask(provider.SpaceUDP, addr)
	require.NoError(t, own(server.event(provider.EventConnectRequest).ID, nil)(t).Reject([]byte("no")))
	answer = client.event(provider.EventUnreachable)
	assert.EqualValues(t, 2, answer.Status)
	assert.Equal(t, "no", string(answer.Conn.PrivateData))

	ask(provider.SpaceUDP, server.id.Route().Local)
	assert.EqualValues(t, 1, client.event(provider.EventUnreachable).Status, "bound, and not listening")
	ask(provider.SpaceIPoIB, addr)
	assert.EqualValues(t, 1, client.event(provider.EventUnreachable).Status)
	ask(provider.SpaceUDP, netip.AddrPortFrom(netip.MustParseAddr("127.0.0.3"), addr.Port()))
	assert.EqualValues(t, 1, client.event(provider.EventUnreachable).Status)
}

func TestLookupRetriesThenGivesUp(t *testing.T) {
	d := testDevice(t)
	d.timeouts.resend, d.timeouts.reply = time.Millisecond, 7*time.Millisecond
	client := newEnd(t, d)
	silent := own(net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)}))(t)
	client.resolve(provider.SpaceUDP, netip.MustParseAddrPort(silent.LocalAddr().String()))
	require.NoError(t, client.id.Connect(provider.ConnParam{}))
	assert.ErrorContains(t, client.event(provider.EventUnreachable).Cause, "no answer")
	require.NoError(t, silent.SetDeadline(time.Now().Add(patience)))
	for range 3 {
		_, err := silent.Read(make([]byte, 1))
		require.NoError(t, err)
	}
}

func TestRepeatedLookupRaisesOneEvent(t *testing.T) {
	server := newEnd(t, testDevice(t))
	client := own(net.Dial("udp", server.listen(provider.SpaceUDP, "127.0.0.1:0").String()))(t)
	require.NoError(t, client.SetDeadline(time.Now().Add(patience)))
	request := (&datagram.Lookup{Space: uint16(provider.SpaceUDP), Token: 9}).Append(nil)
	for try := range 2 {
		_, err := client.Write(request)
		require.NoError(t, err)
		if try == 0 {
			require.NoError(t, own(server.event(provider.EventConnectRequest).ID, nil)(t).Accept(provider.ConnParam{QP: 77}))
		}
		packet := make([]byte, datagram.LookupSize)
		_, err = client.Read(packet)
		require.NoError(t, err)
		reply, err := datagram.ParseLookup(packet, true)
		require.NoError(t, err)
		assert.EqualValues(t, 77, reply.QP)
	}
	server.noEvent()
}
