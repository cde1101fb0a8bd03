package ctool

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// Tool is one of ucmatose, udaddy and mckey.
type Tool struct {
	// Name begins its lines.
	Name string
	// Datagram is true for UD, whose refusals come as other events than RC's.
	Datagram bool
}

// Finish reports err, if any, prints the closing lines, and returns the exit status.
// The C tool's line about a failed event goes to stdout, and the cause in words to stderr.
func (t Tool) Finish(err error) int {
	event, status := t.Status(err)
	if event != "" {
		fmt.Printf("%s: event: RDMA_CM_EVENT_%s, error: %d\n", t.Name, event, status)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", t.Name, err)
	}
	fmt.Printf("test complete\nreturn status %d\n", status)
	return status & 0xff
}

// Exit is an error for which the C tool has a status of its own.
type Exit struct { //nolint:errname // It reads as ctool.Exit{Status: 1}.
	Status int
	Err    error
}

func (e Exit) Error() string { return e.Err.Error() }
func (e Exit) Unwrap() error { return e.Err }

// The statuses that InfiniBand's connection manager and getaddrinfo give.
const (
	rcNoListener = 8
	udNoListener = 1
	udRejected   = 2
	unknownName  = -2
	failedCall   = -1
)

// Status returns the C tool's result for err, and the name of the event behind it, if there was one.
func (t Tool) Status(err error) (event string, status int) {
	if err == nil {
		return "", 0
	}
	if exit, ok := errors.AsType[Exit](err); ok {
		return "", exit.Status
	}
	status = failedCall
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		status = -int(errno)
	}
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	_, lookup := errors.AsType[*net.DNSError](err)
	switch {
	case lookup:
		return "", unknownName
	case errors.Is(err, cmevents.ErrNoListener) && t.Datagram:
		return "UNREACHABLE", udNoListener
	case errors.Is(err, cmevents.ErrNoListener):
		return "REJECTED", rcNoListener
	case rejected && t.Datagram:
		return "UNREACHABLE", udRejected
	case rejected:
		return "REJECTED", int(rejection.Reason)
	case errors.Is(err, cmevents.ErrAddrNotResolved):
		return "ADDR_ERROR", status
	case errors.Is(err, cmevents.ErrRouteNotResolved):
		return "ROUTE_ERROR", status
	case errors.Is(err, cmevents.ErrUnreachable) && errors.Is(err, os.ErrDeadlineExceeded):
		return "UNREACHABLE", -int(syscall.ETIMEDOUT)
	case errors.Is(err, cmevents.ErrUnreachable):
		return "UNREACHABLE", status
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "", -int(syscall.ETIMEDOUT)
	case errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.ECONNRESET):
		return "", status
	default:
		return "", failedCall
	}
}
