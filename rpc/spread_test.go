package rpc_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

var spreading = rpc.ClientConfig{Spread: true, MaxBackoff: 20 * time.Millisecond}

func awaitPeers(t *testing.T, client *rpc.Client, count int) {
	t.Helper()
	testenv.Eventually(t, func() bool { return len(client.Peers()) == count }, "%d servers", count)
}

// serveAgain starts a server at an address that another has just left.
func serveAgain(t *testing.T, l *loop.Loop, address string) *service {
	s := newService(t, rpc.ServerConfig{})
	var err error
	testenv.Eventually(t, func() bool {
		_, err = s.Listen(l, address)
		return !errors.Is(err, syscall.EADDRINUSE)
	})
	require.NoError(t, err)
	s.address = address
	return s
}

func TestSpreadUsesEveryServerAndTakesARestartedOneBack(t *testing.T) {
	const calls = 150
	l := rig.NewLoop(t, loop.Config{})
	servers := []*service{serve(t, l, rpc.ServerConfig{}), serve(t, l, rpc.ServerConfig{}), serve(t, l, rpc.ServerConfig{})}
	// An address that is given twice still has one session.
	client := connect(t, l, spreading, servers[0].address, servers[1].address, servers[2].address, servers[0].address)
	awaitPeers(t, client, 3)
	callMany := func() {
		for range calls {
			requireEcho(t, client, 8)
		}
	}
	callMany()
	require.NoError(t, servers[0].Shutdown(testenv.Context(t)))
	callMany()
	servers[0] = serveAgain(t, l, servers[0].address)
	awaitPeers(t, client, 3)
	callMany()
	for _, server := range servers {
		// Each expects 50 at the least, and the chance of under 15 is below one in a billion.
		assert.Greater(t, server.Stats().Calls, uint64(calls/10))
	}
	assert.EqualValues(t, 4, client.Stats().Sessions)
	assert.Zero(t, client.Stats().Failed)
}

func TestSpreadAvoidsALoadedServerAndWaitsOnlyWhenAllAreFull(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	small, large := serve(t, l, rpc.ServerConfig{MaxClientCalls: 1}), serve(t, l, rpc.ServerConfig{MaxClientCalls: 3})
	client := connect(t, l, spreading, small.address, large.address)
	awaitPeers(t, client, 2)

	results := []<-chan outcome{start(testenv.Context(t), t, client, rpc.Request{Method: opHold})}
	testenv.Eventually(t, func() bool { return len(small.held)+len(large.held) == 1 })
	loaded := small
	if len(large.held) == 1 {
		loaded = large
	}
	for range 20 {
		requireEcho(t, client, 8)
	}
	assert.EqualValues(t, 1, loaded.Stats().Calls)

	for range 4 {
		results = append(results, start(testenv.Context(t), t, client, rpc.Request{Method: opHold, FailFast: true}))
	}
	testenv.Eventually(t, func() bool { return len(small.held) == 1 && len(large.held) == 3 && client.Stats().Waiting == 1 })
	for _, server := range []*service{small, small, large, large, large} {
		require.NoError(t, testenv.Receive(t, server.held).Reply(nil))
	}
	for _, result := range results {
		require.NoError(t, testenv.Receive(t, result).err)
	}
}

func TestSpreadFollowsTheAddressesOfAName(t *testing.T) {
	testenv.RequireIPv6(t)
	l := rig.NewLoop(t, loop.Config{})
	first := serve(t, l, rpc.ServerConfig{})
	port := netip.MustParseAddrPort(first.address).Port()
	second := serveAt(t, l, rpc.ServerConfig{}, netip.AddrPortFrom(testenv.Host6(), port).String())
	dns := testenv.NewDNS(t, testenv.Host())
	_, service, _ := net.SplitHostPort(first.address)
	client := connect(t, l, spreading, net.JoinHostPort(dns.Name, service))
	call, result := hold(testenv.Context(t), t, client, first, rpc.Request{})

	dns.Answer(testenv.Host(), testenv.Host6())
	awaitPeers(t, client, 2)
	dns.Answer(testenv.Host6())
	awaitPeers(t, client, 1)
	requireEcho(t, client, 1)
	assert.EqualValues(t, 1, second.Stats().Calls)
	require.NoError(t, call.Reply(nil))
	require.NoError(t, testenv.Receive(t, result).err, "a call under way finishes where it is")
	testenv.Eventually(t, func() bool { return first.Stats().Clients == 0 })
}

func TestFailFastFailsOnlyWhileNoServerIsConnected(t *testing.T) {
	for _, config := range []rpc.ClientConfig{spreading, {MaxBackoff: spreading.MaxBackoff}} {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{MaxClientCalls: 1})
		client := connect(t, l, config, server.address)
		hold(testenv.Context(t), t, client, server, rpc.Request{})
		hasty := start(testenv.Context(t), t, client, rpc.Request{Method: opEcho, FailFast: true})
		patient := start(testenv.Context(t), t, client, rpc.Request{Method: opEcho})
		testenv.Eventually(t, func() bool { return client.Stats().Waiting == 2 })

		require.NoError(t, server.Close())
		assertFailed(t, testenv.Receive(t, hasty).err, rpc.ErrNotConnected, false)
		testenv.Eventually(t, func() bool {
			_, err := client.Do(testenv.Context(t), rpc.Request{Method: opEcho, FailFast: true})
			assertFailed(t, err, rpc.ErrNotConnected, false)
			return errors.Is(err, cmevents.ErrRejected) || errors.Is(err, syscall.ECONNREFUSED)
		})
		serveAgain(t, l, server.address)
		require.NoError(t, testenv.Receive(t, patient).err)
		must(client.Do(testenv.Context(t), rpc.Request{Method: opEcho, FailFast: true}))
	}
}
