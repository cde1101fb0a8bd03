package main

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "manualqp", Main: main}) }

func TestTwoProcessesPassAMessageEachWay(t *testing.T) {
	testenv.Require(t, verbs.CapManualConnect)
	server := testenv.Start(t, "manualqp", "-listen", testenv.ListenAddr(), "-message", "from the server", "-timeout", "1m")
	client := testenv.Start(t, "manualqp", "-dial", server.WaitFor("listening on"), "-timeout", "1m")
	assert.Equal(t, `"from the server"`, client.WaitFor("received"))
	assert.Equal(t, `"hello"`, server.WaitFor("received"))
	assert.Regexp(t, `(?s)INIT.*RTR.*RTS`, client.Output())
	assert.Zero(t, client.Wait())
	assert.Zero(t, server.Wait())
}

func TestAMissingCompletionIsExplained(t *testing.T) {
	testenv.Require(t, verbs.CapManualConnect)
	ports, err := usablePorts()
	require.NoError(t, err)
	for name, c := range map[string]struct {
		connects      bool
		timeout, want string
	}{
		"the peer stays in RESET": {false, "1m", `(?s)retries exceeded.*not yet in RTR.*is in ERROR`},
		"the peer never sends":    {true, "3s", `(?s)no completion for the receive.*has not sent.*is in RTS`},
	} {
		t.Run(name, func(t *testing.T) {
			e, err := newEndpoint(ports, testenv.Host())
			require.NoError(t, err)
			defer func() { assert.NoError(t, e.close()) }()
			server := testenv.Start(t, "manualqp", "-listen", testenv.ListenAddr(), "-timeout", c.timeout)
			conn, err := net.Dial("tcp", server.WaitFor("listening on"))
			require.NoError(t, err)
			defer conn.Close()
			peer, err := swap(conn, e.local)
			require.NoError(t, err)
			if c.connects {
				require.NoError(t, e.connect(peer))
			}
			require.NoError(t, barrier(conn))
			assert.Equal(t, 1, server.Wait())
			assert.Regexp(t, c.want, server.Output())
		})
	}
}

func TestADeviceThatNeedsTheCMSaysSo(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapManualConnect) {
		t.Skip("the device connects by hand")
	}
	child := testenv.Start(t, "manualqp", "-listen", testenv.ListenAddr())
	assert.Equal(t, 1, child.Wait())
	assert.Contains(t, child.Output(), "only through the connection manager")
}

func TestUsage(t *testing.T) {
	child := testenv.Start(t, "manualqp")
	assert.Equal(t, 2, child.Wait())
	assert.Contains(t, child.Output(), "give one of -listen and -dial")
}
