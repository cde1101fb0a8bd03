package qpactor

import (
	"context"
)

// open queues OnOpen, and reports false if it is too late for that. Reactor only.
func (c *core) open() bool {
	c.actor.Lock()
	defer c.actor.Unlock()
	if !c.life.Open() {
		return false
	}
	if c.hasOnOpen || len(c.tasks.beforeOpen) > 0 {
		c.actor.Post(c.runOnOpen)
	} else {
		c.inbox.pastOnOpen = true
	}
	c.releaseEarlyTasksLocked()
	c.wakeIfDeliverableLocked()
	c.scheduleReviewLocked()
	return true
}

// runOnOpen is the first task of an actor that has opened. No message is delivered before it.
func (c *core) runOnOpen() {
	c.actor.Lock()
	c.inbox.pastOnOpen = true
	c.actor.Unlock()
	if c.hasOnOpen {
		c.transport.onOpen()
	}
}

// opening is whatever waits until the actor has opened, or until it is clear that it never will.
type opening struct {
	// postponed belongs to the reactor, once the actor has joined its loop.
	postponed []func()
	// over is closed when the wait ends. It is nil unless a goroutine is going to call awaitOpen.
	over chan struct{}
}

// postpone runs f on the reactor when the wait ends.
func (o *opening) postpone(f func()) { o.postponed = append(o.postponed, f) }

// expectWaiter prepares for awaitOpen. Call it before the actor joins its loop.
func (o *opening) expectWaiter() {
	o.over = make(chan struct{})
	o.postpone(func() { close(o.over) })
}

// end runs what was postponed. A second call finds nothing left.
func (o *opening) end() {
	postponed := o.postponed
	o.postponed = nil
	for _, f := range postponed {
		f()
	}
}

// awaitOpen waits until the actor has opened, or returns the reason why it never will. If ctx ends
// first, it aborts the actor with the cause that explain gives for that.
func (c *core) awaitOpen(ctx context.Context, explain func(context.Context) error) error {
	select {
	case <-c.opening.over:
	case <-ctx.Done():
	}
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.life.HasOpened() {
		return nil
	}
	if ctx.Err() != nil {
		c.abortLocked(explain(ctx))
	}
	return c.life.CauseOrAbort()
}
