package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/loop"
)

const refusedOp = "use connection with"

var errPeerClosed = errors.New("the peer has closed the connection")

// Close ends the connection gracefully, and returns at once; OnClose tells how
// it went. New sends fail. All that was accepted is still delivered, and so are
// messages that arrive meanwhile, even if reading was paused. The close is
// given up after Config.CloseTimeout without progress.
func (c *Conn) Close() error {
	c.box.Lock()
	defer c.box.Unlock()
	c.closeLocked(true)
	return nil
}

// CloseWrite ends only this side's sending: after the last message the peer
// gets OnEOF. A raw connection cannot, and gives [errors.ErrUnsupported].
func (c *Conn) CloseWrite() error {
	if !c.managed {
		return c.errorOf("close sending to", fmt.Errorf("a raw connection closes both ways at once: %w", errors.ErrUnsupported))
	}
	c.box.Lock()
	defer c.box.Unlock()
	c.closeLocked(false)
	return nil
}

func (c *Conn) closeLocked(leave bool) {
	c.life.ending = true
	c.refuseSends()
	if leave {
		c.life.leaving, c.in.paused = true, false
		c.wakeIfDue()
	}
	c.changed = true
	c.touch()
}

// Abort ends the connection now. Messages not yet sent or delivered are
// dropped, operations fail, and OnClose gets [ErrAborted] with cause, unless a
// cause came first. A managed peer gets [ErrReset].
//
// Given the error with which this connection refused a send because it was
// already ending, Abort does nothing, so `if err := c.Send(b); err != nil {
// c.Abort(err) }` never spoils a graceful close.
func (c *Conn) Abort(cause error) {
	c.box.Lock()
	defer c.box.Unlock()
	if c.out.refusal == nil || !errors.Is(cause, c.out.refusal) && !errors.Is(cause, c.life.firstRefusal) {
		c.abortLocked(abortedBy(cause))
	}
}

func (c *Conn) abort(cause error) {
	c.box.Lock()
	defer c.box.Unlock()
	c.abortLocked(cause)
}

func (c *Conn) abortLocked(cause error) {
	if c.life.halted || c.life.over {
		return
	}
	if c.life.cause == nil {
		c.life.cause = cause
	}
	c.life.halted, c.changed = true, true
	c.refuseSends()
	c.touch()
	c.wakeIfDue()
}

func (c *Conn) refuseSends() { c.refuseSendsWith(c.life.cause) }

func (c *Conn) refuseSendsWith(cause error) {
	if c.out.refusal == nil {
		c.out.refusal = c.errorOf(refusedOp, &closedError{cause})
		c.life.firstRefusal, c.out.blocked = c.out.refusal, false
		c.out.wakeWaiters()
	}
}

func (m *connMember) Shutdown() {
	c := (*Conn)(m)
	c.box.Lock()
	defer c.box.Unlock()
	// An accepted connection's peer may have begun to send, so let it open first.
	if c.life.opened || c.life.owesClose {
		c.closeLocked(true)
	} else {
		c.abortLocked(loop.ErrClosed)
	}
}

func (m *connMember) Abort(cause error) { (*Conn)(m).abort(abortedBy(cause)) }

// advance acts on what other goroutines have asked for.
func (c *Conn) advance() {
	c.box.Lock()
	halted, over := c.life.halted, c.phase == running && c.closeIsComplete()
	c.life.settled = c.life.settled || over
	limit := c.shortestLimit()
	c.box.Unlock()
	if halted || over {
		c.stop(nil)
	} else if c.phase == running {
		c.keepLimit(limit)
	}
}

func (c *Conn) closeIsComplete() bool {
	if !c.life.ending || c.life.halted || c.out.items.Len() > 0 || !c.link.Idle() || c.out.muted {
		return false
	}
	return !c.managed || c.flow.endSeen && c.flow.peerEnded && c.flow.signals == 0
}
