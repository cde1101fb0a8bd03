// Package sys wraps the Linux system calls that the portable packages need: epoll, eventfd and
// poll, memory mappings and their faults, and the limits of the process.
//
// On other systems the stubs in other.go take their place, so that importers still compile there.
package sys

import (
	"errors"
	"fmt"
)

// ErrNotLinux is the error of every call that can fail, on another operating system.
var ErrNotLinux = fmt.Errorf("rdmaloop runs only on Linux: %w", errors.ErrUnsupported)

// HugePage is the size of a huge page. Map asks for such pages if it is to map at least this much.
const HugePage = 2 << 20

// Readiness is a set of epoll conditions.
type Readiness uint32

// The conditions have epoll's values.
const (
	Readable Readiness = 0x001
	Writable Readiness = 0x004
	Failed   Readiness = 0x008
	HungUp   Readiness = 0x010
	// OneShot disables a descriptor after one report, until it is modified.
	OneShot Readiness = 1 << 30
)

// Ready is one descriptor that epoll reported.
type Ready struct {
	// Token is the value that was given for the descriptor in Add or Modify.
	Token  uint64
	Events Readiness
}
