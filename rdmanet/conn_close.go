package rdmanet

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// While Close waits it checks the connection's progress, at intervals that double between these
// bounds. Even a Close that need not wait stays for the first interval, so that a healthy peer has
// the time to close its end too before Close returns.
const (
	minLingerInterval = 5 * time.Millisecond
	maxLingerInterval = 100 * time.Millisecond
)

// Close ends blocked Reads and Writes at once, and drops the bytes that have not been read. If any
// bytes were dropped, the peer reads all that was written and then gets a reset in place of EOF, as
// on TCP.
//
// With TCP the kernel delivers what was written even after a program has exited, but here the
// program must do that itself. So Close waits for the delivery. How long it waits depends on the
// Linger of the [Dialer] or [ListenConfig]:
//
//   - By default, Close waits until the bytes no longer need this process. It gives up when the
//     peer has received nothing for 3 s, or at once if Close or a deadline has cut off the last
//     Write.
//   - If Linger is positive, Close waits until the peer confirms that it has everything. It gives
//     up when the peer has received nothing for Linger.
//   - If Linger is negative, Close does not wait, and returns nil.
//
// After Close has returned, delivery goes on in the background until Config.CloseTimeout passes
// without progress. Close's error matches [ErrUndelivered] if it gave up with bytes still on their
// way, or if some could not be sent.
//
// A callback of an Inline loop cannot wait, so there Close gives up at once. It then returns
// ErrUndelivered if anything was ever written.
func (c *Conn) Close() error {
	if first := c.markClosed(); !first {
		return c.opError("close", net.ErrClosed)
	}
	c.writeMu.Lock()
	written := c.bytesWritten
	c.writeMu.Unlock()
	c.receiver.closeActor(c.actor)
	if c.settings.linger < 0 {
		return nil
	}
	gaveUp := c.linger()
	if err := c.checkDelivery(written, gaveUp); err != nil {
		return c.opError("close", err)
	}
	return nil
}

// markClosed fails every Read and Write from now on. It reports whether this was its first call.
func (c *Conn) markClosed() (first bool) {
	if !c.receiver.stop() {
		return false
	}
	c.endLifetime(net.ErrClosed)
	// This stops the deadlines' timers.
	c.readDeadline.set(time.Time{})
	c.writeDeadline.set(time.Time{})
	return true
}

// linger waits until the connection has ended or no longer needs this process, and then returns
// nil. If it gives up before that, it returns the reason.
func (c *Conn) linger() (gaveUp error) {
	if err := c.actor.Loop().MayWait(); err != nil {
		return err
	}
	limit := c.settings.linger
	sent := c.actor.Stats().BytesSent
	lastProgress := time.Now()
	for interval := minLingerInterval; ; interval = min(2*interval, maxLingerInterval) {
		select {
		case <-c.receiver.connEnded:
			return nil
		case <-time.After(min(interval, limit)):
		}
		stats := c.actor.Stats()
		switch {
		case c.survivesExit(stats):
			return nil
		case !c.settings.explicitLinger && c.writeInterrupted.Load():
			return errors.New("the last Write was cut off")
		case stats.BytesSent != sent:
			sent = stats.BytesSent
			lastProgress = time.Now()
		case time.Since(lastProgress) >= limit:
			return fmt.Errorf("the peer has taken nothing for %v (Linger)", limit)
		}
	}
}

// survivesExit reports whether the whole stream, with its end, will reach the peer even if this
// process exits now.
func (c *Conn) survivesExit(stats qpactor.ConnStats) bool {
	if stats.EndConfirmed {
		return true
	}
	if !stats.EndSent || c.settings.explicitLinger {
		return false
	}
	// On iWARP, bytes that have been sent may still be in this host's kernel. Once the process has
	// exited, the kernel drops them if the peer sends anything to the closed socket. Even a peer
	// that writes nothing sends a frame to return credits, its permissions to send, once this end
	// has used half of peerWindow.
	peerWillReturnCredits := 2*stats.SendCredits <= c.peerWindow
	return !peerWillReturnCredits
}

// checkDelivery returns ErrUndelivered, with the reason, if some of the bytes that were written may
// not reach the peer. gaveUp is the result of linger.
func (c *Conn) checkDelivery(written uint64, gaveUp error) error {
	stats := c.actor.Stats()
	unsent := written - stats.BytesSent
	stillOnTheirWay := unsent > 0 || (written > 0 && !stats.EndSent)
	switch {
	case gaveUp != nil && stillOnTheirWay:
		return fmt.Errorf("%w: %w; the rest follows when the peer reads, if this process is still running",
			ErrUndelivered, gaveUp)
	case unsent > 0:
		return fmt.Errorf("%w: %d bytes were never sent: %w", ErrUndelivered, unsent, c.whySendFailed(net.ErrClosed))
	default:
		return nil
	}
}

// abortUnaccepted resets a connection that its listener's Accept will never return.
func (c *Conn) abortUnaccepted() {
	c.markClosed()
	c.actor.Abort(errors.New("its listener was closed before Accept"))
}
