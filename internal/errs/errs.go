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

// limitFields is the fields that LimitError and the public verbs.LimitError both have.
type limitFields = struct {
	Field string
	Value int64
	Limit int64
	Of    string
}

// LimitError is a number that is out of range. It is verbs.LimitError for the packages below verbs,
// and the fields are described there. It matches syscall.EINVAL.
type LimitError limitFields

// Error names the field, its value and the limit.
func (e *LimitError) Error() string {
	bound := "at most"
	if e.Value < e.Limit {
		bound = "at least"
	}
	return fmt.Sprintf("%s is %d, but %s takes %s %d", e.Field, e.Value, e.Of, bound, e.Limit)
}

// Unwrap returns syscall.EINVAL.
func (e *LimitError) Unwrap() error { return syscall.EINVAL }

// Within returns a *LimitError unless value lies from least to most. field names the number, and of
// says whose limit it is.
func Within(field string, value, least, most int, of string) error {
	return WithinAs[LimitError](field, value, least, most, of)
}

// WithinAs does what Within does, and returns an *E. The public packages call it with
// verbs.LimitError, which this package lies below and so cannot name.
func WithinAs[E ~limitFields, P interface {
	*E
	error
}, N ~int | ~int64](field string, value, least, most N, of string) error {
	if value >= least && value <= most {
		return nil
	}
	limit := min(max(value, least), most)
	return P(&E{Field: field, Value: int64(value), Limit: int64(limit), Of: of})
}
