package sys

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Epoll is an epoll set that waits in Go's own poller. A goroutine blocked in
// a raw epoll_wait would keep its P, and strand the goroutines it just readied.
//
// One goroutine at a time may call Poll or Wait.
type Epoll struct {
	fd    int
	file  *os.File
	conn  syscall.RawConn
	raw   [64]unix.EpollEvent
	ready []Ready
	probe func(uintptr) bool
}

// NewEpoll makes an empty set.
func NewEpoll() (*Epoll, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create epoll set: %w", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(fmt.Errorf("create epoll set: %w", err), unix.Close(fd))
	}
	e := &Epoll{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	if e.conn, err = e.file.SyscallConn(); err != nil {
		return nil, errors.Join(err, e.file.Close())
	}
	e.ready = make([]Ready, 0, len(e.raw))
	e.probe = func(uintptr) bool { return len(e.Poll()) > 0 }
	return e, nil
}

// FD returns the set's own descriptor, which is readable while a member is ready.
func (e *Epoll) FD() int { return e.fd }

// Add puts fd in the set, level-triggered.
func (e *Epoll) Add(fd int, want Readiness, token uint64) error {
	return e.control(unix.EPOLL_CTL_ADD, fd, want, token)
}

// Modify changes what fd is watched for.
func (e *Epoll) Modify(fd int, want Readiness, token uint64) error {
	return e.control(unix.EPOLL_CTL_MOD, fd, want, token)
}

// Remove takes fd out of the set.
func (e *Epoll) Remove(fd int) error { return e.control(unix.EPOLL_CTL_DEL, fd, 0, 0) }

func (e *Epoll) control(op, fd int, want Readiness, token uint64) error {
	event := unix.EpollEvent{Events: uint32(want), Fd: int32(token), Pad: int32(token >> 32)}
	return unix.EpollCtl(e.fd, op, fd, &event)
}

// Poll returns what is ready now. The result is valid until the next call.
func (e *Epoll) Poll() []Ready {
	e.ready = e.ready[:0]
	// With a zero timeout the call cannot block, so the scheduler need not hear of it.
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd),
		uintptr(unsafe.Pointer(&e.raw[0])), uintptr(len(e.raw)), 0, 0, 0)
	if errno != 0 {
		return e.ready
	}
	for _, event := range e.raw[:n] {
		token := uint64(uint32(event.Fd)) | uint64(uint32(event.Pad))<<32
		e.ready = append(e.ready, Ready{token, Readiness(event.Events)})
	}
	return e.ready
}

// SetDeadline bounds current and later calls of Wait. Zero means no bound.
// Any goroutine may call it.
func (e *Epoll) SetDeadline(t time.Time) error { return e.file.SetReadDeadline(t) }

// Wait parks until something is ready. It fails with os.ErrDeadlineExceeded at
// the deadline, and with another error once the set is closed.
func (e *Epoll) Wait() ([]Ready, error) {
	if err := e.conn.Read(e.probe); err != nil {
		return nil, err
	}
	return e.ready, nil
}

// Close releases the set and ends a Wait.
func (e *Epoll) Close() error { return e.file.Close() }
