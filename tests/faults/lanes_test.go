package faults

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Connecting, disconnecting and destroying can each wait for the peer inside a kernel driver.
func TestCallsThatWaitForAStoppedPeerDelayNobody(t *testing.T) {
	for _, raw := range testenv.Forms(false, true) {
		t.Run(protocolName(raw), func(t *testing.T) {
			config := qpactor.Config{Raw: raw, RecvDepth: window, RecvSize: 4096}
			each := testenv.Scale(100, 30)
			l, healthy := rig.NewLoop(t, loop.Config{}), newLocalServer(t).listen(t, testenv.ListenAddr(), config).Addr().String()
			child, address := startServer(t, fmt.Sprint("-raw=", config.Raw))
			defer func() { assert.NoError(t, child.Process.Kill()) }()
			var toClose, toAbort []*client
			for range each {
				toClose, toAbort = append(toClose, dial(t, l, address, config)), append(toAbort, dial(t, l, address, config))
			}
			freeze(t, child)

			var dials sync.WaitGroup
			defer dials.Wait()
			cancelled, cancel := context.WithCancel(t.Context())
			pending, stop := context.WithCancel(t.Context())
			defer stop()
			for i := range each {
				for _, ctx := range []context.Context{cancelled, pending} {
					dials.Go(func() {
						_, err := tryDial(ctx, l, address, config)
						assert.Error(t, err)
					})
				}
				assert.NoError(t, toClose[i].Send(message(0, 1000)))
				assert.NoError(t, toClose[i].Close())
				toAbort[i].Abort(nil)
			}

			// Only the work of all those calls may hold a newcomer up, which is far less than one wait of each.
			for round := range 6 {
				if round == 3 {
					cancel()
				}
				began := time.Now()
				c := dial(t, l, healthy, config)
				c.requireWorks(t)
				c.requireClosesCleanly(t)
				require.Less(t, time.Since(began), time.Duration(testenv.Scale(2, 5))*time.Second, "a newcomer's whole life")
			}
			cancel()
			testenv.Eventually(t, func() bool { return l.Stats().SlowCallBacklog == 0 })
			require.Zero(t, l.Stats().BlockingShortages)
		})
	}
}
