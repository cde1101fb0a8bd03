package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file takes everything that the QP reports, except for successful receives, which are in
// conn_receive.go. All of it runs on the reactor.

// Sent takes the successful completion of a request, which has made room in the QP's send queue.
func (v *connEvents) Sent(wc *verbs.Completion) {
	c := (*Conn)(v)
	c.activity.sendCompleted = true
	if c.settings.OnCompletion != nil {
		observe(&c.core, c.settings.OnCompletion, c, wc)
	}
	if c.outbox.isWaiting {
		c.scheduleFlush()
	}
}

// BufferAvailable says that the send buffer which a flush did not get may be there now.
func (v *connEvents) BufferAvailable() { v.scheduleFlush() }

// Failed takes a completion that has failed, or was flushed.
func (v *connEvents) Failed(wc *verbs.Completion, isReceive bool) {
	c := (*Conn)(v)
	observe(&c.core, c.settings.OnCompletion, c, wc)
	isQPOperationError := wc.Status == verbs.StatusLocalQPOperation
	switch {
	case wc.Status == verbs.StatusFlushed:
		// A flushed request only shows that the QP has stopped. The cause is known already, or
		// comes in the teardown.
		c.qpStopped()
	case !isReceive && isQPOperationError && c.device.Has(provider.QuirkResetIsQPOperationError):
		c.teardown.sendMetReset = true
		c.qpStopped()
	case wc.Status == verbs.StatusRetryExceeded:
		// A peer that has disconnected is not expected to answer.
		if !c.handshake.cm.PeerLeft() {
			c.fail(fmt.Errorf("%w: %w", ErrPeerDead, wc.Err()))
		}
	case isReceive && (wc.Status == verbs.StatusLocalLength || isQPOperationError):
		// Soft-RoCE reports a message that is too long for its receive as a QP operation error.
		c.fail(protocolErrorf("%w: the peer sent more than Config.RecvSize (%d bytes) at once: %w",
			ErrTooLarge, c.spec.RecvSize, wc.Err()))
	default:
		c.fail(wc.Err())
	}
}

// Broke says that the QP is of no more use. The cause is nil if the peer has just closed.
func (v *connEvents) Broke(cause error) {
	c := (*Conn)(v)
	switch {
	case cause == nil:
		c.qpStopped()
	case errors.Is(cause, queues.ErrSilentPeer):
		c.fail(fmt.Errorf("%w: %w", ErrPeerDead, cause))
	default:
		c.fail(cause)
	}
}

// Async takes one of the QP's asynchronous events.
func (v *connEvents) Async(event verbs.AsyncEvent) {
	c := (*Conn)(v)
	observe(&c.core, c.settings.OnAsyncEvent, c, &event)
	switch event.Type {
	case verbs.AsyncQPAccessError, verbs.AsyncQPRequestError:
		c.fail(c.invalidRequest(event))
	case verbs.AsyncQPFatal:
		// A failed completion often says more than this event, and may be right behind it.
		c.link.AfterPolling(func() { c.qpFailed(event) })
	case verbs.AsyncCommEstablished:
		c.confirmHandshake()
	case verbs.AsyncLastWQEReached:
		// A shared receive queue flushes nothing, so this may be the only sign that the QP failed.
		c.qpStopped()
	default:
	}
}

// invalidRequest returns the cause for an event that blames a request of the peer's.
func (c *Conn) invalidRequest(event verbs.AsyncEvent) error {
	invalid := protocolErrorf("the peer sent an invalid request, or used a key that is revoked or too narrow: %v",
		event)
	if event.Type == verbs.AsyncQPRequestError && c.device.Has(provider.QuirkResetIsRequestError) {
		return fmt.Errorf("%w while it was reading, or else, since this device reports both alike, a %w",
			ErrReset, invalid)
	}
	return invalid
}

// qpFailed takes a fatal event, after the completions that came before it.
func (c *Conn) qpFailed(event verbs.AsyncEvent) {
	if c.teardown.sendMetReset {
		// The event only repeats what that send's completion said. The teardown finds the cause.
		return
	}
	c.fail(fmt.Errorf("the QP failed: %v", event))
}

// qpStopped takes a sign that the QP is in the error state, which does not say why.
func (c *Conn) qpStopped() {
	if !c.life.IsOpening() || c.handshake.cm.State() >= lifecycle.Established {
		c.stop(nil)
		return
	}
	// The CM has yet to say how the handshake went, and it knows more.
	c.link.Stop()
	c.opening.postpone(func() { c.stop(nil) })
}
