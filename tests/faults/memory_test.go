package faults

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// limitMemory returns the server's flag for a limit, and the remedy that goes with it.
// Where nothing is pinned, the loop's own limit stands in for the kernel's.
func limitMemory(t *testing.T, bytes int) (flag, remedy string) {
	if testenv.Device(t).Info().Capabilities&verbs.CapPinsMemory != 0 {
		return fmt.Sprint("-memlock=", bytes), "ulimit -l"
	}
	return fmt.Sprint("-memory-limit=", bytes), "loop.Config.MemoryLimit"
}

// exchangeOnAll has one message in flight on every connection at once.
func exchangeOnAll(t *testing.T, clients []*client, size int) {
	t.Helper()
	ctx := testenv.Context(t)
	for _, c := range clients {
		require.NoError(t, c.send(ctx, size))
	}
	for _, c := range clients {
		require.NoError(t, c.settle(ctx))
	}
}

// This test is not parallel, because its load would upset those with time limits.
func TestOrdinaryUserServesHundredsOfConnectionsAndTheLargestMessage(t *testing.T) {
	limit, _ := limitMemory(t, 8<<20)
	l := rig.NewTidyLoop(t, loop.Config{})
	_, address := startServer(t, limit)
	began := time.Now()
	clients := make([]*client, 300)
	for batch := range slices.Chunk(clients, 20) {
		var dials sync.WaitGroup
		for i := range batch {
			dials.Go(func() {
				var err error
				batch[i], err = tryDial(testenv.Context(t), l, address, qpactor.Config{})
				assert.NoError(t, err)
			})
		}
		dials.Wait()
		require.False(t, t.Failed(), "a dial failed")
	}
	exchangeOnAll(t, clients, 2000)
	t.Log("connections served after", time.Since(began))

	// With no shared receive queue the server takes 1 KiB at a time, which is too slow to emulate for long.
	size := 64 << 20
	if testenv.Device(t).Info().Capabilities&verbs.CapWaitsForReceive == 0 {
		size = 9 << 20
	}
	exchangeOnAll(t, clients[:1], size)
	t.Log(size>>20, "MiB echoed after", time.Since(began))
	exchangeOnAll(t, clients, 8)
	require.NoError(t, l.Shutdown(testenv.Context(t)))
	assert.EqualValues(t, len(clients), l.Stats().Closed.Clean)
}

func TestAtTheMemoryLimitOnlyNewcomersAreRefused(t *testing.T) {
	t.Parallel()
	for _, raw := range []bool{false, true} {
		t.Run(protocolName(raw), func(t *testing.T) {
			t.Parallel()
			limit, remedy := limitMemory(t, 1<<20)
			l, config := rig.NewTidyLoop(t, loop.Config{}), qpactor.Config{Raw: raw}
			// On a shared receive queue a connection takes no memory of its own.
			child, address := startServer(t, limit, fmt.Sprint("-raw=", raw), "-shared-recv-depth=-1")
			var clients []*client
			var refusal error
			for refusal == nil {
				require.Less(t, len(clients), 200, "the limit was never reached")
				var c *client
				if c, refusal = tryDial(testenv.Context(t), l, address, config); refusal == nil {
					clients = append(clients, c)
				}
			}
			t.Logf("after %d connections: %v", len(clients), refusal)
			require.Greater(t, len(clients), 2)
			require.ErrorIs(t, refusal, cmevents.ErrRejected)
			if !raw {
				assert.ErrorIs(t, refusal, qpactor.ErrOverloaded)
				assert.ErrorContains(t, refusal, "memory")
			}
			assert.Contains(t, child.WaitFor("out of registered memory"), remedy)

			exchangeOnAll(t, clients, 4096)
			if !raw {
				exchangeOnAll(t, clients[:1], 1<<20)
			}
			clients[0].requireClosesCleanly(t)
			child.WaitFor("closed: <nil>")
			dial(t, l, address, config).requireWorks(t)
		})
	}
}

func TestManagedServerWorksUnderATinyMemoryLimit(t *testing.T) {
	t.Parallel()
	limit, _ := limitMemory(t, 256<<10)
	_, address := startServer(t, limit)
	c := dial(t, rig.NewTidyLoop(t, loop.Config{}), address, qpactor.Config{})
	exchangeOnAll(t, []*client{c}, 1<<20)
	c.requireWorks(t)
	c.requireClosesCleanly(t)
}
