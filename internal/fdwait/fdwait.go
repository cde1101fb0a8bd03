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

// Waiter tracks the goroutines that wait on one source. The zero value is
// ready, and holds no descriptor until somebody has to block.
type Waiter struct {
	mu     sync.Mutex
	closed bool
	parked map[*sys.Epoll]struct{}
	spare  *sys.Epoll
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
	err := source.Close()
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	for set := range w.parked {
		err = errors.Join(err, set.Close())
	}
	if w.spare != nil {
		err = errors.Join(err, w.spare.Close())
	}
	w.parked, w.spare = nil, nil
	return err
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
	set, err := w.acquire(source)
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { _ = set.SetDeadline(time.Unix(1, 0)) })
	_, err = set.Wait()
	w.release(set, stop() && err == nil)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

func (w *Waiter) acquire(source Source) (*sys.Epoll, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil, net.ErrClosed
	}
	set := w.spare
	w.spare = nil
	if set == nil {
		var err error
		if set, err = sys.NewEpoll(); err != nil {
			return nil, err
		}
		if err := set.Add(source.FD(), sys.Readable, 0); err != nil {
			return nil, errors.Join(err, set.Close())
		}
	}
	if w.parked == nil {
		w.parked = map[*sys.Epoll]struct{}{}
	}
	w.parked[set] = struct{}{}
	return set, nil
}

func (w *Waiter) release(set *sys.Epoll, reusable bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	delete(w.parked, set)
	if reusable && w.spare == nil {
		w.spare = set
		return
	}
	_ = set.Close()
}
