//go:build linux

package ud_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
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
			d := softtest.NewDevice(t)
			a, b := softtest.NewUDEnd(t, d, from), softtest.NewUDEnd(t, d, to)
			send := a.Sender(b.UDParam())
			send(1)
			a.Success()
			b.Receive(0, provider.GRHSize+base.MTU)
			softtest.FillPattern(a.Mem[:base.MTU])
			send(base.MTU)
			a.Success()
			require.Equal(t, provider.Completion{
				Opcode: provider.CompletedRecv, Length: provider.GRHSize + base.MTU, Immediate: 7,
				QPNumber: b.QP.Number(), SourceQP: a.QP.Number(), Flags: provider.WithGRH | provider.WithImmediate,
			}, b.Success(), "the first found no receive")
			source, dest := grhAddrs(b.Mem)
			assert.Equal(t, []string{from, to}, []string{source, dest})
			assert.Equal(t, a.Mem[:base.MTU], b.Mem[provider.GRHSize:][:base.MTU])

			send(base.MTU + 1)
			a.Completion(provider.StatusLocalLength)
			send(1)
			a.Completion(provider.StatusFlushed)
			require.NoError(t, a.QP.Modify(provider.QPAttr{State: provider.StateRTS}, provider.AttrState))
			b.Receive(0, provider.GRHSize)
			send(1)
			b.Completion(provider.StatusLocalLength)
		})
	}
}

func TestDatagramsWaitForARepost(t *testing.T) {
	d := softtest.NewDevice(t)
	d.UD.RepostGrace = softtest.Timeout
	a, b := softtest.NewUDEnd(t, d, "127.0.0.1"), softtest.NewUDEnd(t, d, "127.0.0.1")
	send := a.Sender(b.UDParam())
	b.Receive(0, 200)
	for size := range 100 {
		send(size)
	}
	for size := range 100 {
		require.EqualValues(t, provider.GRHSize+size, b.Success().Length)
		b.Receive(0, 200)
	}
}

func TestStrayDatagramsTakeNoReceive(t *testing.T) {
	b := softtest.NewUDEnd(t, softtest.NewDevice(t), "127.0.0.1")
	b.Receive(0, 4096)
	stranger := softtest.Own(net.DialUDP("udp", nil, &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(uint16(b.QP.Number()))}))(t)
	good := datagram.Header{DestQP: b.QP.Number(), SourceQP: 5, QKey: provider.DefaultQKey, DestGID: sock.Loopback4().As16()}
	wrongQP, wrongKey, forgedGroup, newer := good, good, good, good.Append(nil)
	wrongQP.DestQP ^= 1 << 16
	wrongKey.QKey++
	forgedGroup.DestGID = netip.MustParseAddr("239.1.1.1").As16()
	newer[2]++
	for _, packet := range [][]byte{
		{}, good.Append(nil)[:datagram.HeaderSize-1], newer, wrongQP.Append(nil), wrongKey.Append(nil), forgedGroup.Append(nil),
		append(good.Append(nil), make([]byte, base.MTU+1)...), append(good.Append(nil), "hi"...),
	} {
		_, err := stranger.Write(packet)
		require.NoError(t, err)
	}
	assert.EqualValues(t, provider.GRHSize+2, b.Success().Length)
}

func TestGroupsOnLoopback(t *testing.T) {
	// Other processes on this host hear these groups too, so they are this one's own.
	pid := os.Getpid()
	for local, pattern := range map[string]string{
		"127.0.0.7": fmt.Sprintf("239.%d.%d.%%d", pid>>8&0x7f, pid&0xff), "::1": fmt.Sprintf("ff05::%x:%%d", pid&0xffff),
	} {
		t.Run(local, func(t *testing.T) {
			needIPv6(t, local)
			d := softtest.NewDevice(t)
			publisher, member := softtest.NewUDEnd(t, d, local), softtest.NewUDEnd(t, d, local)
			join := func(e *softtest.End, n int, sendOnly bool) provider.Event {
				require.NoError(t, e.ID.Join(netip.MustParseAddr(fmt.Sprintf(pattern, n)), sendOnly))
				event := e.Event(provider.EventMulticastJoin)
				t.Cleanup(func() { assert.NoError(t, e.ID.Leave(event.Group)) })
				return event
			}
			publisher.Receive(1000, 100)
			for n := 1; n <= 30; n++ {
				group := join(member, n, false).Group
				member.Receive(0, 100)
				publisher.Sender(join(publisher, 100+n, true).UD)(1)
				publisher.Sender(join(publisher, n, true).UD)(2)
				publisher.Success()
				require.Equal(t, provider.CompletedSend, publisher.Success().Opcode)
				require.EqualValues(t, provider.GRHSize+2, member.Success().Length)
				source, dest := grhAddrs(member.Mem)
				require.Equal(t, []string{local, group.String()}, []string{source, dest})
			}
			publisher.Sender(join(publisher, 99, false).UD)(3)
			publisher.Success()
			assert.EqualValues(t, provider.GRHSize+3, publisher.Success().Length, "a member hears itself")
		})
	}
}
