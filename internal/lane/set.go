package lane

import "slices"

// MaxBlocking is the width of the Blocking lane. Each call in it may hold a thread.
const MaxBlocking = 1024

// Set is a loop's lanes. They keep slow calls off the reactor, and each kind from
// queueing behind another. Only a job in Blocking may wait for a peer.
type Set struct {
	// Setup makes ids and QPs, and accepts.
	Setup *Lane
	// Teardown rejects, disconnects and destroys QPs, where that does not wait for the peer.
	Teardown *Lane
	// Memory registers and deregisters slabs.
	Memory *Lane
	// Blocking gives a goroutine of its own to each call that can wait in the kernel for a peer:
	// destroying an id, making an address handle, and kernel iWARP's connect, disconnect and destroy.
	Blocking *Lane
}

// NewSet makes idle lanes.
func NewSet() Set {
	return Set{Setup: New(8), Teardown: New(4), Memory: New(1), Blocking: New(MaxBlocking)}
}

func (s Set) all() []*Lane { return []*Lane{s.Setup, s.Teardown, s.Blocking, s.Memory} }

// Backlog returns how many jobs wait for their turn.
func (s Set) Backlog() (queued int) {
	for _, l := range s.all() {
		queued += l.Load().Queued
	}
	return queued
}

// Wait returns once every lane is idle, though jobs may hand work from one to another.
func (s Set) Wait() {
	for busy := true; busy; {
		for _, l := range s.all() {
			l.Wait()
		}
		busy = slices.ContainsFunc(s.all(), func(l *Lane) bool { return l.Load().Running > 0 })
	}
}
