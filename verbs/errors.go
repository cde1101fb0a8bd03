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

// LimitError is a number that a device, a queue or the protocol does not allow.
// A *LimitError is an error that matches [syscall.EINVAL]. Its fields are:
//
//	Field string // names the number, as in "QPConfig.SendDepth"
//	Value int64  // the number that was given
//	Limit int64  // the maximum, or the minimum if Value is below it
//	Of    string // whose limit it is, as in "rxe0" or "this QP"
type LimitError = errs.LimitError

func failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", op, err)
}

// closeFailed names what may still depend on an object that would not close.
func closeFailed(object, dependents string, err error) error {
	if errors.Is(err, syscall.EBUSY) {
		return errs.Worded(err, "close %s: it is still in use; first %s", object, dependents)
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
	return errs.Worded(errors.ErrUnsupported, "%s (%s) does not support %s", d.info.Name, d.info.Transport, what)
}
