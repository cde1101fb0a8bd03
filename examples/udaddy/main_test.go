package main

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "udaddy", Main: main}) }

func start(t *testing.T, flags string, more ...string) *testenv.Child {
	return testenv.Start(t, "udaddy", append(strings.Fields(flags), more...)...)
}

func startClient(t *testing.T, server netip.AddrPort, flags string) *testenv.Child {
	return start(t, flags, "-s", server.Addr().String(), "--port", strconv.Itoa(int(server.Port())))
}

func listen(t *testing.T, handler qpactor.EndpointHandler) *qpactor.Listener {
	testenv.Require(t, verbs.CapUD)
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, l.Close()) })
	listener, err := qpactor.ListenEndpoints(l, testenv.ListenAddr(), qpactor.EndpointConfig{}, handler)
	require.NoError(t, err)
	return listener
}

func TestTwoProcesses(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	const (
		serverTransfer = "receiving data transfers\nsending replies\ndata transfers complete\n"
		clientTransfer = "initiating data transfers\nreceiving data transfers\ndata transfers complete\n"
		closing        = "test complete\nreturn status 0\n"
	)
	for flags, want := range map[string]struct{ server, client string }{
		"-c20":               {serverTransfer, clientTransfer},
		"-C50 -S1024 -P udp": {serverTransfer, clientTransfer},
		"-S0":                {},
	} {
		t.Run(flags, func(t *testing.T) {
			server := start(t, flags, "-b", testenv.Host().String(), "--port=0")
			address := netip.MustParseAddrPort(server.WaitFor("listening on"))
			client := startClient(t, address, flags)
			assert.Zero(t, client.Wait())
			assert.Zero(t, server.Wait())
			assert.Equal(t, "udaddy: starting client\nudaddy: connecting\n"+want.client+closing, client.Output())
			assert.Equal(t, "udaddy: starting server\nudaddy: listening on "+address.String()+"\n"+want.server+closing, server.Output())
		})
	}
}

func TestTimeoutSaysHowManyArrived(t *testing.T) {
	replies := 0
	listener := listen(t, qpactor.EndpointHandler{OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
		assert.Equal(t, d.From.QPNumber, d.Immediate)
		replies++
		if replies <= 7 {
			assert.NoError(t, e.Send(d.From, d.Data))
		}
	}})
	client := startClient(t, listener.Addr(), "--timeout "+strconv.Itoa(testenv.Scale(1, 2)))
	assert.Equal(t, 146, client.Wait())
	assert.Contains(t, client.Output(), "7 of 10 datagrams arrived")
}

func TestFailuresHaveTheCToolsStatus(t *testing.T) {
	open := listen(t, qpactor.EndpointHandler{})
	refusing := listen(t, qpactor.EndpointHandler{OnRequest: func(*qpactor.EndpointRequest) {}})
	closed := listen(t, qpactor.EndpointHandler{})
	require.NoError(t, closed.Close())
	for want, test := range map[string]struct {
		child  *testenv.Child
		status int
	}{
		"event: RDMA_CM_EVENT_UNREACHABLE, error: 1":       {startClient(t, closed.Addr(), ""), 1},
		"event: RDMA_CM_EVENT_UNREACHABLE, error: 2":       {startClient(t, refusing.Addr(), ""), 2},
		"message_size 5000 is larger than active mtu 1024": {startClient(t, open.Addr(), "-S5000"), 234},
	} {
		assert.Equal(t, test.status, test.child.Wait())
		assert.Contains(t, test.child.Output(), "udaddy: "+want)
	}
}

func TestDeviceWithoutUD(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapUD) {
		t.Skip("the device has UD")
	}
	server := start(t, "")
	assert.Equal(t, 255, server.Wait())
	assert.Contains(t, server.Output(), "datagrams (UD)")
}
