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

// Source is an event source of a provider.
type Source interface {
	FD() int
	Close() error
}

// Waiter tracks the goroutines that wait on one source. They take turns at one
// epoll set, because Linux lets only some hundreds of nested sets watch a descriptor.
// The zero value is ready, and holds no descriptor until somebody has to block.
type Waiter struct {
	mu     sync.Mutex
	closed bool
	set    *sys.Epoll
	// turn holds a token while a goroutine is parked on the set.
	turn chan struct{}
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
	w.closed, w.set = true, nil
	if set == nil {
		return nil
	}
	return set.Close()
}

// Next calls next until it yields an item or fails, and parks in between.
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
			// A source that closed meanwhile explains the failure best.
			if item, ok, nextErr := next(); ok || nextErr != nil {
				return item, nextErr
			}
			return item, err
		}
	}
}

func (w *Waiter) park(ctx context.Context, source Source) error {
	set, turn, err := w.open(source)
	if err != nil {
		return err
	}
	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	// Setting a deadline fails only once the set is closed, which ends the wait too.
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = set.SetDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	_, err = set.Wait()
	if stop() {
		return err
	}
	<-interrupted
	_ = set.SetDeadline(time.Time{})
	return ctx.Err()
}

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
		w.set, w.turn = set, make(chan struct{}, 1)
	}
	return w.set, w.turn, nil
}
