//go:build linux

package soft

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// scratchSize bounds what one socket yields in one turn. It exceeds the largest frame.
const scratchSize = 256 << 10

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

	driving  sync.Mutex
	closed   bool
	events   [64]unix.EpollEvent
	scratch  []byte
	messages *messages

	mu      sync.Mutex
	sources map[int32]member
	// lone is set while the only socket is a connection that waits only to be read. Trying that costs less than asking epoll first.
	lone source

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

// drive is the owner's turn.
func (e *engine) drive() {
	e.turns.Add(1)
	e.mu.Lock()
	lone := e.lone
	e.mu.Unlock()
	if lone == nil {
		e.turn()
		return
	}
	e.driving.Lock()
	defer e.driving.Unlock()
	if !e.closed {
		e.serve(lone, sys.Readable)
	}
}

func (e *engine) serve(owner source, events sys.Readiness) {
	if e.scratch == nil {
		e.scratch = make([]byte, scratchSize)
	}
	owner.ready(events, e)
}

// turn serves each ready socket once, and reports whether there was any.
func (e *engine) turn() (worked bool) {
	e.driving.Lock()
	defer e.driving.Unlock()
	if e.closed {
		return false
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd),
		uintptr(unsafe.Pointer(&e.events[0])), uintptr(len(e.events)), 0, 0, 0)
	if errno != 0 {
		return false
	}
	for _, event := range e.events[:n] {
		e.mu.Lock()
		owner := e.sources[event.Fd].source
		e.mu.Unlock()
		if owner != nil {
			e.serve(owner, sys.Readiness(event.Events))
			worked = true
		}
	}
	return worked
}

// change moves fd from one interest to another. With none it leaves the set,
// since epoll reports a hang-up whether asked to or not.
func (e *engine) change(fd int, owner source, from, to sys.Readiness) error {
	op := unix.EPOLL_CTL_MOD
	e.mu.Lock()
	e.sources[int32(fd)], e.lone = member{owner, to}, nil
	if from == 0 {
		op = unix.EPOLL_CTL_ADD
	} else if to == 0 {
		op = unix.EPOLL_CTL_DEL
		delete(e.sources, int32(fd))
	}
	if len(e.sources) == 1 {
		for _, only := range e.sources {
			if _, connection := only.source.(*stream); connection && only.interest == sys.Readable {
				e.lone = only.source
			}
		}
	}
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
