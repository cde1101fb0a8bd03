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
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "cmatose", Main: main}) }

func startServer(t *testing.T, flags string) (*testenv.Child, netip.AddrPort) {
	server := testenv.Start(t, "cmatose", append(strings.Fields(flags), "-b", testenv.Host().String(), "-p0")...)
	return server, netip.MustParseAddrPort(server.WaitFor("listening on"))
}

func startClient(t *testing.T, server netip.AddrPort, flags string) *testenv.Child {
	return testenv.Start(t, "cmatose", append(strings.Fields(flags), "-s", server.Addr().String(), "-p", strconv.Itoa(int(server.Port())))...)
}

func TestExchange(t *testing.T) {
	const (
		serverTransfer = "initiating data transfers\ncompleting sends\nreceiving data transfers\ndata transfers complete\n"
		clientTransfer = "receiving data transfers\nsending replies\ndata transfers complete\n"
		migration      = "migrating to new event channel\n"
		closing        = "test complete\nreturn status 0\n"
	)
	for flags, want := range map[string]struct{ server, client string }{
		"-mc8":          {serverTransfer + migration, clientTransfer + migration},
		"-C30 -S100000": {serverTransfer, clientTransfer}, // more than the send queue takes at once
		"-S0":           {},
	} {
		t.Run(flags, func(t *testing.T) {
			server, address := startServer(t, flags)
			client := startClient(t, address, flags)
			assert.Zero(t, client.Wait())
			assert.Zero(t, server.Wait())
			assert.Equal(t, "cmatose: starting client\ncmatose: connecting\n"+want.client+closing, client.Output())
			assert.Equal(t, "cmatose: starting server\ncmatose: listening on "+address.String()+"\n"+
				want.server+"cmatose: disconnecting\ndisconnected\n"+closing, server.Output())
		})
	}
}

func TestTOSAndACKTimeoutReachTheQP(t *testing.T) {
	if testenv.Device(t).Info().Transport != verbs.TransportIB {
		t.Skip("an iWARP QP has neither attribute")
	}
	var o options
	require.NoError(t, o.flags().Parse([]string{"-t0x20", "-a18"}))
	l := rig.NewTidyLoop(t, loop.Config{})
	listener, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{Raw: true}, qpactor.Handler{})
	require.NoError(t, err)
	c, err := qpactor.Dial(testenv.Context(t), l, listener.Addr().String(), o.config(), qpactor.Handler{})
	require.NoError(t, err)
	attr, err := c.QP().Query()
	require.NoError(t, err)
	assert.EqualValues(t, 0x20, attr.Path.TrafficClass)
	assert.EqualValues(t, 18, attr.ACKTimeout)
}

func TestClosedPort(t *testing.T) {
	client := startClient(t, testenv.ClosedAddr(t), "")
	// As with the C tool, it depends on the transport whether an event reports it, and with which status.
	want, known := map[int]string{
		8:   "cmatose: event: RDMA_CM_EVENT_REJECTED, error: 8\n",
		145: "cmatose: event: RDMA_CM_EVENT_REJECTED, error: -111\n",
		255: "return status -1\n",
	}[client.Wait()]
	assert.True(t, known)
	assert.Contains(t, client.Output(), want)
	assert.Contains(t, client.Output(), "nobody listens there")
}

func TestClientGivesUpOnASilentServer(t *testing.T) {
	listener, err := qpactor.Listen(rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), qpactor.Config{Raw: true}, qpactor.Handler{})
	require.NoError(t, err)
	client := startClient(t, listener.Addr(), "--timeout 200ms")
	assert.Equal(t, 146, client.Wait())
	assert.Contains(t, client.Output(), "then nothing for 200ms")
	assert.Contains(t, client.Output(), "return status -110")
}

func TestAPeerThatLeavesEarlyIsAFailure(t *testing.T) {
	listener, err := qpactor.Listen(rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), qpactor.Config{Raw: true}, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			_ = c.Send([]byte("one"))
			_ = c.Close()
		},
	})
	require.NoError(t, err)
	client := startClient(t, listener.Addr(), "")
	assert.Equal(t, 255, client.Wait())
	assert.Contains(t, client.Output(), "disconnected early: of 10 messages each way, 0 were sent and 1 received")
}

func TestBadUsageExitsWith1(t *testing.T) {
	for flags, want := range map[string]string{
		"-c ten": "want a number from 1 to",
		"-f gid": "native InfiniBand addressing is not supported",
		"-P ib":  "native InfiniBand addressing is not supported",
	} {
		child := startClient(t, testenv.ClosedAddr(t), flags)
		assert.Equal(t, 1, child.Wait())
		assert.Contains(t, child.Output(), want)
		assert.Contains(t, child.Output(), "usage: cmatose")
	}
}
