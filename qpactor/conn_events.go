package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// All of this file runs on the reactor. It takes what the QP reports, but for receives.

func (v *connEvents) Sent(wc *verbs.Completion) {
	c := (*Conn)(v)
	c.signs.completed = true
	if c.settings.OnCompletion != nil {
		show(&c.core, c.settings.OnCompletion, c, wc)
	}
	if c.outbox.wantsRoom {
		c.scheduleFlush()
	}
}

func (v *connEvents) BufferAvailable() { v.scheduleFlush() }

func (v *connEvents) RoomToAssemble() { v.scheduleFlush() }

func (v *connEvents) Failed(wc *verbs.Completion, receive bool) {
	c := (*Conn)(v)
	show(&c.core, c.settings.OnCompletion, c, wc)
	switch {
	case wc.Status == verbs.StatusFlushed:
		// A flush is only ever a consequence. Its cause is known, or comes during the drain.
		c.qpStopped()
	case !receive && wc.Status == verbs.StatusLocalQPOperation && c.device.Has(provider.QuirkResetIsQPOperationError):
		c.signs.sendMetReset = true
		c.qpStopped()
	case wc.Status == verbs.StatusRetryExceeded:
		if !c.handshake.peerLeft {
			c.fail(fmt.Errorf("%w: %w", ErrPeerDead, wc.Err()))
		}
	case receive && (wc.Status == verbs.StatusLocalLength || wc.Status == verbs.StatusLocalQPOperation):
		// The second is how Soft-RoCE reports it.
		c.fail(protocolErrorf("%w: the peer sent more than Config.RecvSize (%d bytes) at once: %w", ErrTooLarge, c.spec.RecvSize, wc.Err()))
	default:
		c.fail(wc.Err())
	}
}

func (v *connEvents) Broke(cause error) {
	switch c := (*Conn)(v); {
	case cause == nil:
		c.qpStopped()
	case errors.Is(cause, queues.ErrSilentHolder):
		c.fail(fmt.Errorf("%w: %w", ErrPeerDead, cause))
	default:
		c.fail(cause)
	}
}

func (v *connEvents) Async(e verbs.AsyncEvent) {
	c := (*Conn)(v)
	show(&c.core, c.settings.OnAsyncEvent, c, &e)
	switch e.Type {
	case verbs.AsyncQPAccessError, verbs.AsyncQPRequestError:
		c.fail(c.invalidRequest(e))
	case verbs.AsyncQPFatal:
		// Often a completion says more, and may be right behind.
		c.link.AfterPolling(func() { c.qpFailed(e) })
	case verbs.AsyncCommEstablished:
		c.confirmHandshake()
	case verbs.AsyncLastWQEReached:
		// On an SRQ nothing is flushed, so this may be the only sign that the QP has failed.
		c.qpStopped()
	default:
	}
}

// invalidRequest is the cause for an event that blames a request of the peer's.
func (c *Conn) invalidRequest(e verbs.AsyncEvent) error {
	invalid := protocolErrorf("the peer sent an invalid request, or used a key that is revoked or too narrow: %v", e)
	if e.Type == verbs.AsyncQPRequestError && c.device.Has(provider.QuirkResetIsRequestError) {
		return fmt.Errorf("%w while it was reading, or else, since this device reports both alike, a %w", ErrReset, invalid)
	}
	return invalid
}

// qpFailed takes a fatal event, after the completions that came before it.
func (c *Conn) qpFailed(e verbs.AsyncEvent) {
	if c.signs.sendMetReset {
		// The event repeats what that completion said, and the teardown finds the cause.
		return
	}
	c.fail(fmt.Errorf("the QP failed: %v", e))
}

// qpStopped takes a sign, with no cause, that the QP is in the error state.
func (c *Conn) qpStopped() {
	if c.stage > stageOpening || c.handshake.state >= cmEstablished {
		c.stop(nil)
		return
	}
	// The CM has yet to say how the handshake went, and knows more.
	c.link.Stop()
	c.opening.postpone(func() { c.stop(nil) })
}
