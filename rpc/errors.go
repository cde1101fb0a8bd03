package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Method names an operation of a server. Its values are yours.
type Method uint16

// Code says why a server failed a request. Those from 1 to 65,279 are yours.
type Code uint16

// CodeFailed is the code of a handler's error that has none.
const CodeFailed Code = 0

// The codes that a server gives by itself.
const (
	// CodeNoMethod means that the server has no handler for the method.
	CodeNoMethod Code = 0xff00 + iota
	// CodePanic means that the handler panicked. The server's log has the stack.
	CodePanic
	// CodeCanceled matches [context.Canceled].
	CodeCanceled
	// CodeDeadline matches [context.DeadlineExceeded].
	CodeDeadline
	// CodeTooLarge means that the reply was larger than the connection allows. It matches [qpactor.ErrTooLarge].
	CodeTooLarge
	// CodeBacklog means that a large reply was dropped, because its client had stopped taking the many before it.
	CodeBacklog
)

var (
	// ErrClosed is the error of a client that was closed, or a server whose shutdown has begun. It matches [net.ErrClosed].
	ErrClosed = fmt.Errorf("rpc: %w", net.ErrClosed)
	// ErrAnswered means that the [Call] has already had its reply.
	ErrAnswered = errors.New("the call has already been answered; reply once")
)

// longestMessage bounds the words of a failure.
const longestMessage = 1024

// StatusError is a failure that a server reports. A handler gives one to
// [Call.Fail], and its caller finds it with [errors.As].
type StatusError struct {
	Code Code
	// Message is cut to 1,024 bytes on its way, or to fewer if the connection's MaxMessageSize demands it.
	Message string
}

// Error gives the code, and quotes the message, which is the peer's.
func (e *StatusError) Error() string {
	return fmt.Sprintf("code %d: %s", e.Code, strconv.Quote(e.Message))
}

// generalErrors are those that have a code of the library's.
var generalErrors = [...]struct {
	code Code
	err  error
}{{CodeCanceled, context.Canceled}, {CodeDeadline, context.DeadlineExceeded}, {CodeTooLarge, qpactor.ErrTooLarge}}

// Is matches a StatusError of the same code, whatever its message, and the errors that the codes name.
func (e *StatusError) Is(target error) bool {
	if other, ok := target.(*StatusError); ok {
		return other.Code == e.Code
	}
	for _, general := range generalErrors {
		if general.code == e.Code {
			return general.err == target
		}
	}
	return false
}

func failureOf(err error) frame {
	status, ok := errors.AsType[*StatusError](err)
	if !ok {
		status = &StatusError{CodeFailed, err.Error()}
		for _, general := range generalErrors {
			if errors.Is(err, general.err) {
				status.Code = general.code
			}
		}
	}
	return frame{kind: kindFailure, code: status.Code, body: []byte(status.Message[:min(len(status.Message), longestMessage)])}
}

// Error is the type of a call's error.
type Error struct {
	Method Method
	// Server is where the request last went. It is the zero value if it went nowhere.
	Server netip.AddrPort
	// MayHaveRun is false only if no handler has seen the request, or ever will. Then it is safe to repeat.
	MayHaveRun bool
	// Err is the cause: a [*StatusError], the context's error, [ErrClosed], or why the connection ended.
	Err error
}

// Error names the method, the server and the cause, and says whether the request can have run.
func (e *Error) Error() string {
	where, fate := "", "not run"
	if e.Server.IsValid() {
		where = " at " + e.Server.String()
	}
	if e.MayHaveRun {
		fate = "may have run"
	}
	return fmt.Sprintf("call method %d%s (%s): %v", e.Method, where, fate, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// MayHaveRun reports whether a handler can have seen the request of a call that ended with err.
func MayHaveRun(err error) bool {
	failure, ok := errors.AsType[*Error](err)
	return !ok || failure.MayHaveRun
}

// whyEnded returns an error that matches both ctx's error and its cause.
func whyEnded(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}
