package lane

import "slices"

// These are the widths of a loop's lanes. Set-up, teardown and registration wait for no peer, so a
// few goroutines serve them.
const (
	setupWidth    = 8
	teardownWidth = 4
	memoryWidth   = 1

	// MaxBlocking is the width of the Blocking lane. It is wide so that calls which are stuck on
	// their peers delay no others, and bounded because each of them may hold a thread.
	MaxBlocking = 1024
)

// Set is a loop's lanes. There is one for each kind of slow call, so that no kind queues behind
// another. Only a job on Blocking may wait for a peer. Any goroutine may use a Set.
type Set struct {
	// Setup makes ids and QPs, and accepts connections.
	Setup *Lane
	// Teardown rejects, disconnects and destroys QPs, where that does not wait for the peer.
	Teardown *Lane
	// Memory registers and deregisters slabs.
	Memory *Lane
	// Blocking gives a goroutine of its own to each call that can wait in the kernel for a peer:
	// destroying an id, making an address handle, and kernel iWARP's connect, disconnect and
	// destroy.
	Blocking *Lane
}

// NewSet makes a set of idle lanes.
func NewSet() Set {
	return Set{
		Setup:    New(setupWidth),
		Teardown: New(teardownWidth),
		Memory:   New(memoryWidth),
		Blocking: New(MaxBlocking),
	}
}

// Backlog returns how many jobs wait for a goroutine, on all the lanes together.
func (s Set) Backlog() (queued int) {
	for _, l := range s.all() {
		queued += l.Load().Queued
	}
	return queued
}

// Wait returns once every lane is idle. A job may start another on a lane that has already been
// waited for, so Wait goes round until it finds none running.
func (s Set) Wait() {
	isBusy := func(l *Lane) bool { return l.Load().Running > 0 }
	for {
		for _, l := range s.all() {
			l.Wait()
		}
		if !slices.ContainsFunc(s.all(), isBusy) {
			return
		}
	}
}

func (s Set) all() []*Lane { return []*Lane{s.Setup, s.Teardown, s.Blocking, s.Memory} }
