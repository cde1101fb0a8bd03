//go:build cgo && linux

package nics

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// openLoops returns one loop to dial from, and one with config. Both end before either is checked for pinned memory.
func openLoops(t *testing.T, config loop.Config) (here, there *loop.Loop) {
	t.Helper()
	here, there = openLoop(t, loop.Config{}), openLoop(t, config)
	t.Cleanup(func() { closeLoop(here) })
	return here, there
}

func closeLoop(l *loop.Loop) {
	_ = l.Close() // Its connections may be aborted.
	<-l.Done()
}

// dialUntilASpareIsMade takes two dials, unless the machine stalls between them. No other QP stays in RESET.
func dialUntilASpareIsMade(t *testing.T, l *loop.Loop, ln *qpactor.Listener, config qpactor.Config) {
	t.Helper()
	require.Eventually(t, func() bool {
		if observe().resetQPs > 0 {
			return true
		}
		_, err := dialEcho(t, l, ln, config)
		assert.NoError(t, err)
		return false
	}, symptomWait, 20*time.Millisecond)
}

func TestARequestThatFollowsOthersFindsItsQPMade(t *testing.T) {
	on(t, func(t *testing.T, n nic) {
		here, there := openLoops(t, loop.Config{})
		for _, config := range []qpactor.Config{{RecvSize: 1 << 10}, {Raw: true}} {
			accepted, handler := make(chan uint32, 1), newInbox().echoing()
			handler.OnOpen = func(c *qpactor.Conn) { accepted <- c.QP().Number() }
			ln := must(qpactor.Listen(there, host+":0", config, handler))
			// The imitation numbers its QPs in order, and a dialler makes its own before it asks.
			for madeAhead, dials := 0, 0; madeAhead < 3; dials++ {
				require.Less(t, dials, 20, "too few QPs were made ahead")
				before := observe().eceQPs
				c := must(dialEcho(t, here, ln, config))
				c.echo(t, 100)
				if <-accepted < c.QP().Number() {
					madeAhead++
				}
				if n == mlx5RoCE {
					require.Equal(t, before+2, observe().eceQPs)
				}
			}
			require.NoError(t, ln.Close())
			require.Zero(t, observe().resetQPs, "the spares end with their listener")
		}
	}, withRC...)
}

func TestSparesGoWhenRequestsStopAndALoneRequestGetsNone(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		here, there := openLoops(t, loop.Config{})
		ln, _ := serveEcho(t, there, qpactor.Config{})
		dialUntilASpareIsMade(t, here, ln, qpactor.Config{})
		withSpare := there.Stats().RegisteredBytes
		require.Eventually(t, func() bool { return observe().resetQPs == 0 }, symptomWait, time.Millisecond)
		require.Eventually(t, func() bool { return there.Stats().RegisteredBytes < withSpare }, symptomWait, time.Millisecond)

		before := observe().madeQPs
		must(dialEcho(t, here, ln, qpactor.Config{})).echo(t, 100)
		require.NoError(t, ln.Close())
		assert.Equal(t, before+2, observe().madeQPs)
	}, mlx5RoCE)
}

// Each connection has a config of its own, so no spare ever fits, and a loop that is not the listener's.
func TestSparesAreBoundedAndEndWithTheirLoop(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		core, logs := observer.New(zap.WarnLevel)
		here, tenant := openLoops(t, loop.Config{Logger: zap.New(core)})
		var depth atomic.Int32
		handler := newInbox().echoing()
		handler.OnRequest = func(r *qpactor.Request) {
			_, err := r.AcceptWith(qpactor.AcceptOptions{Loop: tenant, Config: &qpactor.Config{SendDepth: 4 + int(depth.Add(1))}})
			assert.NoError(t, err)
		}
		ln := must(qpactor.Listen(here, host+":0", qpactor.Config{}, handler))
		dialUntilASpareIsMade(t, here, ln, qpactor.Config{})
		for range 20 {
			must(dialEcho(t, here, ln, qpactor.Config{})).echo(t, 100)
		}
		assert.LessOrEqual(t, observe().resetQPs, 8)

		closeLoop(tenant)
		assert.Zero(t, observe().resetQPs)
		assert.Zero(t, logs.FilterMessageSnippet("could not").Len(), "%v", logs.All())
	}, mlx5RoCE, cxgb4)
}

func TestASpareGivesWayWhenTheDeviceIsOutOfQPs(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		here, there := openLoops(t, loop.Config{})
		busy, _ := serveEcho(t, there, qpactor.Config{})
		other, _ := serveEcho(t, there, qpactor.Config{Raw: true})
		dialUntilASpareIsMade(t, here, busy, qpactor.Config{})
		seen := observe()
		inject(faults{mostQPs: seen.openQPs - seen.resetQPs + 2})
		c, err := dialEcho(t, here, other, qpactor.Config{Raw: true})
		require.NoError(t, err)
		c.echo(t, 100)
	}, mlx5RoCE)
}

func TestASpareGivesWayWhenMemoryIsShort(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		const limit = 2 << 20
		here, there := openLoops(t, loop.Config{MemoryLimit: limit})
		config := qpactor.Config{Raw: true, RecvDepth: 1, SendDepth: 256}
		ln, _ := serveEcho(t, there, config)
		dialUntilASpareIsMade(t, here, ln, config)
		withSpare := there.Stats().RegisteredBytes

		// Regions may take three quarters of the limit, so this needs some of what the spare holds.
		_, err := qpactor.Register(make([]byte, limit/4*3-withSpare+16<<10), 0, there)
		require.NoError(t, err)
		assert.Zero(t, observe().resetQPs)
	}, mlx5RoCE)
}
