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
	// watcher is set while a call waits for the answer of a handler that has returned.
	watcher *watcher
}

// watcher runs ended, perhaps more than once, when a context ends.
type watcher struct {
	ended func()
	// These are nil without a deadline, and without a context of the hook's.
	timer  *time.Timer
	detach func() bool
}

// finish stops the watch, and runs ended unless the call has been answered. The
// context's lock must not be held, since detaching from a hook's context calls into that.
func (w *watcher) finish(cause error) {
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.detach != nil {
		w.detach()
	}
	if cause != errCallAnswered { //nolint:errorlint // It is never wrapped.
		go w.ended()
	}
}

// afterEnd runs ended on a goroutine of its own when c ends before the answer, or when the
// context that the hook gave in its place does. Unlike [context.AfterFunc] it needs no real context.
func (c *callContext) afterEnd(given context.Context, ended func()) {
	w := &watcher{ended: ended}
	if given != c {
		w.detach = context.AfterFunc(given, ended)
	}
	if !c.deadline.IsZero() {
		w.timer = time.AfterFunc(time.Until(c.deadline), ended)
	}
	c.mu.Lock()
	cause := c.cause
	if cause == nil {
		c.watcher = w
	}
	c.mu.Unlock()
	if cause != nil {
		w.finish(cause)
	}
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
	switch {
	case c.cause != nil:
		earlier = c.cause
	case c.isOverdue():
		// The real context ends by itself.
		c.cause, earlier = context.DeadlineExceeded, context.DeadlineExceeded
	default:
		c.cause = cause
		if c.cancel != nil {
			c.cancel(cause)
		}
	}
	w, cause := c.watcher, c.cause
	c.watcher = nil
	c.mu.Unlock()
	if w != nil {
		w.finish(cause)
	}
	return earlier
}

func (c *callContext) isOverdue() bool { return !c.deadline.IsZero() && time.Until(c.deadline) <= 0 }
