//go:build linux

package engine

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Watch is a QP's socket as the engines of the QP's two CQs know it. Its exported fields are set
// before the first Want and never change. The QP's lock guards it, and it must not be copied.
type Watch struct {
	FD       int
	interest sys.Readiness
	// IsConnection lets an engine that has no other socket call Source without asking epoll.
	IsConnection bool
	Source       Source
	// Rings takes the place of Source if the descriptor is a doorbell.
	Rings Rings
	// RecvEngine and SendEngine may be the same engine.
	RecvEngine, SendEngine *Engine
	// listings is indexed by Side. The serving lock of each engine guards its own element.
	listings [2]listing
}

// Side returns 0 if e is the RecvEngine, and otherwise 1. It needs no lock.
func (w *Watch) Side(e *Engine) int {
	if e == w.RecvEngine {
		return 0
	}
	return 1
}

// Interest returns what the socket is watched for. It is 0 if the socket is not watched.
func (w *Watch) Interest() sys.Readiness { return w.interest }

// Want has the engines watch the socket for interest alone.
func (w *Watch) Want(interest sys.Readiness) error {
	if interest == w.interest {
		return nil
	}
	return w.change(interest)
}

// Stop takes the socket out of the engines. It must come before the socket is closed.
func (w *Watch) Stop() {
	_ = w.Want(0) // It can fail only for a socket that never got into a set.
}

func (w *Watch) change(interest sys.Readiness) error {
	err := w.RecvEngine.setInterest(w, interest)
	if w.SendEngine != w.RecvEngine {
		err = errors.Join(err, w.SendEngine.setInterest(w, interest))
	}
	w.interest = interest
	return err
}

// member is a socket in an engine's set.
type member struct {
	watch *Watch
	// interest is a copy of watch.interest, which the engine may read without the QP's lock.
	interest sys.Readiness
}

// setInterest moves w's socket from its present interest to a new one. A socket with no interest
// leaves the set, because epoll reports a hang-up whether it is asked to or not.
func (e *Engine) setInterest(w *Watch, interest sys.Readiness) error {
	op := unix.EPOLL_CTL_MOD
	e.mu.Lock()
	e.members[int32(w.FD)] = member{watch: w, interest: interest}
	switch {
	case w.interest == 0:
		op = unix.EPOLL_CTL_ADD
	case interest == 0:
		op = unix.EPOLL_CTL_DEL
		delete(e.members, int32(w.FD))
	}
	e.only.Store(e.findOnlyLocked())
	e.mu.Unlock()
	return e.control(op, w.FD, interest)
}

// findOnlyLocked works out the value of e.only.
func (e *Engine) findOnlyLocked() *Watch {
	if len(e.members) != 1 {
		return nil
	}
	for _, m := range e.members {
		if m.watch.IsConnection && m.interest == sys.Readable {
			return m.watch
		}
	}
	return nil
}

func (e *Engine) control(op, fd int, interest sys.Readiness) error {
	event := unix.EpollEvent{Events: uint32(interest), Fd: int32(fd)}
	if err := unix.EpollCtl(e.fd, op, fd, &event); err != nil {
		return fmt.Errorf("watch socket: %w", err)
	}
	return nil
}
