//go:build cgo && linux

package rdmacore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoGateIsDealtTwiceWhileOthersAreFree(t *testing.T) {
	var g gates
	dealt := map[gate]bool{}
	for range gateCount {
		dealt[g.assign()] = true
	}
	assert.Len(t, dealt, gateCount)
}

func TestACloseWaitsForTheHolderOfAnyGate(t *testing.T) {
	var g gates
	for number := range gate(gateCount) {
		held, passed := g.lock(number), make(chan struct{})
		held.RLock()
		go func() {
			g.awaitHolders()
			close(passed)
		}()
		// A lock turns readers away only while a writer waits for it.
		require.Eventually(t, func() bool {
			free := held.TryRLock()
			if free {
				held.RUnlock()
			}
			return !free
		}, 30*time.Second, 100*time.Microsecond, "gate %d", number)
		held.RUnlock()
		<-passed
	}
}

// BenchmarkGates holds and lets go of a gate on every CPU, as loops that poll do.
func BenchmarkGates(b *testing.B) {
	var g gates
	run := func(choose func() gate) func(*testing.B) {
		return func(b *testing.B) {
			b.RunParallel(func(pb *testing.PB) {
				for lock := g.lock(choose()); pb.Next(); {
					lock.RLock()
					lock.RUnlock() //nolint:staticcheck // the pair is what is measured
				}
			})
		}
	}
	b.Run("shared", run(func() gate { return 0 }))
	b.Run("own", run(g.assign))
}
