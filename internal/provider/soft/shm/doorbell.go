//go:build linux

package shm

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// ioctlWrite is the direction of an ioctl that passes a value in. It differs between
	// architectures, so it is taken from another such ioctl.
	ioctlWrite = unix.FICLONE & (0b111 << 29)
	// setTicks is TFD_IOC_SET_TICKS, which is _IOW('T', 0, __u64).
	setTicks = ioctlWrite | 8<<16 | 'T'<<8
)

// Doorbell is a descriptor on which each Ring is a new edge for epoll. Nobody ever reads it.
//
// It is a timerfd whose timer never runs. An eventfd is no quicker, and a peer that holds it can
// make a write to it block for ever. A socket is safe too, but takes a quarter longer to wake.
type Doorbell int

func newDoorbell() (Doorbell, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return noFD, fmt.Errorf("create a timerfd: %w", err)
	}
	return Doorbell(fd), nil
}

// check fails unless d is a timerfd that this process may ring. It rings d.
func (d Doorbell) check() error {
	// This call comes first, because an ioctl on another kind of file could do anything.
	var setting unix.ItimerSpec
	if err := unix.TimerfdGettime(int(d), &setting); err != nil {
		return fmt.Errorf("check a doorbell: %w", err)
	}
	if errno := d.ring(); errno != 0 {
		return fmt.Errorf("ring a doorbell: %w", errno)
	}
	return nil
}

// Ring wakes whoever watches d. It never blocks, and cannot fail once d has been checked.
func (d Doorbell) Ring() { _ = d.ring() }

func (d Doorbell) ring() unix.Errno {
	ticks := uint64(1)
	_, _, errno := unix.RawSyscall(unix.SYS_IOCTL, uintptr(d), setTicks, uintptr(unsafe.Pointer(&ticks)))
	return errno
}
