package verbs

import (
	"errors"
	"fmt"
	"syscall"
)

// ErrQueueFull means that a queue has no room for another work request.
var ErrQueueFull = errors.New("the queue is full; poll its completions and post again, or create it deeper " +
	"(an unsignalled send keeps its slot until a later signalled one is polled)")

// LimitError is a number that a device, a queue or the protocol does not allow.
// It matches [syscall.EINVAL].
type LimitError struct {
	// Field names the number, as in "QPConfig.SendDepth".
	Field string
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

func within(field string, value, least, most int, of string) error {
	if value >= least && value <= most {
		return nil
	}
	return &LimitError{Field: field, Value: int64(value), Limit: int64(min(max(value, least), most)), Of: of}
}

// wordedError says in its own words what a terse error would have said.
type wordedError struct {
	text string
	kind error
}

func (e *wordedError) Error() string { return e.text }
func (e *wordedError) Unwrap() error { return e.kind }

func worded(kind error, format string, args ...any) error {
	return &wordedError{fmt.Sprintf(format, args...), kind}
}

func invalid(format string, args ...any) error { return worded(syscall.EINVAL, format, args...) }

func failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", op, err)
}

// closeFailed names what may still depend on an object that would not close.
func closeFailed(object, dependents string, err error) error {
	if errors.Is(err, syscall.EBUSY) {
		return worded(err, "close %s: it is still in use; first %s", object, dependents)
	}
	return failed("close "+object, err)
}

// createFailed adds the remedy to the errors that every constructor can meet.
func (d *Device) createFailed(object string, err error) error {
	remedy := ""
	switch {
	case errors.Is(err, syscall.ENOMEM):
		remedy = "; the device has run out of these, or this process of locked memory (see ulimit -l)"
	case errors.Is(err, syscall.EMFILE):
		remedy = "; raise the limit on open files (ulimit -n)"
	}
	return fmt.Errorf("create %s on %s: %w%s", object, d.info.Name, err, remedy)
}

func (d *Device) need(capability Capabilities, what string) error {
	if d.info.Capabilities.Has(capability) {
		return nil
	}
	return worded(errors.ErrUnsupported, "%s (%s) does not support %s", d.info.Name, d.info.Transport, what)
}
