package rdmanet

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// ErrUndelivered means that [Conn.Close] has returned while some bytes that Write accepted may not
// have reached the peer.
var ErrUndelivered = errors.New("not all that was written has been delivered")

var (
	errLoopAndGroup = errors.New("both Loop and Group are set; set at most one")

	errRaw = fmt.Errorf("a stream needs the managed protocol; leave Config.Raw unset: %w", errors.ErrUnsupported)

	errWriteClosed = fmt.Errorf("%w: CloseWrite was called", syscall.EPIPE)
	errPeerGone    = fmt.Errorf("%w: the peer has closed the connection, or it has ended", syscall.EPIPE)
)

// setupFailed wraps the error of a Listen, Accept or Dial in a *net.OpError.
func setupFailed(op string, err error) error {
	opErr := &net.OpError{Op: op, Net: networkName, Err: setupError{cause: causeOf(err)}}
	if failure, ok := errors.AsType[*qpactor.Error](err); ok && failure.Addr.IsValid() {
		opErr.Addr = Addr{AddrPort: failure.Addr}
	}
	return opErr
}

// causeOf strips a *qpactor.Error of its operation and address, which a net.OpError would repeat.
func causeOf(err error) error {
	if failure, ok := errors.AsType[*qpactor.Error](err); ok {
		return failure.Err
	}
	return err
}

// setupError gives a cause a Timeout method. The Timeout of a net.OpError asks only the error
// directly inside it, and so would miss a timeout that is wrapped more deeply.
type setupError struct{ cause error }

func (e setupError) Error() string { return e.cause.Error() }
func (e setupError) Unwrap() error { return e.cause }

func (e setupError) Timeout() bool {
	if netErr, ok := errors.AsType[net.Error](e.cause); ok && netErr.Timeout() {
		return true
	}
	return errors.Is(e.cause, os.ErrDeadlineExceeded)
}

// brokenError is why a connection has ended. It matches all that its cause matches, except
// os.ErrDeadlineExceeded and net.ErrClosed. Those two would mislead a caller, which retries after a
// deadline, and takes ErrClosed to mean that it called Close itself.
type brokenError struct{ cause error }

func (e brokenError) Error() string { return e.cause.Error() }

func (e brokenError) Is(target error) bool {
	return target != os.ErrDeadlineExceeded && target != net.ErrClosed && errors.Is(e.cause, target)
}

func (e brokenError) As(target any) bool { return errors.As(e.cause, target) }
