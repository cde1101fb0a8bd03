package cmevents

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"syscall"
)

// The causes that [errors.Is] tells apart, in [Event.Err] and in the error of a
// call. Those errors also match the errno behind them, and a timeout matches
// [os.ErrDeadlineExceeded].
var (
	// ErrNoListener means that the host answered, but nobody listens on that port.
	ErrNoListener = errors.New("nobody listens there")
	// ErrRejected means that the peer refused. [errors.As] finds a [*RejectError] with the details.
	ErrRejected = errors.New("rejected by the peer")
	// ErrUnreachable means that the peer did not answer in time, or cannot be reached.
	ErrUnreachable = errors.New("the peer is unreachable")
	// ErrAddrNotResolved means that no RDMA device leads to the address, or that nothing answers to it.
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
	// Event and Status are those of the event that reported the failure. Both
	// are zero if a call returned it; the zero EventType is never a failure.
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

// RejectError is a peer's refusal. It matches [ErrRejected].
type RejectError struct {
	// Reason is RejectByApplication unless the peer's stack refused by itself.
	Reason RejectReason
	// PrivateData is what the peer passed to Reject, padded as in [Event.PrivateData].
	PrivateData []byte
}

// Error gives the reason, and leaves the private data out.
func (e *RejectError) Error() string {
	if e.Reason == RejectByApplication {
		return "rejected by the peer's application"
	}
	return fmt.Sprintf("%v: %s", ErrRejected, e.Reason)
}

// Unexplained reports whether the refusal is one that the peer's application may never have
// seen. On InfiniBand and RoCE, Linux refuses one for a port that is bound to
// another address, or whose backlog is full, just as a Reject without private data does.
func (e *RejectError) Unexplained() bool {
	// Only those transports pad, so elsewhere no private data means none at all.
	return e.Reason == RejectByApplication && len(e.PrivateData) >= paddedRejection &&
		!slices.ContainsFunc(e.PrivateData, func(b byte) bool { return b != 0 })
}

// paddedRejection is the least that InfiniBand and RoCE pad a rejection's private data to.
const paddedRejection = 136

// Unwrap returns [ErrRejected].
func (e *RejectError) Unwrap() error { return ErrRejected }

// RejectReason is InfiniBand's code for a refusal. Values not listed here can occur.
type RejectReason uint16

// The common reasons. Closing a request unanswered counts as RejectByApplication.
const (
	RejectNoQP            RejectReason = 1
	RejectNoResources     RejectReason = 3
	RejectTimeout         RejectReason = 4
	RejectUnsupported     RejectReason = 5
	RejectStaleConnection RejectReason = 10
	RejectInvalidGID      RejectReason = 12
	RejectInvalidMTU      RejectReason = 26
	RejectByApplication   RejectReason = 28
	RejectVendorOption    RejectReason = 35

	rejectNoListener RejectReason = 8
)

// String gives the reason in words.
func (r RejectReason) String() string {
	switch r {
	case RejectNoQP:
		return "it has no QP available"
	case RejectNoResources:
		return "it is out of resources"
	case RejectTimeout:
		return "it gave up waiting"
	case RejectUnsupported:
		return "it does not support the request"
	case RejectStaleConnection:
		return "it still remembers an earlier connection of this QP; try again"
	case RejectInvalidGID:
		return "it does not have that GID"
	case RejectInvalidMTU:
		return "it cannot use that path MTU"
	case RejectByApplication:
		return "its application refused"
	case RejectVendorOption:
		return "it does not support a vendor option"
	default:
		return fmt.Sprintf("InfiniBand reject reason %d", uint16(r))
	}
}

// explained has its own words, and matches each of its kinds.
type explained struct {
	text  string
	kinds []error
}

func (e *explained) Error() string   { return e.text }
func (e *explained) Unwrap() []error { return e.kinds }

func explain(text string, kinds ...error) error {
	e := &explained{text: text}
	for _, kind := range kinds {
		if kind == nil {
			continue
		}
		e.kinds = append(e.kinds, kind)
		if errors.Is(kind, syscall.ETIMEDOUT) {
			e.kinds = append(e.kinds, os.ErrDeadlineExceeded)
		}
	}
	return e
}

func invalid(format string, args ...any) error {
	return explain(fmt.Sprintf(format, args...), syscall.EINVAL)
}

func isAny(err error, errnos ...syscall.Errno) bool {
	for _, errno := range errnos {
		if errors.Is(err, errno) {
			return true
		}
	}
	return false
}
