package rpc

import (
	"context"
	"fmt"
	"sync"
	"time"
)

var errCallAnswered = fmt.Errorf("%w: the call has been answered", context.Canceled)

// callContext is a handler's context. Most handlers never look at their context, so callContext
// makes a context of the standard library, with its allocations and its timer, only when a method
// needs one.
type callContext struct {
	deadline time.Time

	mu sync.Mutex
	// cause is set by the first call of end.
	cause error
	// inner is the standard library's context, or nil if none has been needed.
	inner       context.Context
	cancelInner context.CancelCauseFunc
	// watcher is set while the call is unanswered although its handler has returned.
	watcher *watcher
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *callContext) Done() <-chan struct{}       { return c.innerContext().Done() }
func (c *callContext) Err() error                  { return c.innerContext().Err() }
func (c *callContext) Value(key any) any           { return c.innerContext().Value(key) }

// innerContext returns the standard library's context, which it makes on the first call.
func (c *callContext) innerContext() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inner != nil {
		return c.inner
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	c.inner = ctx
	c.cancelInner = cancel
	if !c.deadline.IsZero() {
		withDeadline, stopTimer := context.WithDeadline(ctx, c.deadline)
		c.inner = withDeadline
		c.cancelInner = func(cause error) {
			cancel(cause)
			stopTimer()
		}
	}
	if c.cause != nil {
		c.cancelInner(c.cause)
	}
	return c.inner
}

// end cancels the context with cause. If the context had already ended, it returns the earlier
// cause.
func (c *callContext) end(cause error) (earlier error) {
	c.mu.Lock()
	switch {
	case c.cause != nil:
		earlier = c.cause
	case c.isOverdue():
		// The inner context has the deadline too, and ends by itself.
		c.cause = context.DeadlineExceeded
		earlier = c.cause
	default:
		c.cause = cause
		if c.cancelInner != nil {
			c.cancelInner(cause)
		}
	}
	firstCause := c.cause
	w := c.watcher
	c.watcher = nil
	c.mu.Unlock()
	if w != nil {
		w.finish(firstCause)
	}
	return earlier
}

// hasEnded reports whether the context has ended or is about to, without making an inner context.
func (c *callContext) hasEnded() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause != nil || c.isOverdue()
}

func (c *callContext) isOverdue() bool { return !c.deadline.IsZero() && time.Until(c.deadline) <= 0 }

// afterEnd runs onEnd on a goroutine of its own if c or handlerCtx ends before the call is
// answered. handlerCtx is the context that the handler got: c itself, or the one that the hook
// returned. onEnd may run more than once. Unlike [context.AfterFunc], afterEnd needs no inner
// context.
func (c *callContext) afterEnd(handlerCtx context.Context, onEnd func()) {
	w := &watcher{onEnd: onEnd}
	if handlerCtx != c {
		w.detach = context.AfterFunc(handlerCtx, onEnd)
	}
	if !c.deadline.IsZero() {
		w.timer = time.AfterFunc(time.Until(c.deadline), onEnd)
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

// watcher is what afterEnd has set up.
type watcher struct {
	onEnd func()
	// timer is nil if the call has no deadline.
	timer *time.Timer
	// detach stops watching the hook's context, and is nil if there is none.
	detach func() bool
}

// finish stops watching, and runs onEnd unless the call has been answered. The caller must not hold
// the callContext's lock, because detaching from the hook's context can call the callContext.
func (w *watcher) finish(cause error) {
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.detach != nil {
		w.detach()
	}
	if cause != errCallAnswered { //nolint:errorlint // It is never wrapped.
		go w.onEnd()
	}
}
