package qpactor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// ErrWouldBlock means that a queue is at its cap and took nothing. After a
// send, OnWritable tells when to try again. It is [loop.ErrWouldBlock].
var ErrWouldBlock = loop.ErrWouldBlock

// These errors say why a connection ended or a dial failed. The errors of package cmevents tell
// apart a closed port, a rejection, a silent address and a removed device.
var (
	// ErrAborted means that Abort was called, or that a shutdown's deadline passed. The error also
	// matches the cause that was given to Abort.
	ErrAborted = errors.New("aborted")
	// ErrReset means that the peer went away without a graceful close, or before it had taken all
	// that was sent.
	ErrReset = errs.Worded(syscall.ECONNRESET, "reset by the peer")
	// ErrPeerDead means that the peer stopped answering.
	ErrPeerDead = errs.Worded(os.ErrDeadlineExceeded, "peer dead")
	// ErrStalled means that a connection ran into Config.StallTimeout or Config.CloseTimeout.
	ErrStalled = errs.Worded(os.ErrDeadlineExceeded, "stalled")
	// ErrIdle means that a connection ran into Config.IdleTimeout.
	ErrIdle = errs.Worded(os.ErrDeadlineExceeded, "idle")
	// ErrProtocol means that the peer broke the protocol's rules or this side's limits.
	ErrProtocol = errors.New("protocol error")
	// ErrNotManaged means that one end is managed and the other is not.
	ErrNotManaged = errors.New("only one end speaks rdmaloop's managed protocol; " +
		"set Config.Raw on both, or on neither")
	// ErrOverloaded means that a managed listener was at a limit, out of memory or QPs, or shutting
	// down.
	ErrOverloaded = errs.Worded(cmevents.ErrRejected, "the server cannot take another connection")
)

// These errors say why a send or an operation was refused. The connection is unharmed.
var (
	// ErrTooLarge means that a message is larger than can be sent or received.
	ErrTooLarge = errs.Worded(syscall.EMSGSIZE, "message too large")
	// ErrOutOfBounds means that an operation would reach outside a [Remote].
	ErrOutOfBounds = errors.New("outside the remote region")
	// ErrNoRight means that a [Remote] was not exposed for that operation.
	ErrNoRight = errs.Worded(os.ErrPermission, "the remote region does not allow it")
	// ErrReleased means that a [Buffer] has already been released or sent, or that its region is
	// closed.
	ErrReleased = errors.New("the buffer has already been released or sent, or its region closed")
	// ErrInUse means that a [Region] cannot be revoked while sends or operations use it.
	ErrInUse = errs.Worded(syscall.EBUSY, "this side's sends or operations still use it; Flush first, or Close it")
)

// Error names the operation and the address that an error is about.
type Error struct {
	// Op names the operation, such as "dial", "listen", "send to" or "connection with".
	Op string
	// Addr is the peer's address, or a listener's own.
	Addr netip.AddrPort
	// Err is the cause, with its remedy.
	Err error
}

// Error joins the operation, the address and the cause.
func (e *Error) Error() string {
	cause := e.Err
	// The CM's error names the address too, which would then be printed twice.
	step, ok := cause.(*cmevents.Error) //nolint:errorlint // Only a direct cause can be reworded.
	if ok && step.Addr == e.Addr {
		cause = fmt.Errorf("%s: %w", strings.TrimSuffix(step.Op, " to"), step.Err)
	}
	if !e.Addr.IsValid() {
		return fmt.Sprintf("%s: %v", e.Op, cause)
	}
	return fmt.Sprintf("%s %s: %v", e.Op, e.Addr, cause)
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// Timeout reports whether a time limit ran out.
func (e *Error) Timeout() bool {
	return errors.Is(e.Err, os.ErrDeadlineExceeded) || errors.Is(e.Err, context.DeadlineExceeded)
}

// PanicError is the cause of an actor's end if one of its callbacks has panicked, or has called
// runtime.Goexit.
type PanicError struct {
	// Value is what was passed to panic, and nil for runtime.Goexit.
	Value any
	// Stack is the callback's stack trace.
	Stack []byte
}

// Error gives the value and the stack.
func (e *PanicError) Error() string {
	if e.Value == nil {
		return fmt.Sprintf("a callback called runtime.Goexit\n%s", e.Stack)
	}
	return fmt.Sprintf("a callback panicked: %v\n%s", e.Value, e.Stack)
}

// Unwrap returns the value, if that is an error.
func (e *PanicError) Unwrap() error {
	err, _ := e.Value.(error)
	return err
}

// closedError is the error for work on an actor that is ending. Each actor makes its own, which is
// how Abort recognises one of its own refusals.
type closedError struct{ cause error }

func (e *closedError) Error() string {
	if e.cause == nil {
		return "closed"
	}
	return "closed: " + e.cause.Error()
}

func (e *closedError) Unwrap() []error {
	if e.cause == nil {
		return []error{net.ErrClosed}
	}
	return []error{net.ErrClosed, e.cause}
}

func abortedBy(cause error) error {
	if cause == nil {
		return ErrAborted
	}
	return fmt.Errorf("%w: %w", ErrAborted, cause)
}

func protocolErrorf(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrProtocol, fmt.Errorf(format, args...))
}

// endings sorts causes for the loop's counters. A cause can match several, and the first match in
// this list counts.
var endings = []struct {
	err    error
	ending reactor.Ending
}{
	{ErrAborted, reactor.EndAborted},
	{cmevents.ErrDeviceRemoved, reactor.EndDeviceRemoved},
	{ErrProtocol, reactor.EndProtocol},
	{ErrPeerDead, reactor.EndPeerDead},
	{ErrStalled, reactor.EndStalled},
	{ErrIdle, reactor.EndIdle},
	{ErrReset, reactor.EndReset},
}

// endingOf returns the kind of end under which a cause is counted and logged.
func endingOf(cause error) reactor.Ending {
	if cause == nil {
		return reactor.EndClean
	}
	if _, ok := errors.AsType[*PanicError](cause); ok {
		return reactor.EndPanic
	}
	for _, known := range endings {
		if errors.Is(cause, known.err) {
			return known.ending
		}
	}
	return reactor.EndOther
}
