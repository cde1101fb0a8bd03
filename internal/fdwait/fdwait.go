// Package fdwait turns a descriptor and a non-blocking fetch into a blocking
// call that parks in Go's poller and ends with its context.
package fdwait

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Source is a provider's source of events, whose descriptor is readable while it has one to fetch.
type Source interface {
	FD() int
	Close() error
}

// Waiter lets any number of goroutines wait on one source. They share one epoll set and use it one
// at a time, because Linux lets only some hundreds of nested sets watch a descriptor.
//
// The zero value is ready, and opens no descriptor until somebody has to block.
type Waiter struct {
	mu     sync.Mutex
	closed bool
	set    *sys.Epoll
	// inUse is a semaphore. It holds a token while a goroutine is parked on the set.
	inUse chan struct{}
}

// FD returns the source's descriptor, or -1 once it is closed.
func (w *Waiter) FD(source Source) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return -1
	}
	return source.FD()
}

// Close closes the source and, if that succeeds, ends every wait.
func (w *Waiter) Close(source Source) error {
	if err := source.Close(); err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	set := w.set
	w.set = nil
	w.closed = true
	if set == nil {
		return nil
	}
	return set.Close()
}

// Next calls next until it returns an item or fails, or until ctx ends. Between calls it parks
// until the source is readable. next must not block, and reports false if it has no item.
func Next[T any](ctx context.Context, w *Waiter, source Source, next func() (T, bool, error)) (T, error) {
	for {
		item, ok, err := next()
		if ok || err != nil {
			return item, err
		}
		if err := ctx.Err(); err != nil {
			return item, err
		}
		if err := w.park(ctx, source); err != nil {
			// The source may have been closed meanwhile, and then its own error says more.
			if item, ok, nextErr := next(); ok || nextErr != nil {
				return item, nextErr
			}
			return item, err
		}
	}
}

// park blocks until the source is readable, the waiter is closed, or ctx ends.
func (w *Waiter) park(ctx context.Context, source Source) error {
	set, inUse, err := w.open(source)
	if err != nil {
		return err
	}
	select {
	case inUse <- struct{}{}:
		defer func() { <-inUse }()
	case <-ctx.Done():
		return ctx.Err()
	}

	// The end of ctx interrupts the wait with a deadline in the past. Setting a deadline fails only
	// once the set is closed, and closing ends the wait too.
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = set.SetDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	_, err = set.Wait()
	if stop() {
		return err
	}
	// Clear the deadline for the next goroutine, once it is certain to have been set.
	<-interrupted
	_ = set.SetDeadline(time.Time{})
	return ctx.Err()
}

// open returns the epoll set and its semaphore, and makes them on the first call.
func (w *Waiter) open(source Source) (*sys.Epoll, chan struct{}, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil, nil, net.ErrClosed
	}
	if w.set == nil {
		set, err := sys.NewEpoll()
		if err != nil {
			return nil, nil, err
		}
		if err := set.Add(source.FD(), sys.Readable, 0); err != nil {
			return nil, nil, errors.Join(err, set.Close())
		}
		w.set = set
		w.inUse = make(chan struct{}, 1)
	}
	return w.set, w.inUse, nil
}
