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

// A shutdown goes through these steps, which stand in this order below. BeginShutdown asks the
// loop's members, such as its connections and listeners, to end. When the last member has left,
// stopAfterLanes waits for the lanes, and tells the worker to leave its loop. Then stop releases
// everything, and closes Done.
//
// Any goroutine may call the exported methods of this file.

// stuckAfter is how long Wait goes on after its context has ended, while no member leaves.
const stuckAfter = 3 * time.Second

// ErrClosed is the error of a loop whose shutdown has begun.
var ErrClosed = queues.ErrClosed

// Member is something that must end before its loop does. Its methods may be called from any
// goroutine and more than once, and must not block.
type Member interface {
	// Shutdown begins a graceful end.
	Shutdown()
	// Abort begins an immediate end.
	Abort(cause error)
}

// members is the loop's members, and the state of its shutdown. The two channels never change, and
// mu guards the other fields. Once done is closed, err may be read without the lock.
type members struct {
	mu      sync.Mutex
	all     map[Member]struct{}
	closing bool
	// timeIsUp is set once a shutdown's context has ended.
	timeIsUp bool
	// abortErr says how many members were aborted when a shutdown's context ended, if any were.
	abortErr error

	// begun is closed when closing is set, and done is closed when everything has been released.
	begun, done chan struct{}
	// err is the result of the shutdown.
	err error
}

func (m *members) init() {
	m.all = map[Member]struct{}{}
	m.begun = make(chan struct{})
	m.done = make(chan struct{})
}

func (m *members) count() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.all)
}

func (m *members) ranOutOfTime() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.timeIsUp
}

// Join keeps the reactor running until member leaves. It fails once a shutdown has begun.
func (r *Reactor) Join(member Member) error {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	if r.members.closing {
		return ErrClosed
	}
	r.members.all[member] = struct{}{}
	return nil
}

// BeginShutdown asks every member to end, and returns at once. The members that are left when ctx
// ends are aborted. It may be called more than once, and the members are then aborted as soon as
// any of those contexts ends.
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
		for _, member := range all {
			member.Shutdown()
		}
		if len(all) == 0 {
			r.Post(r.stopAfterLanes)
		}
	}
	if ctx.Done() != nil {
		go r.abortWhenDone(ctx)
	}
}

// Closing reports whether a shutdown has begun.
func (r *Reactor) Closing() bool {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	return r.members.closing
}

// ShutdownBegun returns a channel that is closed when a shutdown begins, before any member is told.
func (r *Reactor) ShutdownBegun() <-chan struct{} { return r.members.begun }

// abortWhenDone aborts every member that is left when ctx ends, unless the loop has ended first.
func (r *Reactor) abortWhenDone(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-r.members.done:
		return
	}
	why := context.Cause(ctx)
	cause := fmt.Errorf("%w, and its time to drain ran out: %w", ErrClosed, why)
	r.members.mu.Lock()
	r.members.timeIsUp = true
	all := slices.Collect(maps.Keys(r.members.all))
	unended := countUnended(all)
	if unended > 0 && r.members.abortErr == nil {
		r.members.abortErr = fmt.Errorf("shut down loop: aborted %d that had not ended in time: %w", unended, why)
	}
	r.members.mu.Unlock()
	for _, member := range all {
		member.Abort(cause)
	}
}

// countUnended leaves out the lingering ids, because their connections have ended.
func countUnended(all []Member) (count int) {
	for _, member := range all {
		if _, lingers := member.(*lingeringID); !lingers {
			count++
		}
	}
	return count
}

// Leave says that member holds nothing more, and has run its last callback. It may be called again
// for the same member.
func (r *Reactor) Leave(member Member) {
	r.members.mu.Lock()
	defer r.members.mu.Unlock()
	before := len(r.members.all)
	delete(r.members.all, member)
	wasLast := before > 0 && len(r.members.all) == 0
	if r.members.closing && wasLast {
		r.Post(r.stopAfterLanes)
	}
}

// stopAfterLanes tells the worker to stop once the lanes are idle. Until then it must go on making
// passes, because the lanes post their results to it.
func (r *Reactor) stopAfterLanes() {
	go func() {
		r.Lanes.Wait()
		r.Post(func() { r.stopping = true })
	}()
}

// stop releases everything. It inherits the turn from the worker, and never frees it.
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
	queuesErr := r.Queues.Err()
	epollErr := r.closeEpoll()
	cmErr := r.closeCM()
	r.Scheduler.Close()

	r.members.mu.Lock()
	r.members.err = errors.Join(r.members.abortErr, queuesErr, epollErr, cmErr)
	r.members.mu.Unlock()
	close(r.members.done)
}

// Done returns a channel that is closed when the reactor has released everything.
func (r *Reactor) Done() <-chan struct{} { return r.members.done }

// Err returns the result of the shutdown. Call it only after Done has been closed.
func (r *Reactor) Err() error { return r.members.err }

// Wait waits for a shutdown that was begun with ctx, and returns its result. After ctx has ended,
// it gives up once no member has left for stuckAfter.
func (r *Reactor) Wait(ctx context.Context) error {
	select {
	case <-r.Done():
		return r.Err()
	case <-ctx.Done():
	}
	ticker := time.NewTicker(stuckAfter)
	defer ticker.Stop()
	before := r.members.count()
	for {
		select {
		case <-r.Done():
			return r.Err()
		case <-ticker.C:
		}
		left := r.members.count()
		if left == before && left > 0 {
			return fmt.Errorf("shut down loop: %d are stuck in a callback or in the kernel, "+
				"and the loop will end when they do (from a handler, use BeginShutdown): %w",
				left, context.Cause(ctx))
		}
		before = left
	}
}
