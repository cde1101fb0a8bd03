//go:build !linux

package sys

import "time"

// Epoll cannot be made on this system.
type Epoll struct{}

// NewEpoll fails.
func NewEpoll() (*Epoll, error) { return nil, ErrNotLinux }

// FD returns no descriptor.
func (*Epoll) FD() int { return -1 }

// Add fails.
func (*Epoll) Add(int, Readiness, uint64) error { return ErrNotLinux }

// Modify fails.
func (*Epoll) Modify(int, Readiness, uint64) error { return ErrNotLinux }

// Remove fails.
func (*Epoll) Remove(int) error { return ErrNotLinux }

// Poll reports nothing.
func (*Epoll) Poll() []Ready { return nil }

// SetDeadline fails.
func (*Epoll) SetDeadline(time.Time) error { return ErrNotLinux }

// Wait fails.
func (*Epoll) Wait() ([]Ready, error) { return nil, ErrNotLinux }

// Close fails.
func (*Epoll) Close() error { return ErrNotLinux }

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

// Map fails.
func Map(int) ([]byte, error) { return nil, ErrNotLinux }

// Unmap fails.
func Unmap([]byte) error { return ErrNotLinux }

// LockedMemoryLimit reports no limit.
func LockedMemoryLimit() (limit int64, limited bool) { return 0, false }
