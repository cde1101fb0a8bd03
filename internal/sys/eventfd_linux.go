package sys

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// EventFD is a descriptor that is readable from Raise until Clear. Its owner
// must keep those calls from racing with Close.
type EventFD int

// NewEventFD makes an EventFD that is not raised.
func NewEventFD() (EventFD, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, fmt.Errorf("create eventfd: %w", err)
	}
	return EventFD(fd), nil
}

// Raise makes the descriptor readable.
func (e EventFD) Raise() { e.transfer(unix.SYS_WRITE) }

// Clear makes the descriptor unreadable.
func (e EventFD) Clear() { e.transfer(unix.SYS_READ) }

// transfer reads or writes the eventfd's counter. It ignores the result, because the only possible
// error is EAGAIN, which means that the descriptor is in the wanted state already.
func (e EventFD) transfer(call uintptr) {
	count := uint64(1)
	_, _, _ = unix.RawSyscall(call, uintptr(e), uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
}

// Close releases the descriptor.
func (e EventFD) Close() error { return unix.Close(int(e)) }
