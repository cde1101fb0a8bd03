package rdmanet_test

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func TestAddressesHaveTheTypeOfTheNetworkAndStayTheSame(t *testing.T) {
	for _, c := range []struct {
		network  string
		tcpAddrs bool
		want     net.Addr
	}{{"tcp", false, &net.TCPAddr{}}, {"tcp4", false, &net.TCPAddr{}}, {"rdma", true, &net.TCPAddr{}}, {"rdma", false, rdmanet.Addr{}}} {
		ln := must((&rdmanet.ListenConfig{TCPAddrs: c.tcpAddrs}).Listen(t.Context(), c.network, testenv.ListenAddr()))
		dialled, err := (&rdmanet.Dialer{TCPAddrs: c.tcpAddrs}).Dial(c.network, ln.Addr().String())
		client, server := own(t, dialled, err), accept(t, ln)
		distinct := map[net.Addr]bool{}
		for _, addr := range []func() net.Addr{ln.Addr, client.LocalAddr, client.RemoteAddr, server.LocalAddr, server.RemoteAddr} {
			assert.IsType(t, c.want, addr(), c.network)
			distinct[addr()] = true
			assert.True(t, distinct[addr()], "an address must work as a map's key")
		}
		assert.Equal(t, ln.Addr(), client.RemoteAddr())
		assert.NoError(t, ln.Close())
	}
}
