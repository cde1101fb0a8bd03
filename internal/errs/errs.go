// Package errs has the two kinds of error that every layer makes: one that
// puts a general error into better words, and one for a number that is out of range.
package errs

import (
	"fmt"
	"syscall"
)

// Worded returns an error that reads as the formatted text alone, and that
// errors.Is matches with kind. Unlike %w, it leaves kind's own text out.
func Worded(kind error, format string, args ...any) error {
	return &wordedError{text: fmt.Sprintf(format, args...), kind: kind}
}

// Invalid is Worded for a bad argument. It matches syscall.EINVAL.
func Invalid(format string, args ...any) error {
	return Worded(syscall.EINVAL, format, args...)
}

type wordedError struct {
	text string
	kind error
}

func (e *wordedError) Error() string { return e.text }
func (e *wordedError) Unwrap() error { return e.kind }

// LimitError is a number that a device, a queue or the protocol does not allow.
// It matches [syscall.EINVAL]. Users know it as verbs.LimitError.
type LimitError struct {
	// Field names the number, as in "QPConfig.SendDepth".
	Field string
	// Value is the number that was given.
	Value int64
	// Limit is the bound that Value passed: the maximum, or the minimum if Value is below it.
	Limit int64
	// Of says whose limit it is, as in "rxe0" or "this QP".
	Of string
}

// Error names the field, its value and the limit.
func (e *LimitError) Error() string {
	bound := "at most"
	if e.Value < e.Limit {
		bound = "at least"
	}
	return fmt.Sprintf("%s is %d, but %s takes %s %d", e.Field, e.Value, e.Of, bound, e.Limit)
}

// Unwrap returns [syscall.EINVAL].
func (e *LimitError) Unwrap() error { return syscall.EINVAL }

// Within returns a *LimitError unless value lies from least to most. The
// arguments field and of are as in that type.
func Within(field string, value, least, most int, of string) error {
	if value >= least && value <= most {
		return nil
	}
	limit := min(max(value, least), most)
	return &LimitError{Field: field, Value: int64(value), Limit: int64(limit), Of: of}
}
