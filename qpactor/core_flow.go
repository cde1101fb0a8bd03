package qpactor

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

// This file joins the rules of back-pressure, which are in package flow, to the actor's lock and
// to the goroutines that wait.

// dontWait stands in for the context of a call that fails at once if there is no room. It is nil,
// which is how claimLocked recognises it.
var dontWait context.Context

// waitError says why a call stopped waiting for room. Its caller adds the name of the operation.
type waitError struct{ error }

func (e waitError) Unwrap() error { return e.error }

// claimForLocked returns the claim that the calling goroutine needs to send size bytes.
func (c *core) claimForLocked(size int) flow.Claim {
	return flow.Claim{Size: uint32(size), IsReply: c.inbox.delivering && c.actor.InOwnCallback()}
}

// claimLocked takes room in the send queue for size bytes. Unless ctx is dontWait it waits for
// room, and gives up the lock meanwhile.
func (c *core) claimLocked(ctx context.Context, size int) (flow.Claim, error) {
	claim := c.claimForLocked(size)
	switch c.room.Take(claim, ctx != nil) {
	case flow.Taken:
		return claim, nil
	case flow.MustWait:
		return claim, c.awaitRoomLocked(ctx, claim)
	case flow.Full:
		return claim, ErrWouldBlock
	default:
		return claim, c.room.Refusal()
	}
}

// unclaimLocked gives back room that will not be used after all.
func (c *core) unclaimLocked(claim flow.Claim) {
	c.room.Refund(claim)
	c.offerRoomLocked()
	if c.room.WritableIsDue() || c.deliverableLocked() {
		c.actor.Wake()
	}
}

// roomWaiter is a goroutine that waits for room. Waiters are pooled, so waiting allocates nothing.
type roomWaiter struct {
	flow.Waiter
	woken chan struct{}
}

var roomWaiters = sync.Pool{New: func() any {
	w := &roomWaiter{woken: make(chan struct{}, 1)}
	w.Wake = func() { w.woken <- struct{}{} }
	return w
}}

// awaitRoomLocked waits in line until the claim is charged, and gives up the lock meanwhile.
func (c *core) awaitRoomLocked(ctx context.Context, claim flow.Claim) error {
	w := roomWaiters.Get().(*roomWaiter)
	defer roomWaiters.Put(w)

	c.room.Wait(&w.Waiter, claim)
	c.unlockAndPush()
	err := c.sleepUntilWoken(ctx, w)
	c.actor.Lock()

	if c.room.EndWait(&w.Waiter) == flow.Full {
		return waitError{err}
	}
	if err != nil {
		// The waiter was woken just as it gave up. Its next user must not find that signal.
		<-w.woken
	}
	return c.room.Refusal()
}

func (c *core) sleepUntilWoken(ctx context.Context, w *roomWaiter) error {
	if err := c.reactor.MayWait(); err != nil {
		return err
	}
	select {
	case <-w.woken:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("waiting for the peer to take what is queued: %w", context.Cause(ctx))
	}
}

// offerRoomLocked serves the senders who found no room. If that makes OnWritable due, the caller
// must wake the actor. OnWritable also waits for the backlog of tasks to halve, because a full
// backlog gives ErrWouldBlock too.
func (c *core) offerRoomLocked() {
	if c.room.IsAwaited() {
		c.room.Offer(c.backlogLocked() <= actor.MaxTasks/2)
	}
}

// heldBackLocked reports whether the handler gets no further message until its replies have left.
func (c *core) heldBackLocked() bool {
	return c.room.RepliesAreFull() && !c.life.HasStopped()
}

// refuseSendsLocked stops taking work, unless the actor has already. The refusal is the error that
// all later work gets. It gives the actor's cause or, if there is none, the error why, which may be
// nil.
func (c *core) refuseSendsLocked(why error) {
	if c.room.Refusal() != nil {
		return
	}
	c.firstRefusal = c.transport.refusalFor(&closedError{cause: cmp.Or(c.life.Cause(), why)})
	c.room.Refuse(c.firstRefusal)
}

// refusal returns the error that work gets once the actor is ending, and nil before then.
func (c *core) refusal() error {
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.room.Refusal()
}
