package networks

import (
	"context"
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// inTwoNamespaces serves one address outside and then inside a new network namespace, in which it leaves the test.
// Each server answers with its name.
func inTwoNamespaces(t *testing.T, serve func(l *loop.Loop, address, name string) netip.AddrPort) (*loop.Loop, string) {
	testenv.CheckLeaks(t)
	l := rig.NewLoop(t, loop.Config{})
	requireSockets(t)
	address := serve(l, testenv.ListenAddr(), "outside").String()
	testenv.EnterNetworkNamespace(t)
	serve(l, address, "inside")
	return l, address
}

func TestADialAndAListenerAreInTheCallersNamespace(t *testing.T) {
	l, address := inTwoNamespaces(t, func(l *loop.Loop, address, name string) netip.AddrPort {
		return must(qpactor.Listen(l, address, qpactor.Config{PrivateData: []byte(name)}, qpactor.Handler{})).Addr()
	})
	assert.Equal(t, "inside", string(rig.Dial(t, l, address, qpactor.Config{}, qpactor.Handler{}).PrivateData()))
}

func TestADialToLoopbackFindsNoRouteWhileThatIsDown(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	requireSockets(t)
	testenv.EnterNetworkNamespace(t)
	// Loopback is down in a namespace that is new.
	require.NoError(t, unix.Unshare(unix.CLONE_NEWNET))
	_, err := qpactor.Dial(testenv.Context(t), l, "127.0.0.1:7471", qpactor.Config{}, qpactor.Handler{})
	assert.ErrorIs(t, err, cmevents.ErrAddrNotResolved)
}

func TestAStreamIsDialledInTheCallersNamespace(t *testing.T) {
	l, address := inTwoNamespaces(t, func(l *loop.Loop, address, name string) netip.AddrPort {
		return must(qpactor.Listen(l, address, qpactor.Config{}, qpactor.Handler{OnOpen: func(c *qpactor.Conn) {
			assert.NoError(t, c.Send([]byte(name)))
			assert.NoError(t, c.Close())
		}})).Addr()
	})
	for way, fallback := range map[string]*rdmanet.Fallback{"alone": nil, "in turn": {}, "in a race": {Port: 1}} {
		c, err := (&rdmanet.Dialer{Loop: l, Fallback: fallback}).Dial("tcp", address)
		require.NoError(t, err, way)
		assert.Equal(t, "inside", string(must(io.ReadAll(c))), way)
		assert.NoError(t, c.Close())
	}

	// Only this namespace has that TCP server.
	plain := must(net.Listen("tcp", testenv.ListenAddr()))
	defer plain.Close()
	fallback := &rdmanet.Fallback{Port: plain.Addr().(*net.TCPAddr).AddrPort().Port()}
	c, err := (&rdmanet.Dialer{Loop: l, Fallback: fallback}).Dial("tcp", "127.0.0.1:1")
	require.NoError(t, err)
	assert.NoError(t, c.Close())
}

func TestAnRPCClientKeepsDiallingInTheNamespaceWhereItWasMade(t *testing.T) {
	var latest *rpc.Server
	serve := func(l *loop.Loop, address, name string) netip.AddrPort {
		server := must(rpc.NewServer(rpc.ServerConfig{}))
		t.Cleanup(func() { assert.NoError(t, server.Close()) })
		server.Handle(1, func(_ context.Context, call *rpc.Call) { _ = call.Reply([]byte(name)) })
		latest = server
		return must(server.Listen(l, address)).Addr()
	}
	l, address := inTwoNamespaces(t, serve)
	client := must(rpc.NewClient(l, rpc.ClientConfig{}, address))
	defer client.Close()
	assert.Equal(t, "inside", string(must(client.Call(testenv.Context(t), 1, make([]byte, 1<<20)))))
	testenv.Eventually(t, func() bool { return client.Stats().Conns == 2 }, "the bulk connection")

	require.NoError(t, latest.Shutdown(testenv.Context(t)))
	serve(l, address, "restarted inside")
	assert.Equal(t, "restarted inside", string(must(client.Call(testenv.Context(t), 1, nil))))
}
