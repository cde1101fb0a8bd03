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
	fd int
	// The kernel reports into raw, and decode turns that into ready.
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

// Add puts fd in the set, level-triggered. Each report about it will carry token.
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
	// Package unix splits the event's 64 bits of user data into the fields Fd and Pad.
	event := unix.EpollEvent{Events: uint32(want), Fd: int32(token), Pad: int32(token >> 32)}
	return unix.EpollCtl(s.fd, op, fd, &event)
}

// Poll returns the descriptors that are ready now, and never blocks. The result is valid until the
// next call of Poll, Block or Wait.
func (s *Set) Poll() []Ready {
	// With a zero timeout the call cannot block, so the scheduler need not hear of it.
	return s.decode(unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.fd),
		uintptr(unsafe.Pointer(&s.raw[0])), uintptr(len(s.raw)), 0, 0, 0))
}

// Block blocks its thread in the kernel until a descriptor is ready or a signal comes. It returns
// the ready descriptors, which are valid until the next call of Poll, Block or Wait.
func (s *Set) Block() []Ready {
	const noTimeout = ^uintptr(0)
	return s.decode(unix.Syscall6(unix.SYS_EPOLL_PWAIT, uintptr(s.fd),
		uintptr(unsafe.Pointer(&s.raw[0])), uintptr(len(s.raw)), noTimeout, 0, 0))
}

// decode takes the results of the system call epoll_pwait. After an error nothing is ready.
func (s *Set) decode(n, _ uintptr, errno syscall.Errno) []Ready {
	s.ready = s.ready[:0]
	if errno != 0 {
		return s.ready
	}
	for _, event := range s.raw[:n] {
		token := uint64(uint32(event.Fd)) | uint64(uint32(event.Pad))<<32
		s.ready = append(s.ready, Ready{Token: token, Events: Readiness(event.Events)})
	}
	return s.ready
}

// Close releases the set.
func (s *Set) Close() error { return unix.Close(s.fd) }

// Epoll is a Set for which a goroutine can park in Go's own poller. That frees its P at once. A
// goroutine in Block keeps its P, so the goroutines that it has just readied are left waiting.
type Epoll struct {
	Set
	file *os.File
	conn syscall.RawConn
	// probe polls the set and reports whether anything is ready. It is made once, so that Wait
	// does not allocate.
	probe func(uintptr) bool
}

// NewEpoll makes an empty set, and registers it with Go's poller.
func NewEpoll() (*Epoll, error) {
	s, err := NewSet()
	if err != nil {
		return nil, err
	}
	return enterPoller(s.fd)
}

// InPoller returns a second handle on the set, which is registered with Go's poller. Until the
// caller closes that handle, every event in the set also wakes Go's poller.
func (s *Set) InPoller() (*Epoll, error) {
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate epoll set: %w", err)
	}
	return enterPoller(fd)
}

// enterPoller registers the epoll set fd with Go's poller. It owns fd, and closes it if it fails.
func enterPoller(fd int) (*Epoll, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(fmt.Errorf("create epoll set: %w", err), unix.Close(fd))
	}
	e := &Epoll{Set: Set{fd: fd}, file: os.NewFile(uintptr(fd), "epoll")}
	// NewFile does not say if the poller refused the descriptor, but setting a deadline then fails.
	err := e.SetDeadline(time.Time{})
	if err == nil {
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
