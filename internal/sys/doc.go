// Package sys wraps the Linux system calls that the portable packages need.
// On other systems every constructor fails with [ErrNotLinux], so that
// importers still compile there.
package sys

import (
	"errors"
	"fmt"
)

// ErrNotLinux is what every entry point returns on another operating system.
var ErrNotLinux = fmt.Errorf("rdmaloop runs only on Linux: %w", errors.ErrUnsupported)

// HugePage is the size from which Map asks for huge pages.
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
	Token  uint64
	Events Readiness
}
