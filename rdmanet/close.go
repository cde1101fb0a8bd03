package rdmanet

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	// closeGrace is how long a Close that need not wait still does, which lets a healthy peer end the connection in step.
	closeGrace = 5 * time.Millisecond
	// Close looks at the connection's progress after closeGrace, and then less and less often.
	longestLook = 100 * time.Millisecond
)

// Close ends blocked Reads and Writes at once, and drops what is unread. If there
// was any, the peer reads all that was written and then gets a reset in place of EOF, as on TCP.
//
// No kernel delivers the rest for a program that exits, so Close then waits
// while all that Write accepted still needs this process. It gives up when the
// peer has taken nothing for Linger, and by default at once if Close or a deadline
// has cut off the last Write. Delivery then goes on in the background, until
// Config.CloseTimeout passes without progress. The error matches
// [ErrUndelivered] if bytes were still on their way, or could not be sent.
// In an inline callback it cannot wait, and so gives that error if anything was ever written.
func (c *Conn) Close() error {
	if !c.shut() {
		return c.failed("close", net.ErrClosed)
	}
	c.writing.Lock()
	written := c.written
	c.writing.Unlock()
	c.in.close(c.actor)
	if c.set.linger < 0 {
		return nil
	}
	gaveUp := c.linger()
	stats := c.actor.Stats()
	unsent := written - stats.BytesSent
	switch {
	case gaveUp != nil && (unsent > 0 || !stats.EndSent && written > 0):
		return c.failed("close", fmt.Errorf("%w: %w; the rest follows when the peer reads, if this process is still running", ErrUndelivered, gaveUp))
	case unsent > 0:
		return c.failed("close", fmt.Errorf("%w: %d bytes were never sent: %w", ErrUndelivered, unsent, c.whyRefused(net.ErrClosed)))
	}
	return nil
}

// linger waits until the connection has ended or no longer needs this process. Otherwise it says why it gave up.
func (c *Conn) linger() (gaveUp error) {
	if err := c.actor.Loop().MayWait(); err != nil {
		return err
	}
	sent, moved := c.actor.Stats().BytesSent, time.Now()
	for pause := closeGrace; ; pause = min(2*pause, longestLook) {
		select {
		case <-c.in.done:
			return nil
		case <-time.After(min(pause, c.set.linger)):
		}
		switch stats := c.actor.Stats(); {
		case c.isOutOfHand(stats):
			return nil
		case !c.set.insists && c.cutOff.Load():
			return errors.New("the last Write was cut off")
		case stats.BytesSent != sent:
			sent, moved = stats.BytesSent, time.Now()
		case time.Since(moved) >= c.set.linger:
			return fmt.Errorf("the peer has taken nothing for %v (Linger)", c.set.linger)
		}
	}
}

// isOutOfHand reports whether the stream, with its end, will reach the peer even if this process exits.
//
// On iWARP what has been sent may still be in the kernel, which drops it if the peer
// speaks to a closed socket. The peer does that to return credits, once it owes half of them.
func (c *Conn) isOutOfHand(stats qpactor.ConnStats) bool {
	return stats.EndConfirmed || stats.EndSent && !c.set.insists && 2*stats.SendCredits > c.window
}

// shut ends the caller's use of the stream, and reports whether it was the first to.
func (c *Conn) shut() bool {
	if !c.in.shut() {
		return false
	}
	c.markClosed(net.ErrClosed)
	c.readDeadline.set(time.Time{})
	c.writeDeadline.set(time.Time{})
	return true
}

// abandon resets a connection that nobody accepted.
func (c *Conn) abandon() {
	c.shut()
	c.actor.Abort(errors.New("its listener was closed before Accept"))
}
