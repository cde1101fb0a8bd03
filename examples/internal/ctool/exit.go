package ctool

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// Finish prints the closing lines of the tool with that name, and returns its exit status. If err
// is not nil, Finish first prints the C tool's line about a failed event to standard output, and
// the cause in words to standard error.
func Finish(name string, err error) int {
	event, status := result(err)
	if event != "" {
		fmt.Printf("%s: event: RDMA_CM_EVENT_%s, error: %d\n", name, event, status)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
	}
	fmt.Printf("test complete\nreturn status %d\n", status)
	// The status may be negative, and a process's exit status keeps only its low byte.
	return status & 0xff
}

// ExitError is a failure for which the C tool has a status of its own.
type ExitError struct {
	Status int
	Err    error
}

func (e ExitError) Error() string { return e.Err.Error() }
func (e ExitError) Unwrap() error { return e.Err }

const (
	// statusFailed is what a failed call returns in C.
	statusFailed = -1
	// statusUnknownName is getaddrinfo's EAI_NONAME.
	statusUnknownName = -2
)

// failureEvents has the C names of the events that report a failure.
var failureEvents = map[cmevents.EventType]string{
	cmevents.EventAddrError:      "ADDR_ERROR",
	cmevents.EventRouteError:     "ROUTE_ERROR",
	cmevents.EventConnectError:   "CONNECT_ERROR",
	cmevents.EventUnreachable:    "UNREACHABLE",
	cmevents.EventRejected:       "REJECTED",
	cmevents.EventMulticastError: "MULTICAST_ERROR",
}

// result returns the C tool's status for err. If an event caused err, result also returns the
// event's name.
func result(err error) (event string, status int) {
	if exit, ok := errors.AsType[ExitError](err); ok {
		return "", exit.Status
	}
	if cmErr, ok := errors.AsType[*cmevents.Error](err); ok && failureEvents[cmErr.Event] != "" {
		return failureEvents[cmErr.Event], cmp.Or(int(cmErr.Status), statusFailed)
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "", statusUnknownName
	}
	switch {
	case err == nil:
		return "", 0
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "", -int(syscall.ETIMEDOUT)
	case errors.Is(err, syscall.ENOMEM):
		return "", -int(syscall.ENOMEM)
	default:
		return "", statusFailed
	}
}
