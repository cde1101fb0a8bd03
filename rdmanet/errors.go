package rdmanet

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// ErrUndelivered is in the error of a [Conn.Close] that returns while bytes which Write accepted may not have reached the peer.
var ErrUndelivered = errors.New("not all that was written has been delivered")

var (
	errRaw         = fmt.Errorf("a stream needs the managed protocol; leave Config.Raw unset: %w", errors.ErrUnsupported)
	errWriteClosed = fmt.Errorf("%w: CloseWrite was called", syscall.EPIPE)
	errPeerGone    = fmt.Errorf("%w: the peer has closed the connection, or it has ended", syscall.EPIPE)
)

// setupFailed is the error of a Listen, Accept or Dial.
func setupFailed(op string, err error) error {
	failure := &net.OpError{Op: op, Net: networkName, Err: setupError{causeOf(err)}}
	if below, ok := errors.AsType[*qpactor.Error](err); ok && below.Addr.IsValid() {
		failure.Addr = Addr{below.Addr}
	}
	return failure
}

// causeOf drops the operation and the address, which a net.OpError gives itself.
func causeOf(err error) error {
	if below, ok := errors.AsType[*qpactor.Error](err); ok {
		return below.Err
	}
	return err
}

// setupError has a Timeout method, since net.OpError looks only one level down for it.
type setupError struct{ error }

func (e setupError) Unwrap() error { return e.error }

func (e setupError) Timeout() bool {
	timed, ok := errors.AsType[net.Error](e.error)
	return ok && timed.Timeout() || errors.Is(e.error, os.ErrDeadlineExceeded)
}

// brokenError is why a connection ended. Callers retry after
// os.ErrDeadlineExceeded and take net.ErrClosed for their own Close, so it
// matches everything that its cause does but those two.
type brokenError struct{ cause error }

func (e brokenError) Error() string { return e.cause.Error() }

func (e brokenError) Is(target error) bool {
	return target != os.ErrDeadlineExceeded && target != net.ErrClosed && errors.Is(e.cause, target)
}

func (e brokenError) As(target any) bool { return errors.As(e.cause, target) }
