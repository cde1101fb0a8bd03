package qpactor

import (
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

// Close ends the connection gracefully. It returns at once, and OnClose tells how the close went.
//
// New sends fail. Everything that Send has accepted is still delivered to the peer, and messages
// that arrive meanwhile still reach OnMessage, even after Pause. The close is given up after
// Config.CloseTimeout without progress.
func (c *Conn) Close() error {
	c.ask(lifecycle.Close)
	return nil
}

// CloseWithReset closes a connection that has thrown some of the peer's messages away, and must not
// let the peer think that all went well. Everything that was sent is still delivered. A managed
// peer then gets no OnEOF, and gets [ErrReset] in OnClose. On a raw connection, or after Close or
// CloseWrite, CloseWithReset does the same as [Conn.Close].
func (c *Conn) CloseWithReset() error {
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.managed && c.life.Intent() == lifecycle.Stay {
		c.session.EndInReset()
	}
	c.askLocked(lifecycle.Close, nil)
	return nil
}

// CloseWrite ends only this side's sending. The peer gets OnEOF after the last message. A raw
// connection cannot do that, and gives [errors.ErrUnsupported].
func (c *Conn) CloseWrite() error {
	if !c.managed {
		cause := fmt.Errorf("a raw connection closes both ways at once: %w", errors.ErrUnsupported)
		return c.errorOf("close sending to", cause)
	}
	c.ask(lifecycle.CloseWrite)
	return nil
}

// Abort ends the connection now. Messages that have not been sent or delivered are dropped, and
// operations fail. OnClose gets an error that matches both [ErrAborted] and cause, unless the
// connection had already failed. A managed peer gets [ErrReset].
//
// Abort does nothing if cause is the error with which this connection refused a send because it was
// already ending. So this never spoils a graceful close:
//
//	if err := c.Send(b); err != nil {
//		c.Abort(err)
//	}
func (c *Conn) Abort(cause error) { c.userAbort(cause) }

// closeIsCompleteLocked reports whether a graceful close has nothing left to wait for.
func (c *Conn) closeIsCompleteLocked() bool {
	if !c.life.IsWorking() || c.life.Intent() == lifecycle.Stay {
		return false
	}
	if c.outbox.entries.Len() > 0 || !c.link.Idle() || c.outbox.awaitsDialler {
		return false
	}
	return !c.managed || (c.session.Complete() && !c.session.Signalling())
}

func (c *Conn) onClose(cause error) {
	// OnLargeMessage may have given a buffer for a message that never came whole. The actor is
	// over, so this needs no lock.
	c.placement.buffer.drop()

	ending := endingOf(cause)
	c.reactor.Counters.Closed[ending].Add(1)
	if entry := c.reactor.Log.Check(closeLevel(ending), "connection closed"); entry != nil {
		entry.Write(c.logFields(zap.Error(cause))...)
	}
	if cause != nil {
		cause = c.errorOf("connection with", cause)
	}
	if c.settings.OnClose != nil {
		c.settings.OnClose(c, cause)
	}
}

func (c *Conn) leaveLimits() {
	switch {
	case c.listener == nil:
	case c.handshake.successor != nil:
		// The successor inherits this connection's place in the listener's limits.
		c.handOver()
	default:
		if !c.life.HasOpened() {
			c.listener.halfOpen.Add(-1)
		}
		c.listener.actors.Add(-1)
		releaseShare(c.share)
	}
	c.reactor.Counters.Conns.Add(-1)
}
