package verbs

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// ErrQueueFull means that a queue has no room for another work request.
var ErrQueueFull = errors.New("the queue is full; poll its completions and post again, or create it deeper " +
	"(an unsignalled send keeps its slot until a later signalled one is polled)")

// LimitError is a number that a device, a queue or the protocol does not allow. It matches
// [syscall.EINVAL].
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
func (e *LimitError) Error() string { return (*errs.LimitError)(e).Error() }

// Unwrap returns [syscall.EINVAL].
func (e *LimitError) Unwrap() error { return syscall.EINVAL }

// within returns a *LimitError unless value lies from least to most.
func within(field string, value, least, most int, of string) error {
	return errs.WithinAs[LimitError](field, value, least, most, of)
}

// failed puts the operation's name in front of err. It returns nil if err is nil.
func failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", op, err)
}

// closeFailed words the error of a Close. If the object is still in use, the error tells the user
// the remedy.
func closeFailed(object, remedy string, err error) error {
	if errors.Is(err, syscall.EBUSY) {
		return errs.Worded(err, "close %s: it is still in use; first %s", object, remedy)
	}
	return failed("close "+object, err)
}

// createFailed words the error of a constructor, and adds the remedy for a shortage of resources.
func (d *Device) createFailed(object string, err error) error {
	remedy := ""
	switch {
	case errors.Is(err, syscall.ENOMEM):
		remedy = "; the device has run out of such objects, or this process is out of locked memory (see ulimit -l)"
	case errors.Is(err, syscall.EMFILE):
		remedy = "; raise the limit on open files (ulimit -n)"
	}
	return fmt.Errorf("create %s on %s: %w%s", object, d.info.Name, err, remedy)
}

// need fails with errors.ErrUnsupported unless the device has the capability. what is the
// capability's name in the error.
func (d *Device) need(capability Capabilities, what string) error {
	if d.info.Capabilities.Has(capability) {
		return nil
	}
	return errs.Worded(errors.ErrUnsupported, "%s (%s) does not support %s", d.info.Name, d.info.Transport, what)
}
