package testenv

import (
	"runtime"
	"sync"
	"sync/atomic"
)

const computers = 4

// Load is four goroutines that compute, in a process that has one P meanwhile. A test that has one must not be parallel.
type Load struct {
	slices   atomic.Int64
	stopping atomic.Bool
	running  sync.WaitGroup
	procs    int
}

// StartLoad starts the goroutines.
func StartLoad() *Load {
	l := &Load{procs: runtime.GOMAXPROCS(1)}
	var current atomic.Int32
	for id := range int32(computers) {
		l.running.Go(func() {
			for !l.stopping.Load() {
				if current.Load() != id {
					current.Store(id)
					l.slices.Add(1)
				}
			}
		})
	}
	return l
}

// Rounds counts how often each of the goroutines has had a time slice.
func (l *Load) Rounds() float64 { return float64(l.slices.Load()) / computers }

// Stop ends the goroutines, and gives the process its Ps back. It may be repeated.
func (l *Load) Stop() {
	l.stopping.Store(true)
	l.running.Wait()
	runtime.GOMAXPROCS(l.procs)
}
