package rdmanet

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Write copies p to the send queue piece by piece, and waits whenever that queue holds
// Config.HighWater bytes. Concurrent Writes do not interleave. After a timeout, n says how much was
// accepted, and the stream can go on from there.
//
// Short Writes that follow each other closely, such as those of a [net.Buffers], leave together.
// None waits for the next.
//
// In a callback of an Inline loop, Write fails where it would have to wait.
func (c *Conn) Write(p []byte) (n int, err error) {
	if err := c.lockOrFail(&c.writeMu); err != nil {
		return 0, c.opError("write", err)
	}
	defer c.writeMu.Unlock()
	ctx := c.writeDeadline.current()
	err = ctx.Err()
	if err == nil {
		n, err = c.actor.SendStream(ctx, p)
		c.bytesWritten += uint64(n)
	}
	switch {
	case err == nil:
		// An atomic store costs far more than a load.
		if c.writeInterrupted.Load() && n > 0 {
			c.writeInterrupted.Store(false)
		}
		// Code written for net.Conn expects its bytes to leave, even if it runs in a callback and
		// next waits for something that the loop knows nothing of.
		c.actor.Loop().SendNow()
		return n, nil
	case ctx.Err() != nil:
		c.writeInterrupted.Store(true)
		return n, c.opError("write", c.interruption(ctx))
	}
	return n, c.opError("write", withEPIPE(c.whySendFailed(err)))
}

// CloseWrite ends this side's stream, and returns at once. The peer reads all that was written and
// then [io.EOF], and can still write.
func (c *Conn) CloseWrite() error {
	if c.isClosed() {
		return c.opError("close", net.ErrClosed)
	}
	c.writeClosed.Store(true)
	return c.actor.CloseWrite()
}

// whySendFailed turns the error of a send into the cause that the user of a stream expects.
func (c *Conn) whySendFailed(sendErr error) error {
	if failure := c.receiver.connFailure(); failure != nil {
		return failure
	}
	switch {
	case !errors.Is(sendErr, net.ErrClosed):
		return causeOf(sendErr)
	case c.writeClosed.Load():
		return errWriteClosed
	default:
		return errPeerGone
	}
}

// withEPIPE makes a reset match EPIPE too. Whether a peer's Close is a reset depends on how much
// the peer had read, and a writer should not have to check for both errors.
func withEPIPE(cause error) error {
	if errors.Is(cause, qpactor.ErrReset) {
		return fmt.Errorf("%w: %w", syscall.EPIPE, cause)
	}
	return cause
}
