package cmevents

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// These are the causes of failure that [errors.Is] can tell apart, both in [Event.Err] and in the
// error of a call. An error also matches the errno behind it, and a timeout matches
// [os.ErrDeadlineExceeded].
var (
	// ErrNoListener means that the host answered, but nobody listens on that port.
	ErrNoListener = errors.New("nobody listens there")
	// ErrRejected means that the peer refused. [errors.As] finds a [*RejectError] with the details.
	ErrRejected = errors.New("rejected by the peer")
	// ErrUnreachable means that the peer did not answer in time, or cannot be reached.
	ErrUnreachable = errors.New("the peer is unreachable")
	// ErrAddrNotResolved means that no RDMA device leads to the address, or that nothing answers to
	// it.
	ErrAddrNotResolved = errors.New("the address was not resolved")
	// ErrRouteNotResolved means that the fabric has no path to the peer.
	ErrRouteNotResolved = errors.New("the route was not resolved")
	// ErrDeviceRemoved means that the id's device is gone.
	ErrDeviceRemoved = errors.New("the RDMA device was removed")
)

// Error is the type of this package's errors.
type Error struct {
	// Op is the step that failed, such as "bind", "resolve address" or "connect".
	Op string
	// Addr is the address that the step was about, if any. A group has port 0.
	Addr netip.AddrPort
	// Err is the cause, with its remedy.
	Err error
	// Event and Status come from the event that reported the failure. Both are zero if a call
	// returned the error; no failure has the zero EventType.
	Event  EventType
	Status int32
}

// Error names the step, the address, the cause and the remedy.
func (e *Error) Error() string {
	switch {
	case !e.Addr.IsValid():
		return fmt.Sprintf("%s: %v", e.Op, e.Err)
	case e.Addr.Port() == 0:
		return fmt.Sprintf("%s %s: %v", e.Op, e.Addr.Addr(), e.Err)
	default:
		return fmt.Sprintf("%s %s: %v", e.Op, e.Addr, e.Err)
	}
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// Timeout reports whether the step ran out of time.
func (e *Error) Timeout() bool { return errors.Is(e.Err, os.ErrDeadlineExceeded) }

// These are the values of Error.Op that several places use.
const (
	opResolveAddr  = "resolve address"
	opResolveRoute = "resolve route to"
	opSetUpQP      = "set up QP"
	opConnect      = "connect to"
	opAccept       = "accept"
	opDisconnect   = "disconnect from"
	opJoin         = "join group"
)

// failed wraps err in an *Error that names the id's peer. It returns nil if err is nil.
func (id *ID) failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return &Error{Op: op, Addr: id.RemoteAddr(), Err: err}
}

// explain returns an error that reads as text, and matches each of the kinds that is not nil. One
// that matches ETIMEDOUT matches os.ErrDeadlineExceeded too.
func explain(text string, kinds ...error) error {
	kind := errors.Join(kinds...)
	if errors.Is(kind, syscall.ETIMEDOUT) {
		kind = errors.Join(kind, os.ErrDeadlineExceeded)
	}
	return errs.Worded(kind, "%s", text)
}

// withOrderHint adds a rule about the order of calls to a provider's EINVAL, which is all that the
// kernel says of a call that came at the wrong step. It returns any other err as it is.
func withOrderHint(err error, rule string) error {
	if errors.Is(err, syscall.EINVAL) {
		return fmt.Errorf("%w; %s", err, rule)
	}
	return err
}

func isAny(err error, errnos ...syscall.Errno) bool {
	for _, errno := range errnos {
		if errors.Is(err, errno) {
			return true
		}
	}
	return false
}
