package qpactor

import (
	"context"
	"fmt"
	"slices"
)

// This file lets a caller wait until the datagrams that were accepted so far have been settled,
// which means that each has left or failed. The reactor's flush, which posts them, is another thing
// and is in ud_flush.go.

// Flush waits until every datagram that was accepted so far has left or failed. If any datagram has
// failed since a Flush last returned a result, it returns the error of the first such datagram. A
// datagram that has left may still be lost on its way. A callback may call Flush, unless the loop
// is inline.
func (e *Endpoint) Flush(ctx context.Context) error {
	if err := e.reactor.MayWait(); err != nil {
		return e.errorOf("flush endpoint at", err)
	}
	result := make(chan error, 1)
	e.actor.Lock()
	if refusal := e.room.Refusal(); refusal != nil && !e.life.HasOpened() {
		e.actor.Unlock()
		return refusal
	}
	waiter := e.outbox.afterSends(func() { result <- e.outbox.takeFailure() })
	e.actor.Unlock()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
	}

	e.actor.Lock()
	defer e.actor.Unlock()
	if waiter.remaining == 0 {
		// The last datagram was settled just as ctx ended.
		return <-result
	}
	e.outbox.removeWaiter(waiter)
	cause := fmt.Errorf("%d datagrams have not left: %w", waiter.remaining, context.Cause(ctx))
	return e.errorOf("flush endpoint at", cause)
}

// FlushFunc calls done once every datagram that was accepted so far has left or failed, with the
// result that [Endpoint.Flush] would return. It does not wait. Unless FlushFunc gives an error,
// done runs exactly once, in line with the endpoint's callbacks. done may be nil.
func (e *Endpoint) FlushFunc(done func(error)) error {
	e.actor.Lock()
	defer e.actor.Unlock()
	if err := e.reserveResultLocked(); err != nil {
		return err
	}
	e.outbox.afterSends(func() {
		err := e.outbox.takeFailure()
		e.postResultLocked(func() {
			if done != nil {
				done(err)
			}
		})
	})
	return nil
}

// sendsWaiter waits for the datagrams whose serial is below endSerial. They are counted, because
// datagrams to different peers can be settled out of order.
type sendsWaiter struct {
	endSerial uint64
	remaining int
	done      func()
}

// afterSends calls done, with the lock held, once every datagram that was accepted so far has been
// settled. If there is none to wait for, it calls done itself.
func (o *datagramOutbox) afterSends(done func()) *sendsWaiter {
	waiter := &sendsWaiter{endSerial: o.accepted, remaining: o.outstanding(), done: done}
	if waiter.remaining == 0 {
		done()
	} else {
		o.waiters = append(o.waiters, waiter)
	}
	return waiter
}

// notifyWaiters tells the waiters that a datagram has been settled, and ends those that waited for
// nothing else.
func (o *datagramOutbox) notifyWaiters(serial uint64) {
	for _, waiter := range o.waiters {
		if serial >= waiter.endSerial {
			continue
		}
		waiter.remaining--
		if waiter.remaining == 0 {
			waiter.done()
		}
	}
	o.waiters = slices.DeleteFunc(o.waiters, func(waiter *sendsWaiter) bool { return waiter.remaining == 0 })
}

func (o *datagramOutbox) removeWaiter(waiter *sendsWaiter) {
	o.waiters = slices.DeleteFunc(o.waiters, func(other *sendsWaiter) bool { return other == waiter })
}

func (o *datagramOutbox) takeFailure() error {
	err := o.failure
	o.failure = nil
	return err
}
