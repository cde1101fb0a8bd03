package rpc

import (
	"container/list"
	"context"
	"fmt"
)

// A server limits how many unanswered requests a session may have, and how many bytes of bulk
// requests, which are those above 64 KiB. A slot is one request's place within those limits. An
// attempt holds its slot from before it is sent until it is answered. This file queues the attempts
// for which no slot is free.

// acquireSlot waits until the attempt has a slot in a session.
func (c *Client) acquireSlot(ctx context.Context, a *attempt) error {
	queued, err := c.takeSlotOrEnqueue(a)
	if !queued {
		return err
	}
	if !await(ctx, a.dequeued) {
		if err := c.stopWaiting(ctx, a); err != nil {
			return err
		}
		// The attempt was woken just as ctx ended.
		<-a.dequeued
	}
	return a.dismissal
}

// tryAcquireSlot gives the attempt a slot if that takes no wait, and reports whether it did.
func (c *Client) tryAcquireSlot(a *attempt) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fatalErr == nil && c.takeFreeSlotLocked(a)
}

func (c *Client) takeSlotOrEnqueue(a *attempt) (queued bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.whyNotWaitLocked(a); err != nil {
		return false, err
	}
	if c.takeFreeSlotLocked(a) {
		return false, nil
	}
	c.waiting.push(a)
	return true, nil
}

// takeFreeSlotLocked gives the attempt a slot, if there is one that no earlier attempt waits for.
func (c *Client) takeFreeSlotLocked(a *attempt) bool {
	return c.waiting.listFor(a).Len() == 0 && c.takeSlotLocked(a)
}

// whyNotWaitLocked returns the error with which an attempt must fail now, or nil if it may wait for
// a slot.
func (c *Client) whyNotWaitLocked(a *attempt) error {
	switch {
	case c.fatalErr != nil || len(c.active) > 0:
		return c.fatalErr
	case !a.failsFast:
		return c.refusalLocked()
	case c.dialErr != nil:
		return fmt.Errorf("%w: %w", ErrNotConnected, c.dialErr)
	default:
		return fmt.Errorf("%w: the client is dialling %q", ErrNotConnected, c.addresses)
	}
}

// dismissWaitingLocked wakes, without a slot, the attempts that may wait no longer.
func (c *Client) dismissWaitingLocked() {
	if c.fatalErr == nil && len(c.active) > 0 {
		return
	}
	for _, a := range c.waiting.all() {
		a.dismissal = c.whyNotWaitLocked(a)
		if a.dismissal != nil {
			c.waiting.remove(a)
			a.dequeued <- struct{}{}
		}
	}
}

// stopWaiting takes an attempt whose context has ended out of the queue, and returns an error that
// says what it was waiting for. It returns nil if the attempt has been woken in the meantime.
func (c *Client) stopWaiting(ctx context.Context, a *attempt) error {
	c.mu.Lock()
	if a.queueEntry == nil {
		c.mu.Unlock()
		return nil
	}
	connected := len(c.active) > 0
	dialErr := c.dialErr
	c.waiting.remove(a)
	c.admitWaitingLocked()
	c.mu.Unlock()

	// Thousands of calls can give up at the same moment, so the error is made outside the lock.
	err := whyEnded(ctx)
	switch {
	case connected:
		return fmt.Errorf("%w, while waiting for earlier calls to be answered "+
			"(ServerConfig.MaxClientCalls and MaxClientBytes)", err)
	case dialErr != nil:
		return fmt.Errorf("%w, while waiting for a connection: %w", err, dialErr)
	default:
		return fmt.Errorf("%w, while waiting for a first connection to %q", err, c.addresses)
	}
}

// admitWaitingLocked gives the active sessions' free slots to the attempts that wait.
func (c *Client) admitWaitingLocked() { c.waiting.wake(c.takeSlotLocked) }

// waitQueue holds the attempts that wait for a slot. The oldest goes first, except that small
// requests overtake a bulk request that does not fit yet. Each kind has a list of its own, so that
// a small request need not step over the bulk ones one by one.
type waitQueue struct {
	small, bulk list.List
	// pushed numbers the attempts, which tells their order across the two lists.
	pushed uint64
}

func (q *waitQueue) length() int { return q.small.Len() + q.bulk.Len() }

func (q *waitQueue) listFor(a *attempt) *list.List {
	if a.bulkBytes == 0 {
		return &q.small
	}
	return &q.bulk
}

func (q *waitQueue) push(a *attempt) {
	q.pushed++
	a.queueOrder = q.pushed
	a.queueEntry = q.listFor(a).PushBack(a)
}

func (q *waitQueue) remove(a *attempt) {
	q.listFor(a).Remove(a.queueEntry)
	a.queueEntry = nil
}

// wake removes and wakes, oldest first, the attempts for which takeSlot succeeds. In each list it
// stops at the first attempt for which takeSlot fails.
func (q *waitQueue) wake(takeSlot func(*attempt) bool) {
	small := firstOf(&q.small)
	bulk := firstOf(&q.bulk)
	for small != nil || bulk != nil {
		if small == nil || (bulk != nil && bulk.queueOrder < small.queueOrder) {
			bulk = q.wakeFirst(&q.bulk, takeSlot)
		} else {
			small = q.wakeFirst(&q.small, takeSlot)
		}
	}
}

// wakeFirst wakes the first attempt of a list if takeSlot succeeds for it. It returns the next
// attempt to try, or nil if there is none or takeSlot has failed.
func (q *waitQueue) wakeFirst(from *list.List, takeSlot func(*attempt) bool) (next *attempt) {
	a := firstOf(from)
	if !takeSlot(a) {
		return nil
	}
	q.remove(a)
	a.dequeued <- struct{}{}
	return firstOf(from)
}

func (q *waitQueue) all() (attempts []*attempt) {
	for _, from := range [...]*list.List{&q.small, &q.bulk} {
		for entry := from.Front(); entry != nil; entry = entry.Next() {
			attempts = append(attempts, entry.Value.(*attempt))
		}
	}
	return attempts
}

func firstOf(attempts *list.List) *attempt {
	if attempts.Len() == 0 {
		return nil
	}
	return attempts.Front().Value.(*attempt)
}
