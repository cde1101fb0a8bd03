//go:build linux

package soft

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// scratchSize bounds what one socket yields in one turn. It exceeds the largest frame.
	scratchSize = 256 << 10
	// An owner's drive stops once it has read this much, so that the messages are still in the cache when they are handled.
	bytesPerDrive = 128 << 10
)

// source is a socket's owner. It may be called when the socket is not ready, or is gone.
type source interface {
	ready(events sys.Readiness, e *engine)
}

type member struct {
	source
	interest sys.Readiness
}

// engine is the set of sockets behind a completion channel, or behind all the
// CQs that have none. Whoever asks for completions drives it, so a message
// crosses no goroutines; the pump stands in while nobody does.
type engine struct {
	dev  *device
	pump *pump
	// fd is not a sys.Epoll, because Go's poller would then wake a thread for every message.
	fd int
	// turns counts the owner's drives.
	turns atomic.Uint32

	driving sync.Mutex
	closed  bool
	events  [64]unix.EpollEvent
	// unserved is the end of events that the last drive did not reach.
	unserved []unix.EpollEvent
	// bytesRead counts what the present drive has read from connections.
	bytesRead int
	scratch   []byte
	messages  *messages

	bursts burstPool

	mu      sync.Mutex
	sources map[int32]member
	// lone is set while the only socket is a connection that waits only to be read. Trying that costs less than asking epoll first.
	lone atomic.Pointer[stream]

	// The pump's goroutine owns the rest.
	seenTurns uint32
	muted     bool
	interval  time.Duration
	due       time.Time
}

func newEngine(d *device) (*engine, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create epoll set: %w", err)
	}
	e := &engine{dev: d, fd: fd, sources: map[int32]member{}}
	if e.pump, err = d.pump.acquire(); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	if err := e.pump.watch(fd, sys.Readable|edgeTriggered, func() { e.pump.notice(e) }); err != nil {
		return nil, errors.Join(err, unix.Close(fd), d.pump.release())
	}
	return e, nil
}

func (e *engine) close() error {
	e.driving.Lock()
	e.closed, e.scratch = true, nil
	e.pump.forget(e.fd)
	err := unix.Close(e.fd)
	e.driving.Unlock()
	return errors.Join(err, e.dev.pump.release())
}

// drive is the owner's turn. The sockets that it does not reach stay readable, and come first in the next.
func (e *engine) drive() {
	e.turns.Add(1)
	e.driving.Lock()
	defer e.driving.Unlock()
	if e.closed {
		return
	}
	if lone := e.lone.Load(); lone != nil {
		e.serve(lone, sys.Readable)
		return
	}
	if len(e.unserved) == 0 {
		e.findReady()
	}
	for e.bytesRead = 0; len(e.unserved) > 0 && e.bytesRead < bytesPerDrive; {
		e.serveNext()
	}
}

// turn serves each ready socket once, and reports whether there was any.
func (e *engine) turn() (worked bool) {
	e.driving.Lock()
	defer e.driving.Unlock()
	if e.closed {
		return false
	}
	for e.findReady(); len(e.unserved) > 0; {
		worked = e.serveNext() || worked
	}
	return worked
}

func (e *engine) findReady() {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd),
		uintptr(unsafe.Pointer(&e.events[0])), uintptr(len(e.events)), 0, 0, 0)
	if errno != 0 {
		n = 0
	}
	e.unserved = e.events[:n]
}

// serveNext serves the first unserved event, and reports whether that was a socket's.
func (e *engine) serveNext() bool {
	event := e.unserved[0]
	e.unserved = e.unserved[1:]
	e.mu.Lock()
	owner := e.sources[event.Fd].source
	e.mu.Unlock()
	if owner == nil {
		return false
	}
	e.serve(owner, sys.Readiness(event.Events))
	return true
}

func (e *engine) serve(owner source, events sys.Readiness) {
	if e.scratch == nil {
		e.scratch = make([]byte, scratchSize)
	}
	owner.ready(events, e)
}

// change moves fd from one interest to another. With none it leaves the set,
// since epoll reports a hang-up whether asked to or not.
func (e *engine) change(fd int, owner source, from, to sys.Readiness) error {
	op := unix.EPOLL_CTL_MOD
	e.mu.Lock()
	e.sources[int32(fd)] = member{owner, to}
	if from == 0 {
		op = unix.EPOLL_CTL_ADD
	} else if to == 0 {
		op = unix.EPOLL_CTL_DEL
		delete(e.sources, int32(fd))
	}
	var lone *stream
	if len(e.sources) == 1 {
		for _, only := range e.sources {
			if only.interest == sys.Readable {
				lone, _ = only.source.(*stream)
			}
		}
	}
	e.lone.Store(lone)
	e.mu.Unlock()
	return e.control(op, fd, to)
}

func (e *engine) control(op, fd int, to sys.Readiness) error {
	if err := unix.EpollCtl(e.fd, op, fd, &unix.EpollEvent{Events: uint32(to), Fd: int32(fd)}); err != nil {
		return fmt.Errorf("watch socket: %w", err)
	}
	return nil
}

// watched is a QP's socket, as the engines of its two CQs know it.
type watched struct {
	fd       int
	interest sys.Readiness
}

func (w *watched) want(interest sys.Readiness, q *qp, owner source) error {
	if interest == w.interest {
		return nil
	}
	err := q.recvCQ.engine.change(w.fd, owner, w.interest, interest)
	if q.sendCQ.engine != q.recvCQ.engine {
		err = errors.Join(err, q.sendCQ.engine.change(w.fd, owner, w.interest, interest))
	}
	w.interest = interest
	return err
}

// unwatch can fail only for a socket that never got into a set.
func (w *watched) unwatch(q *qp) { _ = w.want(0, q, nil) }
