package rpc

import (
	"context"
	"fmt"
	"sync"
	"time"
)

var errCallAnswered = fmt.Errorf("%w: the call has been answered", context.Canceled)

// callContext is a handler's context. Most handlers never look at theirs, so it makes a real one only when asked.
type callContext struct {
	deadline time.Time

	mu     sync.Mutex
	cause  error
	real   context.Context
	cancel context.CancelCauseFunc
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *callContext) Done() <-chan struct{}       { return c.realise().Done() }
func (c *callContext) Err() error                  { return c.realise().Err() }
func (c *callContext) Value(key any) any           { return c.realise().Value(key) }

func (c *callContext) realise() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real != nil {
		return c.real
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	c.real, c.cancel = ctx, cancel
	if !c.deadline.IsZero() {
		timed, stop := context.WithDeadline(ctx, c.deadline)
		c.real, c.cancel = timed, func(cause error) {
			cancel(cause)
			stop()
		}
	}
	if c.cause != nil {
		c.cancel(c.cause)
	}
	return c.real
}

// end cancels the context, and returns why it had already ended, if it had.
func (c *callContext) end(cause error) (earlier error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil && !c.deadline.IsZero() && !time.Now().Before(c.deadline) {
		// The real context ends by itself.
		c.cause = context.DeadlineExceeded
	}
	if c.cause != nil {
		return c.cause
	}
	if c.cause = cause; c.cancel != nil {
		c.cancel(cause)
	}
	return nil
}
