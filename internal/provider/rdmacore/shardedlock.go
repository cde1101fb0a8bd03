//go:build cgo && linux

package rdmacore

import (
	"sync"
	"sync/atomic"
	"unsafe"
)

// shardCount is enough for 64 event loops, each with a PD and a completion channel, to share no
// shard.
const shardCount = 128

// shard is the number of one of the locks in a shardedLock.
type shard uint8

// shardedLock lets a Close wait for the posts and polls that may be inside the object. A post or
// poll read-locks one shard, and a Close locks and unlocks each shard in turn. With a single lock,
// every poll of every loop would write to the same cache line.
type shardedLock struct {
	locks [shardCount]struct {
		sync.RWMutex
		// The padding gives each lock its own pair of cache lines, since some CPUs fetch lines in
		// pairs.
		_ [128 - unsafe.Sizeof(sync.RWMutex{})]byte
	}
	assigned atomic.Uint32
}

// assign hands out the shards in rotation.
func (s *shardedLock) assign() shard { return shard(s.assigned.Add(1) % shardCount) }

// lock returns a shard's lock, which a post or poll read-locks.
func (s *shardedLock) lock(number shard) *sync.RWMutex { return &s.locks[number%shardCount].RWMutex }

// awaitHolders returns once everyone who held a shard at the time of the call has released it.
func (s *shardedLock) awaitHolders() {
	for number := range shard(shardCount) {
		lock := s.lock(number)
		lock.Lock()
		lock.Unlock() //nolint:staticcheck // only the wait matters
	}
}
