package cmevents

import (
	"fmt"
	"slices"
)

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

// Unexplained reports whether the refusal may have come from the peer's kernel, without its
// application seeing the request. On InfiniBand and RoCE, Linux refuses a request if the listener
// is bound to another address, or if its backlog is full, and that looks just like a Reject without
// private data.
func (e *RejectError) Unexplained() bool {
	// Only InfiniBand and RoCE pad the private data, so its length tells the transport.
	isPadded := len(e.PrivateData) >= paddedRejection
	hasData := slices.ContainsFunc(e.PrivateData, func(b byte) bool { return b != 0 })
	return e.Reason == RejectByApplication && isPadded && !hasData
}

// paddedRejection is the shortest length to which InfiniBand and RoCE pad a rejection's private
// data.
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
