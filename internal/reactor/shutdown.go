package reactor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// ErrClosed is the error of a loop that is shutting down, or has.
var ErrClosed = queues.ErrClosed

// Member is something that must end before its loop does. Its methods may be
// called from any goroutine, more than once, and must not block.
type Member interface {
	// Shutdown begins a graceful end.
	Shutdown()
	// Abort begins an immediate one.
	Abort(cause error)
}

type members struct {
	mu      sync.Mutex
	all     map[Member]struct{}
	closing bool
	// aborted is the cause with which a deadline cut members short.
	aborted error

	// begun is closed when closing is set, and done when everything is released.
	begun, done chan struct{}
	err         error
}

func (m *members) init() {
	m.all, m.begun, m.done = map[Member]struct{}{}, make(chan struct{}), make(chan struct{})
}

// Join keeps the reactor running until m leaves. It fails once a shutdown has begun.
func (r *Reactor) Join(m Member) error {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	if r.members.closing {
		return ErrClosed
	}
	r.members.all[m] = struct{}{}
	return nil
}

// Leave says that m holds nothing more, and has run its last callback.
func (r *Reactor) Leave(m Member) {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	before := len(r.members.all)
	delete(r.members.all, m)
	if r.members.closing && before > 0 && len(r.members.all) == 0 {
		r.Post(r.windDown)
	}
}

// Closing reports whether a shutdown has begun.
func (r *Reactor) Closing() bool {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	return r.members.closing
}

// ShutdownBegun is closed when a shutdown begins, before any member is told.
func (r *Reactor) ShutdownBegun() <-chan struct{} { return r.members.begun }

// Members returns how many members are left.
func (r *Reactor) Members() int {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	return len(r.members.all)
}

// BeginShutdown asks every member to end, and aborts those left when ctx does.
func (r *Reactor) BeginShutdown(ctx context.Context) {
	r.members.mu.Lock()
	first := !r.members.closing
	if first {
		r.members.closing = true
		close(r.members.begun)
	}
	all := slices.Collect(maps.Keys(r.members.all))
	r.members.mu.Unlock()
	if first {
		for _, m := range all {
			m.Shutdown()
		}
		if len(all) == 0 {
			r.Post(r.windDown)
		}
	}
	if ctx.Done() != nil {
		go func() {
			select {
			case <-ctx.Done():
				r.abortAll(context.Cause(ctx))
			case <-r.members.done:
			}
		}()
	}
}

func (r *Reactor) abortAll(why error) {
	cause := fmt.Errorf("%w, and its time to drain ran out: %w", ErrClosed, why)
	r.members.mu.Lock()
	all := slices.Collect(maps.Keys(r.members.all))
	if len(all) > 0 && r.members.aborted == nil {
		r.members.aborted = fmt.Errorf("shut down loop: aborted %d that had not ended in time: %w", len(all), why)
	}
	r.members.mu.Unlock()
	for _, m := range all {
		m.Abort(cause)
	}
}

// Done is closed when the reactor has released everything.
func (r *Reactor) Done() <-chan struct{} { return r.members.done }

// Err says how the shutdown went. Call it after Done.
func (r *Reactor) Err() error { return r.members.err }

// windDown runs when the last member has left. The reactor goes on turning
// until the lanes, which post their results to it, are empty.
func (r *Reactor) windDown() {
	go func() {
		r.Lanes.Wait()
		r.Post(func() { r.stopping = true })
	}()
}

// stop is the last thing that the reactor does.
func (r *Reactor) stop() {
	r.sweep.stop()
	r.Queues.Seal()
	r.postMu.Lock()
	r.stopped = true
	r.postMu.Unlock()
	for r.hasPosted.Load() || r.dirty.Load() != nil {
		r.runPosted()
		r.flushDirty()
	}
	r.publishTraffic()
	r.Queues.Close()
	r.Lanes.Wait()
	err := errors.Join(r.Queues.Err(), r.closeEpoll(), r.closeCM())
	r.Scheduler.Close()

	r.members.mu.Lock()
	r.members.err = errors.Join(r.members.aborted, err)
	r.members.mu.Unlock()
	close(r.members.done)
}

// patience is how long a wait goes on after its deadline while no member ends.
const patience = 3 * time.Second

// Wait waits for a shutdown that was begun with ctx.
func (r *Reactor) Wait(ctx context.Context) error {
	select {
	case <-r.Done():
		return r.Err()
	case <-ctx.Done():
	}
	ticker := time.NewTicker(patience)
	defer ticker.Stop()
	for before := r.Members(); ; {
		select {
		case <-r.Done():
			return r.Err()
		case <-ticker.C:
		}
		left := r.Members()
		if left == before && left > 0 {
			return fmt.Errorf("shut down loop: %d are stuck in a callback or in the kernel, and the loop will end when they do "+
				"(from a handler, use BeginShutdown): %w", left, context.Cause(ctx))
		}
		before = left
	}
}
