// Package session connects a client of the rdmaloop command to the same command's server. It
// explains a dial that finds no server or the wrong one, and lets a goroutine wait for the
// connection to end.
package session

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// ErrUnexpectedMessage is the cause with which a client aborts a server that speaks out of turn.
var ErrUnexpectedMessage = errors.New("the server sent a message that nobody asked for")

// Service describes the server that a client expects.
type Service struct {
	// Command is the command line that starts the server.
	Command string
	// Hello is the private data with which the server accepts a connection.
	Hello string
}

// WrongServer returns the error for a peer that is some other program, or another version.
func (s Service) WrongServer() error {
	return fmt.Errorf("what listens there is not %q of a matching version", s.Command)
}

// Dial connects to the service at address. Only ctx limits how long that takes. The handler must
// have no OnClose, because the returned Conn reports the connection's end.
func (s Service) Dial(
	ctx context.Context, l *loop.Loop, address string, config qpactor.Config, handler qpactor.Handler,
) (*Conn, error) {
	c := &Conn{done: make(chan struct{})}
	config.HandshakeTimeout = -1 // A negative value means no limit.
	handler.OnClose = func(_ *qpactor.Conn, cause error) {
		c.cause = cause
		close(c.done)
	}
	conn, err := qpactor.Dial(ctx, l, address, config, handler)
	if err != nil {
		return nil, s.explain(err)
	}
	if string(conn.PrivateData()) != s.Hello {
		err := s.WrongServer()
		conn.Abort(err)
		return nil, err
	}
	c.Conn = conn
	return c, nil
}

// explain adds what the user should do about a failed dial, where the command knows better than
// the library does.
func (s Service) explain(err error) error {
	if errors.Is(err, cmevents.ErrNoListener) {
		return fmt.Errorf("%s; start %q there", console.Cause(err), s.Command)
	}
	// An unexplained rejection may come from the peer's kernel, and so says nothing of the server.
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	rejectedByServer := rejected && !rejection.Unexplained()
	if rejectedByServer || errors.Is(err, qpactor.ErrNotManaged) {
		return fmt.Errorf("%s; probably %w", console.Cause(err), s.WrongServer())
	}
	return err
}

// Conn is a client's connection to a [Service]. Wait and Shutdown block, so a callback must not
// call them.
type Conn struct {
	*qpactor.Conn
	// OnClose sets cause, and then closes done.
	cause error
	done  chan struct{}
}

// Ended returns a channel that is closed once the connection has run its last callback.
func (c *Conn) Ended() <-chan struct{} { return c.done }

// EarlyEnd returns the error for a connection that ended while the client still needed it. Even a
// graceful close is a failure then. Call it only after the channel of Ended has been closed.
func (c *Conn) EarlyEnd() error {
	if c.cause == nil {
		return errors.New("the server closed the connection; was it stopped?")
	}
	return c.cause
}

// Wait waits for the connection to end and returns the cause, which is nil after a graceful close.
// If ctx ends first, Wait returns ctx's cause.
func (c *Conn) Wait(ctx context.Context) error {
	select {
	case <-c.done:
		return c.cause
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Shutdown closes the connection gracefully, and waits for it to end.
func (c *Conn) Shutdown(ctx context.Context) error {
	closeErr := c.Close()
	return errors.Join(closeErr, c.Wait(ctx))
}

// WithTimeout returns a context that ends after timeout, with a cause that says how long that was.
func WithTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("waited %v", timeout))
}
