package rpc_test

import (
	"context"
	"net"
	"net/netip"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// loopbackHosts returns so many addresses of this host.
func loopbackHosts(t *testing.T, count int) (hosts []netip.Addr) {
	if testenv.InGuest() {
		t.Skip("names are resolved alike on every stack, and only the embedded provider has many addresses")
	}
	for i := range count {
		hosts = append(hosts, netip.AddrFrom4([4]byte{127, 0, 0, byte(1 + i)}))
	}
	return hosts
}

func (s *service) port() uint16 { return netip.MustParseAddrPort(s.address).Port() }

func (s *service) at(host string) string { return net.JoinHostPort(host, strconv.Itoa(int(s.port()))) }

func requirePeer(t *testing.T, client *rpc.Client, server *service) {
	t.Helper()
	requireEcho(t, client, 1)
	peer, _ := client.Peer()
	require.Equal(t, server.address, peer.Addr.String())
}

func TestAClientReachesTheLiveAddressOfANameBehindSilentOnes(t *testing.T) {
	hosts, l := loopbackHosts(t, 4), rig.NewLoop(t, loop.Config{})
	server := serveAt(t, l, rpc.ServerConfig{}, netip.AddrPortFrom(hosts[3], 0).String())
	for _, host := range hosts[:3] {
		silent := must(net.Listen("tcp", server.at(host.String())))
		t.Cleanup(func() { assert.NoError(t, silent.Close()) })
	}
	config := rpc.ClientConfig{Conn: qpactor.Config{HandshakeTimeout: 300 * time.Millisecond}}
	requirePeer(t, connect(t, l, config, server.at(testenv.Name(t, hosts...))), server)
}

func TestASilentAddressOfANameDoesNotTakeItsWholeTime(t *testing.T) {
	hosts, l := loopbackHosts(t, 2), rig.NewLoop(t, loop.Config{})
	server := serveAt(t, l, rpc.ServerConfig{}, netip.AddrPortFrom(hosts[1], 0).String())
	silent := must(net.Listen("tcp", server.at(hosts[0].String())))
	defer silent.Close()
	client := connect(t, l, rpc.ClientConfig{Conn: qpactor.Config{HandshakeTimeout: time.Hour}}, server.at(testenv.Name(t, hosts...)))
	requirePeer(t, client, server)
	assert.Zero(t, client.Stats().FailedDials, "the first dial was still under way")
}

func TestAClientPassesOverTheFullServerOfAName(t *testing.T) {
	hosts, l := loopbackHosts(t, 2), rig.NewLoop(t, loop.Config{})
	full := serve(t, l, rpc.ServerConfig{Conn: qpactor.Config{MaxConns: 1}})
	requirePeer(t, connect(t, l, rpc.ClientConfig{}, full.address), full)
	spare := serveAt(t, l, rpc.ServerConfig{}, full.at(hosts[1].String()))
	requirePeer(t, connect(t, l, rpc.ClientConfig{}, full.at(testenv.Name(t, hosts...))), spare)
}

func TestAClientFindsARestartedServerWhileDNSIsDown(t *testing.T) {
	for outage, begin := range map[string]func(*testenv.DNS, testing.TB){
		"failing": func(dns *testenv.DNS, _ testing.TB) { dns.Fail() },
		"silent":  (*testenv.DNS).FallSilent,
	} {
		t.Run(outage, func(t *testing.T) {
			dns, l := testenv.NewDNS(t, loopbackHosts(t, 1)...), rig.NewLoop(t, loop.Config{})
			server := serve(t, l, rpc.ServerConfig{})
			client := connect(t, l, rpc.ClientConfig{}, server.at(dns.Name))
			requirePeer(t, client, server)
			begin(dns, t)
			require.NoError(t, server.Shutdown(testenv.Context(t)))
			requirePeer(t, client, serveAt(t, l, rpc.ServerConfig{}, server.address))
		})
	}
}

func TestAClientFollowsANameThatMoves(t *testing.T) {
	hosts, l := loopbackHosts(t, 2), rig.NewLoop(t, loop.Config{})
	dns, old := testenv.NewDNS(t, hosts[0]), serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, old.at(dns.Name))
	requirePeer(t, client, old)
	moved := serveAt(t, l, rpc.ServerConfig{}, old.at(hosts[1].String()))
	dns.Answer(hosts[1])
	require.NoError(t, old.Shutdown(testenv.Context(t)))
	requirePeer(t, client, moved)
}

func TestALookupCountsAgainstTheTimeOfADial(t *testing.T) {
	dns, l := testenv.NewDNS(t, loopbackHosts(t, 1)...), rig.NewLoop(t, loop.Config{})
	dns.FallSilent(t)
	server, config := serve(t, l, rpc.ServerConfig{}), qpactor.Config{HandshakeTimeout: 100 * time.Millisecond}

	// The resolver's own limit is 5 s for each try.
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
	defer cancel()
	_, err := qpactor.Dial(ctx, l, server.at(dns.Name), config, qpactor.Handler{})
	require.True(t, os.IsTimeout(err), err)
	require.NoError(t, ctx.Err())

	assert.ErrorContains(t, whyUnconnected(t, connect(t, l, rpc.ClientConfig{Conn: config}, server.at(dns.Name))), "no answer from DNS")
	requirePeer(t, connect(t, l, rpc.ClientConfig{Conn: qpactor.Config{HandshakeTimeout: time.Second}}, server.at(dns.Name), server.address), server)
}
