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

// Set is an epoll set. One goroutine at a time may poll it or wait for it.
type Set struct {
	fd    int
	raw   [64]unix.EpollEvent
	ready []Ready
}

// NewSet makes an empty set.
func NewSet() (*Set, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create epoll set: %w", err)
	}
	return &Set{fd: fd}, nil
}

// FD returns the set's own descriptor, which is readable while a member is ready.
func (s *Set) FD() int { return s.fd }

// Add puts fd in the set, level-triggered.
func (s *Set) Add(fd int, want Readiness, token uint64) error {
	return s.control(unix.EPOLL_CTL_ADD, fd, want, token)
}

// Modify changes what fd is watched for.
func (s *Set) Modify(fd int, want Readiness, token uint64) error {
	return s.control(unix.EPOLL_CTL_MOD, fd, want, token)
}

// Remove takes fd out of the set.
func (s *Set) Remove(fd int) error { return s.control(unix.EPOLL_CTL_DEL, fd, 0, 0) }

func (s *Set) control(op, fd int, want Readiness, token uint64) error {
	event := unix.EpollEvent{Events: uint32(want), Fd: int32(token), Pad: int32(token >> 32)}
	return unix.EpollCtl(s.fd, op, fd, &event)
}

// Poll returns what is ready now. The result is valid until the next call.
func (s *Set) Poll() []Ready {
	// With a zero timeout the call cannot block, so the scheduler need not hear of it.
	return s.decode(unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.fd),
		uintptr(unsafe.Pointer(&s.raw[0])), uintptr(len(s.raw)), 0, 0, 0))
}

// Block is Poll that holds its thread until something is ready, or a signal comes.
func (s *Set) Block() []Ready {
	const noTimeout = ^uintptr(0)
	return s.decode(unix.Syscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.fd),
		uintptr(unsafe.Pointer(&s.raw[0])), uintptr(len(s.raw)), noTimeout, 0, 0))
}

func (s *Set) decode(n, _ uintptr, errno syscall.Errno) []Ready {
	s.ready = s.ready[:0]
	if errno != 0 {
		return s.ready
	}
	for _, event := range s.raw[:n] {
		token := uint64(uint32(event.Fd)) | uint64(uint32(event.Pad))<<32
		s.ready = append(s.ready, Ready{token, Readiness(event.Events)})
	}
	return s.ready
}

// Close releases the set.
func (s *Set) Close() error { return unix.Close(s.fd) }

// Epoll is a Set that waits in Go's own poller. A goroutine in Block keeps its
// P, and so strands the goroutines that it has just readied.
type Epoll struct {
	Set
	file  *os.File
	conn  syscall.RawConn
	probe func(uintptr) bool
}

// NewEpoll makes an empty set.
func NewEpoll() (*Epoll, error) {
	s, err := NewSet()
	if err != nil {
		return nil, err
	}
	return enterPoller(s.fd)
}

// InPoller returns a second handle on the set. Until that is closed, all that happens in the set wakes Go's poller.
func (s *Set) InPoller() (*Epoll, error) {
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate epoll set: %w", err)
	}
	return enterPoller(fd)
}

func enterPoller(fd int) (_ *Epoll, err error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(fmt.Errorf("create epoll set: %w", err), unix.Close(fd))
	}
	e := &Epoll{Set: Set{fd: fd}, file: os.NewFile(uintptr(fd), "epoll")}
	// NewFile hides a refusal by the poller, and only a deadline shows it.
	if err = e.SetDeadline(time.Time{}); err == nil {
		e.conn, err = e.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("add an epoll set to Go's poller: %w", err), e.file.Close())
	}
	e.probe = func(uintptr) bool { return len(e.Poll()) > 0 }
	return e, nil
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
