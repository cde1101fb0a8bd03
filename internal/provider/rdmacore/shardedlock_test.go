//go:build cgo && linux

package rdmacore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNoShardIsDealtTwiceWhileOthersAreFree(t *testing.T) {
	var g shardedLock
	dealt := map[shard]bool{}
	for range shardCount {
		dealt[g.assign()] = true
	}
	assert.Len(t, dealt, shardCount)
}

func TestACloseWaitsForTheHolderOfAnyShard(t *testing.T) {
	var g shardedLock
	for number := range shard(shardCount) {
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
		}, 30*time.Second, 100*time.Microsecond, "shard %d", number)
		held.RUnlock()
		<-passed
	}
}

// BenchmarkShardedLock holds and lets go of a shard on every CPU, as loops that poll do.
func BenchmarkShardedLock(b *testing.B) {
	var g shardedLock
	run := func(choose func() shard) func(*testing.B) {
		return func(b *testing.B) {
			b.RunParallel(func(pb *testing.PB) {
				for lock := g.lock(choose()); pb.Next(); {
					lock.RLock()
					lock.RUnlock() //nolint:staticcheck // the pair is what is measured
				}
			})
		}
	}
	b.Run("shared", run(func() shard { return 0 }))
	b.Run("own", run(g.assign))
}
