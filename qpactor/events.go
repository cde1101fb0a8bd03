package qpactor

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func (v *connReactor) Sent(wc *verbs.Completion) {
	c := (*Conn)(v)
	c.clock.progressed = true
	if c.set.OnCompletion != nil {
		c.showCompletion(wc)
	}
	if c.out.wantsRoom {
		v.Fed()
	}
}

func (v *connReactor) Fed() {
	v.box.Lock()
	(*Conn)(v).touch()
	v.box.Unlock()
}

func (v *connReactor) RoomToAssemble() { v.Fed() }

func (v *connReactor) Failed(wc *verbs.Completion, receive bool) {
	c := (*Conn)(v)
	if c.set.OnCompletion != nil {
		c.showCompletion(wc)
	}
	switch {
	case wc.Status == verbs.StatusFlushed:
		// A flush is only ever a consequence. Its cause is known, or comes during the drain.
		c.qpStopped()
	case !receive && wc.Status == verbs.StatusLocalQPOperation && c.device.IsIWARP():
		// This is how siw reports a socket that the peer has reset.
		c.qpStopped()
	case wc.Status == verbs.StatusRetryExceeded:
		if !c.life.peerLeft {
			c.stop(fmt.Errorf("%w: %w", ErrPeerDead, wc.Err()))
		}
	case receive && (wc.Status == verbs.StatusLocalLength || wc.Status == verbs.StatusLocalQPOperation):
		// The second is how Soft-RoCE reports it.
		c.stop(protocolErrorf("%w: the peer sent more than Config.RecvSize (%d bytes) at once: %w",
			ErrTooLarge, c.shape.link.RecvSize, wc.Err()))
	default:
		c.stop(wc.Err())
	}
}

func (v *connReactor) Broke(cause error) {
	if c := (*Conn)(v); cause == nil {
		c.qpStopped()
	} else {
		c.stop(cause)
	}
}

func (v *connReactor) Async(e verbs.AsyncEvent) {
	c := (*Conn)(v)
	if c.set.OnAsyncEvent != nil {
		c.show(func() { c.set.OnAsyncEvent(c, e) })
	}
	switch e.Type {
	case verbs.AsyncQPAccessError, verbs.AsyncQPRequestError:
		c.stop(protocolErrorf("the peer sent an invalid request, or used a key that is revoked or too narrow: %v", e))
	case verbs.AsyncQPFatal:
		// Often a completion says more, and may be right behind.
		c.link.AfterPolling(func() { c.stop(fmt.Errorf("the QP failed: %v", e)) })
	case verbs.AsyncCommEstablished:
		c.confirm()
	case verbs.AsyncLastWQEReached:
		// On an SRQ nothing is flushed, so this may be the only sign that the QP has failed.
		c.qpStopped()
	default:
	}
}

// qpStopped takes a sign, with no cause, that the QP is in the error state.
func (c *Conn) qpStopped() {
	if c.phase > connecting || c.life.established {
		c.stop(nil)
		return
	}
	// The CM has yet to say how the handshake went, and knows more.
	c.link.Stop()
	c.life.stash = append(c.life.stash, func() { c.stop(nil) })
}

// confirm makes the CM finish a handshake whose last message was lost.
func (c *Conn) confirm() {
	if !c.life.established && c.life.listener != nil {
		c.r.Lanes.Setup.Go(func() { _ = c.id.NotifyEstablished() })
	}
}

func (c *Conn) showCMEvent(e cmevents.Event) {
	if c.set.OnCMEvent != nil {
		c.box.Lock()
		defer c.box.Unlock()
		c.post(func() { c.set.OnCMEvent(c, e) })
	}
}

func (c *Conn) showCompletion(wc *verbs.Completion) {
	copied := *wc
	c.show(func() { c.set.OnCompletion(c, copied) })
}

// show queues a callback that only observes, unless the actor is far behind.
func (c *Conn) show(task func()) {
	c.box.Lock()
	defer c.box.Unlock()
	if c.backlog() >= 8*actor.MaxTasks {
		c.r.Counters.Unheard.Add(1)
		return
	}
	c.post(task)
}

func (v *connActor) Crashed(value any, stack []byte) {
	c, cause := (*Conn)(v), &PanicError{value, stack}
	c.r.Log.Error("a callback panicked", c.logFields(zap.Error(cause))...)
	c.box.Lock()
	defer c.box.Unlock()
	if c.in.delivering {
		c.consumed()
	}
	c.abortLocked(cause)
}

func (v *connActor) String() string { return (*Conn)(v).String() }
