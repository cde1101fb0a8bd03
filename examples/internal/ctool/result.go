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

// Tool is one of ucmatose, udaddy and mckey.
type Tool struct {
	// Name begins its lines.
	Name string
}

// Finish reports err, if any, prints the closing lines, and returns the exit status.
// The C tool's line about a failed event goes to stdout, and the cause in words to stderr.
func (t Tool) Finish(err error) int {
	event, status := result(err)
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

const (
	failedCall = -1
	// unknownName is getaddrinfo's EAI_NONAME.
	unknownName = -2
)

var failureEvents = map[cmevents.EventType]string{
	cmevents.EventAddrError:      "ADDR_ERROR",
	cmevents.EventRouteError:     "ROUTE_ERROR",
	cmevents.EventConnectError:   "CONNECT_ERROR",
	cmevents.EventUnreachable:    "UNREACHABLE",
	cmevents.EventRejected:       "REJECTED",
	cmevents.EventMulticastError: "MULTICAST_ERROR",
}

// result returns the C tool's status for err, and the name of the event behind it, if there was one.
func result(err error) (event string, status int) {
	if exit, ok := errors.AsType[Exit](err); ok {
		return "", exit.Status
	}
	if step, ok := errors.AsType[*cmevents.Error](err); ok && failureEvents[step.Event] != "" {
		return failureEvents[step.Event], cmp.Or(int(step.Status), failedCall)
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "", unknownName
	}
	switch {
	case err == nil:
		return "", 0
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "", -int(syscall.ETIMEDOUT)
	case errors.Is(err, syscall.ENOMEM):
		return "", -int(syscall.ENOMEM)
	default:
		return "", failedCall
	}
}
