package reactor

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestStandbyMissesNothingAndEndsWithTheLoad(t *testing.T) {
	for name, workers := range map[string]int{"pool": 2, "inline": 0} {
		t.Run(name, func(t *testing.T) {
			bell, err := sys.NewEventFD()
			require.NoError(t, err)
			t.Cleanup(func() { _ = bell.Close() })
			r, rung := newReactor(t, workers), make(chan struct{}, 1)
			_, err = r.Watch(int(bell), sys.Readable, func(sys.Readiness) {
				bell.Clear()
				rung <- struct{}{}
			})
			require.NoError(t, err)
			isServed := func() {
				bell.Raise()
				testenv.Receive(t, rung, "the descriptor's event")
				turns(t, r)
			}

			load := testenv.StartLoad()
			defer load.Stop()
			testenv.Eventually(t, func() bool {
				r.Post(func() { r.periodic.midExchange = true })
				return starved()
			})
			isServed()

			// The end must reach the worker even while a sender holds the turn.
			testenv.Eventually(t, r.turn.take)
			load.Stop()
			testenv.Eventually(t, func() bool {
				standby.mu.Lock()
				defer standby.mu.Unlock()
				return !starved() && standby.timerSetAt.IsZero()
			}, "the standby and its timer end")
			r.release()
			isServed()
		})
	}
}
