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

// Method names an operation of a server. You choose the values.
type Method uint16

// Code says why a server failed a request. The codes from 1 to 65,279 are yours to choose.
type Code uint16

// CodeFailed is the code of a handler's error that has no code of its own.
const CodeFailed Code = 0

// The codes that a server gives by itself.
const (
	// CodeNoMethod means that the server has no handler for the method.
	CodeNoMethod Code = 0xff00 + iota
	// CodePanic means that the handler panicked. The server's log has the stack.
	CodePanic
	// CodeCanceled means that the call was cancelled. It matches [context.Canceled].
	CodeCanceled
	// CodeDeadline means that a deadline passed. It matches [context.DeadlineExceeded].
	CodeDeadline
	// CodeTooLarge means that the reply was larger than the connection allows. It matches
	// [qpactor.ErrTooLarge].
	CodeTooLarge
	// CodeBacklog means that a large reply was dropped, because many earlier replies were waiting
	// and their client had stopped receiving them.
	CodeBacklog
)

var (
	// ErrClosed is the error of a client that was closed, or of a server whose shutdown has begun.
	// It matches [net.ErrClosed].
	ErrClosed = fmt.Errorf("rpc: %w", net.ErrClosed)
	// ErrNotConnected is the error of a call with Request.FailFast while the client has no server.
	ErrNotConnected = errors.New("no server is connected")
	// ErrRefused means that ServerConfig.Admit has refused the client. The error also holds the
	// server's reason, as a [*StatusError].
	ErrRefused = errors.New("the server has refused the session")
	// ErrSessionEnded means that the server has called [Session.End]. The error also holds the
	// server's reason, as a [*StatusError].
	ErrSessionEnded = errors.New("the server has ended the session")
	// ErrOfferOverdue means that the client ended the session to get an offer back, because
	// Request.ReturnWithin had passed.
	ErrOfferOverdue = errors.New("the server did not give an offer back in time")
	// ErrAnswered means that the [Call] has already had its reply.
	ErrAnswered = errors.New("the call has already been answered; reply once")
)

// maxFailureMessage is the most bytes in the text of a failure.
const maxFailureMessage = 1024

// StatusError is a failure that a server reports. A handler gives one to [Call.Fail], and the
// client finds it in the call's error with [errors.As].
type StatusError struct {
	// Code is a code that you chose, or one of this package's Code constants.
	Code Code
	// Message is cut to 1,024 bytes when it is sent, or to fewer if the connection's MaxMessageSize
	// demands it.
	Message string
}

// Error returns the code and the message. It quotes the message, since that comes from the peer.
func (e *StatusError) Error() string {
	return fmt.Sprintf("code %d: %s", e.Code, strconv.Quote(e.Message))
}

// codedErrors lists the errors that have one of the library's codes, and so still match at the
// client.
var codedErrors = [...]struct {
	code Code
	err  error
}{
	{code: CodeCanceled, err: context.Canceled},
	{code: CodeDeadline, err: context.DeadlineExceeded},
	{code: CodeTooLarge, err: qpactor.ErrTooLarge},
}

// Is matches a StatusError with the same code, whatever its message. It also matches the error that
// [CodeCanceled], [CodeDeadline] or [CodeTooLarge] stands for.
func (e *StatusError) Is(target error) bool {
	if other, ok := target.(*StatusError); ok {
		return other.Code == e.Code
	}
	for _, coded := range codedErrors {
		if coded.code == e.Code {
			return coded.err == target
		}
	}
	return false
}

// failureOf returns the frame that reports err to a client. The caller sets its id.
func failureOf(err error) frame {
	status, ok := errors.AsType[*StatusError](err)
	if !ok {
		status = &StatusError{Code: CodeFailed, Message: err.Error()}
		for _, coded := range codedErrors {
			if errors.Is(err, coded.err) {
				status.Code = coded.code
			}
		}
	}
	message := status.Message[:min(len(status.Message), maxFailureMessage)]
	return frame{kind: kindFailure, code: status.Code, body: []byte(message)}
}

// statusOf returns the error that a failure or a kindEnd reports.
func statusOf(f *frame) *StatusError {
	message := f.body[:min(len(f.body), maxFailureMessage)]
	return &StatusError{Code: f.code, Message: string(message)}
}

// Error is the type of a call's error.
type Error struct {
	// Method is the method that was called.
	Method Method
	// Server is where the request last went. It is the zero value if it went nowhere.
	Server netip.AddrPort
	// MayHaveRun is false only if no handler has seen the request, or ever will. The call is then
	// safe to repeat.
	MayHaveRun bool
	// Err is the cause: a [*StatusError], the context's error, [ErrClosed], or why the connection
	// ended.
	Err error
}

// Error names the method, the server and the cause, and says whether the request may have run.
func (e *Error) Error() string {
	where := ""
	if e.Server.IsValid() {
		where = " at " + e.Server.String()
	}
	status := "not run"
	if e.MayHaveRun {
		status = "may have run"
	}
	return fmt.Sprintf("call method %d%s (%s): %v", e.Method, where, status, e.Err)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// MayHaveRun reports whether a handler may have seen the request of a call that ended with err. If
// it reports false, the call is safe to repeat.
func MayHaveRun(err error) bool {
	failure, ok := errors.AsType[*Error](err)
	return !ok || failure.MayHaveRun
}

// whyEnded returns an error that matches both ctx's error and its cause.
func whyEnded(ctx context.Context) error {
	err := ctx.Err()
	cause := context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}
