//go:build cgo && linux

package nics

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestTheRNRTimerIsShortBeforeThePeerCanSend(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		for _, config := range []qpactor.Config{{}, {Raw: true}} {
			c, _ := connectEcho(t, l, config)
			c.echo(t, 100)
		}
		require.Zero(t, observe().slowRNRQPs)
	}, mlx5IB, irdmaRoCE)
}

func TestTheRNRTimerIsTheCMsOwnUnlessOneIsAskedFor(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		connectBare(t)
		require.Equal(t, 2, observe().slowRNRQPs)
	}, mlx5IB)
}

func TestAStaleRejectionIsDialledOnceMore(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		inject(faults{staleRequests: 1})
		must(dialEcho(t, l, ln, qpactor.Config{})).echo(t, 100)
		require.Zero(t, l.Stats().FailedDials)

		inject(faults{staleRequests: 3})
		_, err := dialEcho(t, l, ln, qpactor.Config{})
		require.ErrorIs(t, err, cmevents.ErrRejected)
		require.Equal(t, 4, observe().requests)
	}, mlx5IB)
}

func TestABoundListenerFollowsABondsFailOver(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		first, addr := must(dialEcho(t, l, ln, qpactor.Config{})), ln.Addr()
		for range 3 {
			failOver()
			var c client
			require.Eventually(t, func() bool {
				var err error
				c, err = dialEcho(t, l, ln, qpactor.Config{})
				return err == nil
			}, 30*time.Second, time.Millisecond)
			c.echo(t, 100)
		}
		first.echo(t, 100)
		require.NoError(t, ln.Err())
		require.Equal(t, addr, ln.Addr())
	}, mlx5RoCE)
}

func TestAListenerThatCannotFollowAFailOverEndsWithThatCause(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		closed, _ := serveEcho(t, l, qpactor.Config{})
		inject(faults{addressGone: true})
		failOver()
		require.NoError(t, closed.Close())
		require.Eventually(t, func() bool { return ln.Err() != nil }, symptomWait, time.Millisecond)
		require.ErrorContains(t, ln.Err(), "its address moved in a fail-over")
		require.ErrorIs(t, closed.Err(), net.ErrClosed)
	}, mlx5RoCE)
}

func TestAWildcardListenerWarnsIfNoPortIsActive(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		core, logs := observer.New(zap.WarnLevel)
		l := openLoop(t, loop.Config{Logger: zap.New(core)})
		must(qpactor.Listen(l, ":0", qpactor.Config{}, qpactor.Handler{}))
		require.Zero(t, logs.Len())
		inject(faults{portDown: true})
		must(qpactor.Listen(l, ":0", qpactor.Config{}, qpactor.Handler{}))
		require.Equal(t, 1, logs.FilterMessageSnippet("no RDMA port is up").Len())
	}, mlx5RoCE)
}
