package main

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "rping", Main: main}) }

func startServer(t *testing.T, flags ...string) (*testenv.Child, netip.AddrPort) {
	server := testenv.Start(t, "rping", append(flags, "-s", "-a", testenv.Host().String(), "-p0")...)
	return server, netip.MustParseAddrPort(server.WaitFor("listening on"))
}

func startClient(t *testing.T, server netip.AddrPort, flags ...string) *testenv.Child {
	return testenv.Start(t, "rping", append(flags, "-c", "-a", server.Addr().String(), "-p", strconv.Itoa(int(server.Port())))...)
}

func TestPingsComeBack(t *testing.T) {
	server, address := startServer(t, "-v")
	client := startClient(t, address, "-vVC2", "-S23")
	assert.Zero(t, client.Wait())
	assert.Zero(t, server.Wait())
	assert.Equal(t, "ping data: rdma-ping-0: ABCDEFGHI\nping data: rdma-ping-1: BCDEFGHIJ\nclient DISCONNECT EVENT...\n", client.Output())
	assert.Equal(t, "BCDEFGHIJ", server.WaitFor("server ping data: rdma-ping-1:"))
}

func TestPersistentServerOutlivesBadClients(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{})
	server, address := startServer(t, "-P")
	for want, message := range map[string][]byte{
		"a message of 3 bytes came":          {1, 2, 3},
		"the client offers 4294967295 bytes": encodeRemote(qpactor.Remote{Length: 1<<32 - 1}),
	} {
		c, err := qpactor.Dial(testenv.Context(t), l, address.String(), qpactor.Config{Raw: true}, qpactor.Handler{})
		require.NoError(t, err)
		require.NoError(t, c.Send(message))
		server.WaitFor(want)
	}
	assert.Zero(t, startClient(t, address, "-VC3", "-S65535").Wait())
}

func TestValidationCatchesAServerThatMovesNothing(t *testing.T) {
	listener, err := qpactor.Listen(rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), qpactor.Config{Raw: true}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) { _ = c.Send(m.Data) },
	})
	require.NoError(t, err)
	client := startClient(t, listener.Addr(), "-VC1")
	assert.Equal(t, 255, client.Wait())
	assert.Contains(t, client.Output(), "data mismatch in ping 0")
}

func TestBadUsageExitsWith22(t *testing.T) {
	for _, line := range []string{"", "-c", "-c -S 22"} {
		child := testenv.Start(t, "rping", strings.Fields(line)...)
		assert.Equal(t, 22, child.Wait(), line)
		assert.Contains(t, child.Output(), "usage: rping", line)
	}
}

func TestAPeersControlBytesAreQuoted(t *testing.T) {
	assert.Equal(t, `a\b`, printable([]byte("a\\b\x00rest")))
	assert.Equal(t, `"\x1b[2J"`, printable([]byte("\x1b[2J")))
}
