//go:build cgo && linux

package nics

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const offersSoft = "RDMALOOP_PROVIDER=soft"

func TestAutoIgnoresADeviceWithoutRC(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		require.True(t, l.Provider().Fallback())
		require.Equal(t, "this machine has no RDMA device with RC connections, only nic0", l.Provider().Reason())
		c, _ := connectEcho(t, l, qpactor.Config{})
		c.echo(t, 100)

		_, err := loop.New(loop.Config{Provider: verbs.RDMACore})
		require.ErrorContains(t, err, "nic0: it has no RC connections")
		require.ErrorContains(t, err, offersSoft)
	}, efa)
}

// addEFA shows one more device in the child's own sysfs.
func addEFA(t *testing.T) {
	t.Helper()
	require.NoError(t, os.Mkdir("/sys/class/infiniband/efa_0", 0o755))
	require.NoError(t, os.WriteFile("/sys/class/infiniband/efa_0/node_type", []byte(efa.nodeType), 0o644))
}

func TestAutoTakesTheDeviceThatHasRC(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		addEFA(t)
		p := must(verbs.Open(verbs.Auto))
		require.Equal(t, verbs.RDMACore, p.Name())
		require.Equal(t, "this machine has nic0", p.Reason())
	}, mlx5RoCE)
}

func TestADownPortIsAnErrorThatOffersTheEmbeddedProvider(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		inject(faults{portDown: true})
		l := openLoop(t, loop.Config{})
		require.Equal(t, verbs.RDMACore, l.Provider().Name())
		for _, address := range []string{host + ":7471", "127.0.0.1:7471"} {
			_, err := qpactor.Dial(patient(t), l, address, qpactor.Config{}, qpactor.Handler{})
			require.ErrorContains(t, err, "no RDMA port is up")
			require.ErrorContains(t, err, offersSoft)
		}
	}, mlx5RoCE)
}

func TestAZeroGUIDIsAnErrorAndNotACrash(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		t.Setenv("IMITATE_ZERO_GUID", "1")
		l := openLoop(t, loop.Config{})
		_, err := qpactor.Dial(patient(t), l, host+":7471", qpactor.Config{}, qpactor.Handler{})
		require.ErrorContains(t, err, "nic0 has a node GUID of 0")
		_, err = qpactor.Listen(l, host+":7471", qpactor.Config{}, qpactor.Handler{})
		require.ErrorContains(t, err, "nic0 has a node GUID of 0")
	}, mlx5IB)
}

func TestARequestWithoutADeviceIsRefusedAndTheListenerLives(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		inject(faults{requestsLackDevice: true})
		_, err := dialEcho(t, l, ln, qpactor.Config{})
		require.ErrorIs(t, err, cmevents.ErrRejected)
		inject(faults{})
		must(dialEcho(t, l, ln, qpactor.Config{})).echo(t, 100)
	}, mlx5IB)
}
