package ctool

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"
)

// NoTimeout makes [Counter.Wait] wait for ever.
const NoTimeout time.Duration = 0

// Counter is a count that any callback may add to, and that one goroutine may wait for.
type Counter struct {
	what    string
	count   atomic.Int64
	changed chan struct{}
}

// NewCounter returns a counter at zero. A timeout's error uses what to say what was counted, as in
// "3 of 10 messages arrived".
func NewCounter(what string) *Counter {
	return &Counter{what: what, changed: make(chan struct{}, 1)}
}

// Add counts one, and returns the new total. It never blocks.
func (c *Counter) Add() int {
	total := c.count.Add(1)
	select {
	case c.changed <- struct{}{}:
	default:
	}
	return int(total)
}

// Count returns the total.
func (c *Counter) Count() int { return int(c.count.Load()) }

// Wait waits until the total has reached want. It fails if the total stands still for as long as
// timeout. If ctx has ended, it returns ctx's cause, even if the total was reached.
func (c *Counter) Wait(ctx context.Context, want int, timeout time.Duration) error {
	for ctx.Err() == nil && c.Count() < want {
		var stalled <-chan time.Time
		if timeout != NoTimeout {
			stalled = time.After(timeout)
		}
		select {
		case <-c.changed:
		case <-ctx.Done():
		case <-stalled:
			return fmt.Errorf("%d of %d %s, then nothing for %v: %w",
				c.Count(), want, c.what, timeout, os.ErrDeadlineExceeded)
		}
	}
	return context.Cause(ctx)
}
