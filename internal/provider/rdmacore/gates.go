//go:build cgo && linux

package rdmacore

import (
	"sync"
	"sync/atomic"
)

// gateCount lets 64 loops, with a PD and a completion channel each, share no gate.
const gateCount = 128

// gate is the number of one of a device's gates.
type gate uint8

// gates keeps a close apart from the posts and polls that may be inside the object. Those hold any one gate,
// and a close passes through them all. With a single lock, every poll of every loop would write to one cache line.
type gates struct {
	locks [gateCount]struct {
		sync.RWMutex
		// This keeps two locks off one line, and off the pair of lines that some CPUs fetch together.
		_ [128 - 24]byte
	}
	assigned atomic.Uint32
}

// assign deals out the gates in turn.
func (g *gates) assign() gate { return gate(g.assigned.Add(1) % gateCount) }

// lock returns the lock that a post or poll holds shared.
func (g *gates) lock(number gate) *sync.RWMutex { return &g.locks[number%gateCount].RWMutex }

// awaitHolders returns once all who held a gate at the call have let go of it.
func (g *gates) awaitHolders() {
	for number := range gate(gateCount) {
		lock := g.lock(number)
		lock.Lock()
		lock.Unlock() //nolint:staticcheck // only the wait matters
	}
}
