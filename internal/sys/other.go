//go:build !linux

package sys

import (
	"math"
	"net/netip"
	"os"
	"time"
)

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

// Readers finds nothing on this system.
type Readers struct{}

// Reset does nothing.
func (*Readers) Reset() {}

// Add does nothing.
func (*Readers) Add(int) {}

// Wait returns at once.
func (*Readers) Wait(time.Duration) {}

// Block returns at once.
func (*Readers) Block(time.Duration) {}

// Ready reports false.
func (*Readers) Ready(int) bool { return false }

// Reserve fails.
func Reserve(int) ([]byte, error) { return nil, ErrNotLinux }

// Map fails.
func Map(int) ([]byte, error) { return nil, ErrNotLinux }

// Remap fails.
func Remap([]byte, int) ([]byte, error) { return nil, ErrNotLinux }

// Unmap fails.
func Unmap([]byte) error { return ErrNotLinux }

// LockedMemoryLimit reports no limit.
func LockedMemoryLimit() (limit int64, limited bool) { return 0, false }

// DescriptorLimit reports no limit.
func DescriptorLimit() int { return math.MaxInt32 }

// LowestFreeDescriptor reports that none is in use.
func LowestFreeDescriptor(int) int { return 0 }

// UsableMemory reports no limit.
func UsableMemory() int64 { return math.MaxInt64 }

// TCPPortIsFree reports false, since it cannot tell.
func TCPPortIsFree(netip.AddrPort, string) bool { return false }

// YieldCPU does nothing.
func YieldCPU() {}

// Duplicate fails.
func Duplicate(*os.File) (*os.File, error) { return nil, ErrNotLinux }

// NodeOf reports that the node is unknown.
func NodeOf(uintptr) int { return -1 }
