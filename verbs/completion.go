package verbs

import (
	"fmt"
	"syscall"
)

// Completion is the result of a work request. If Status is not [StatusSuccess], only ID, Status,
// VendorError and QPNumber are valid.
type Completion struct {
	// ID is the ID of the work request.
	ID          uint64
	Status      Status
	Opcode      CompletionOpcode
	VendorError uint32
	// Length is the number of bytes received. On a UD QP it includes the [UDHeaderSize] bytes that
	// come first.
	Length uint32
	// Immediate is valid if Flags has [WithImmediate].
	Immediate uint32
	// QPNumber is the local QP's number.
	QPNumber uint32
	// SourceQP is the number of the QP that sent a datagram.
	SourceQP uint32
	Flags    CompletionFlags
	// The remaining fields describe a datagram on an InfiniBand link.
	PKeyIndex    uint16
	SourceLID    uint16
	ServiceLevel uint8
	PathBits     uint8
}

// Err returns nil for a success, and otherwise a [*CompletionError].
func (c Completion) Err() error {
	if c.Status == StatusSuccess {
		return nil
	}
	return &CompletionError{ID: c.ID, Status: c.Status, VendorError: c.VendorError, QPNumber: c.QPNumber}
}

// CompletionError describes a failed work request, with the fields of its [Completion]. After a
// failure an RC QP is in [StateError], and its other requests end with [StatusFlushed].
type CompletionError struct {
	ID          uint64
	Status      Status
	VendorError uint32
	QPNumber    uint32
}

// Error gives the status and its likely cause.
func (e *CompletionError) Error() string {
	text := fmt.Sprintf("work request on QP %d failed: %s", e.QPNumber, e.Status)
	if errno := e.Unwrap(); errno != nil {
		text += fmt.Sprintf(" (%v)", errno)
	} else if e.VendorError != 0 {
		text += fmt.Sprintf(" (vendor error %#x)", e.VendorError)
	}
	if cause := e.Status.likelyCause(); cause != "" {
		text += ": " + cause
	}
	return text
}

// Unwrap returns the errno behind [StatusRefusedByHost], and otherwise nil.
func (e *CompletionError) Unwrap() error {
	if e.Status != StatusRefusedByHost {
		return nil
	}
	return syscall.Errno(e.VendorError)
}

// Status is how a work request ended. Values not listed here can occur.
type Status uint32

// The statuses. [CompletionError] explains each in words.
const (
	StatusSuccess Status = iota
	StatusLocalLength
	StatusLocalQPOperation
	StatusLocalEECOperation
	StatusLocalProtection
	StatusFlushed
	StatusMemoryWindowBind
	StatusBadResponse
	StatusLocalAccess
	StatusRemoteInvalidRequest
	StatusRemoteAccess
	StatusRemoteOperation
	StatusRetryExceeded
	StatusRNRRetryExceeded
	StatusLocalRDDViolation
	StatusRemoteInvalidRDRequest
	StatusRemoteAbort
	StatusInvalidEECNumber
	StatusInvalidEECState
	StatusFatal
	StatusResponseTimeout
	StatusGeneral
)

// StatusRefusedByHost comes only from the embedded provider, [Soft]. It means that the host would
// not send a datagram, for example because it has no route. VendorError holds the errno, which the
// [CompletionError] matches. The QP keeps working.
const StatusRefusedByHost Status = 1 << 8

// String names the status.
func (s Status) String() string {
	if s == StatusRefusedByHost {
		return "refused by the host"
	}
	return nameOf(s, "Status", []string{
		"success", "local length error", "local QP operation error", "local EE context operation error",
		"local protection error", "flushed", "memory window bind error", "bad response", "local access error",
		"remote invalid request", "remote access error", "remote operation error", "retries exceeded",
		"receiver-not-ready retries exceeded", "local RDD violation", "remote invalid RD request",
		"aborted by the peer", "invalid EE context number", "invalid EE context state", "fatal error",
		"response timeout", "general error",
	})
}

func (s Status) likelyCause() string {
	switch s {
	case StatusLocalLength:
		return "the message is larger than the receive posted for it, or than the port allows; post larger receives"
	case StatusLocalQPOperation:
		return "the request does not suit this QP's type, limits or memory"
	case StatusLocalProtection:
		return "a local buffer's MR was closed, or lacks AccessLocalWrite"
	case StatusFlushed:
		return "the QP failed or was disconnected first; the cause is in an earlier completion or event"
	case StatusBadResponse:
		return "the peer answered with a packet that does not fit the request"
	case StatusLocalAccess:
		return "the peer's WRITE with immediate data broke the bounds or rights of a local MR"
	case StatusRemoteInvalidRequest:
		return "the message is larger than the peer's receive, an atomic is misaligned, " +
			"or the peer's QP does not allow this operation or so many READs at once"
	case StatusRemoteAccess:
		return "the remote key is wrong or revoked, the range lies outside the peer's MR, or that MR lacks the right"
	case StatusRemoteOperation:
		return "the peer could not complete it; its receive may name memory that it cannot write"
	case StatusRetryExceeded, StatusResponseTimeout:
		return "the peer does not answer: it is gone or unreachable, its QP is closed or not yet in RTR, " +
			"or the two QPs disagree on address, QP number or PSN"
	case StatusRNRRetryExceeded:
		return "the peer had no receive posted; post receives earlier, or raise the RNR retry count"
	case StatusRefusedByHost:
		return "the link is down or congested, the source address is gone, or no route or firewall rule lets it out; " +
			"see `ip address` and `ip route`"
	case StatusFatal, StatusGeneral:
		return "the device or the connection failed; see its async events and the kernel log"
	default:
		return ""
	}
}

// CompletionOpcode is the operation that a successful completion reports.
type CompletionOpcode uint32

// The completions of a send queue. A SEND or WRITE with immediate data completes as a plain one.
const (
	CompletedSend CompletionOpcode = iota
	CompletedWrite
	CompletedRead
	CompletedCompareSwap
	CompletedFetchAdd
)

// The completions of a receive queue: a message, or a peer's WRITE with immediate data.
const (
	CompletedRecv CompletionOpcode = 128 + iota
	CompletedWriteImmediate
)

// String names the operation.
func (o CompletionOpcode) String() string {
	switch o {
	case CompletedRecv:
		return "RECV"
	case CompletedWriteImmediate:
		return "RECV of WRITE with immediate"
	default:
		return nameOf(o, "CompletionOpcode", []string{"SEND", "WRITE", "READ", "compare-swap", "fetch-add"})
	}
}

// CompletionFlags says what came with a received message.
type CompletionFlags uint32

const (
	// WithGRH means that a datagram's header bytes are filled in. Ignore it on an RC QP.
	WithGRH CompletionFlags = 1 << iota
	// WithImmediate means that Completion.Immediate is valid.
	WithImmediate
)

// Has reports whether f includes all of want.
func (f CompletionFlags) Has(want CompletionFlags) bool { return f&want == want }

// String lists the flags.
func (f CompletionFlags) String() string { return namesOf(f, []string{"GRH", "Immediate"}) }
