package ctool

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"
)

// Counter lets callbacks count what one other goroutine waits for.
type Counter struct {
	what    string
	count   atomic.Int64
	changed chan struct{}
}

// NewCounter counts what, such as "messages arrived", which completes "3 of 10 ..." in errors.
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

// Wait returns nil once the total has reached want. It fails with ctx's cause,
// or when the total has not moved for patience, unless that is zero.
func (c *Counter) Wait(ctx context.Context, want int, patience time.Duration) error {
	for ctx.Err() == nil && c.Count() < want {
		var silence <-chan time.Time
		if patience > 0 {
			silence = time.After(patience)
		}
		select {
		case <-c.changed:
		case <-ctx.Done():
		case <-silence:
			return fmt.Errorf("%d of %d %s, then nothing for %v: %w", c.Count(), want, c.what, patience, os.ErrDeadlineExceeded)
		}
	}
	return context.Cause(ctx)
}
