package testenv

import (
	"runtime"
	"sync"
	"sync/atomic"
)

const busyGoroutines = 4

// Load starves the process of CPU: it leaves it one P, and runs four goroutines that never block. A
// test that uses one must not be parallel.
type Load struct {
	// timeSlices counts the times that the P has passed from one of the goroutines to another.
	timeSlices atomic.Int64
	stopping   atomic.Bool
	running    sync.WaitGroup
	// usualProcs is the value of GOMAXPROCS to restore.
	usualProcs int
}

// StartLoad starts a load, which the caller must stop.
func StartLoad() *Load {
	l := &Load{usualProcs: runtime.GOMAXPROCS(1)}
	var current atomic.Int32
	for id := range int32(busyGoroutines) {
		l.running.Go(func() {
			for !l.stopping.Load() {
				if current.Load() != id {
					current.Store(id)
					l.timeSlices.Add(1)
				}
			}
		})
	}
	return l
}

// Rounds returns how many time slices each of the goroutines has had, on average.
func (l *Load) Rounds() float64 { return float64(l.timeSlices.Load()) / busyGoroutines }

// Stop ends the goroutines, and gives the process its Ps back. It may be called more than once.
func (l *Load) Stop() {
	l.stopping.Store(true)
	l.running.Wait()
	runtime.GOMAXPROCS(l.usualProcs)
}
