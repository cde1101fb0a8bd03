//go:build !linux

package sys

import "time"

// Set cannot be made on this system.
type Set struct{}

// NewSet fails.
func NewSet() (*Set, error) { return nil, ErrNotLinux }

// FD returns no descriptor.
func (*Set) FD() int { return -1 }

// Add fails.
func (*Set) Add(int, Readiness, uint64) error { return ErrNotLinux }

// Modify fails.
func (*Set) Modify(int, Readiness, uint64) error { return ErrNotLinux }

// Remove fails.
func (*Set) Remove(int) error { return ErrNotLinux }

// Poll reports nothing.
func (*Set) Poll() []Ready { return nil }

// Block reports nothing.
func (*Set) Block() []Ready { return nil }

// InPoller fails.
func (*Set) InPoller() (*Epoll, error) { return nil, ErrNotLinux }

// Close fails.
func (*Set) Close() error { return ErrNotLinux }

// Epoll cannot be made on this system.
type Epoll struct{ Set }

// NewEpoll fails.
func NewEpoll() (*Epoll, error) { return nil, ErrNotLinux }

// SetDeadline fails.
func (*Epoll) SetDeadline(time.Time) error { return ErrNotLinux }

// Wait fails.
func (*Epoll) Wait() ([]Ready, error) { return nil, ErrNotLinux }

// EventFD cannot be made on this system.
type EventFD int

// NewEventFD fails.
func NewEventFD() (EventFD, error) { return -1, ErrNotLinux }

// Raise does nothing.
func (EventFD) Raise() {}

// Clear does nothing.
func (EventFD) Clear() {}

// Close fails.
func (EventFD) Close() error { return ErrNotLinux }

// Reserve fails.
func Reserve(int) ([]byte, error) { return nil, ErrNotLinux }

// Map fails.
func Map(int) ([]byte, error) { return nil, ErrNotLinux }

// Unmap fails.
func Unmap([]byte) error { return ErrNotLinux }

// LockedMemoryLimit reports no limit.
func LockedMemoryLimit() (limit int64, limited bool) { return 0, false }

// YieldCPU does nothing.
func YieldCPU() {}
