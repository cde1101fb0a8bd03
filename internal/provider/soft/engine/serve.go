//go:build linux

package engine

import (
	"slices"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file finds the sockets and rings that have work, and serves them.

// Cause says why the owner drives an engine.
type Cause uint8

// The owner is polling for completions, or may have been woken by FD.
const (
	Polling Cause = iota
	Woken
)

// Drive serves ready sockets on the owner's behalf, until it has read bytesPerDrive, and then does
// the same for rings. Those that it does not reach come first in the next call. The caller must
// hold no QP's or CQ's lock.
func (e *Engine) Drive(cause Cause) {
	e.drives.Add(1)
	e.serving.Lock()
	defer e.serving.Unlock()
	if e.closed {
		return
	}
	if e.rings.isEmpty() || cause == Woken || e.pace.isDue() {
		e.driveSockets()
	}
	if e.rings.isEmpty() {
		return
	}
	e.rings.poll(e)
	e.pace.noteRings(len(e.rings.listed), e.bytesRead)
	if !e.supervised {
		// Listed rings announce nothing, so the pump must notice if the owner stops driving.
		e.supervised = true
		e.pump.request(e)
	}
}

func (e *Engine) driveSockets() {
	e.pace.noteEpoll()
	if only := e.only.Load(); only != nil {
		only.Source.Ready(sys.Readable, e)
		return
	}
	if len(e.unserved) == 0 {
		e.findReady()
	}
	e.bytesRead = 0
	for len(e.unserved) > 0 && e.bytesRead < bytesPerDrive {
		e.serveNext()
	}
	// A doorbell is reported only once, so none may be left behind.
	e.unserved = slices.DeleteFunc(e.unserved, e.listIfDoorbell)
}

// ServeReady serves each ready socket and the listed rings once, and reports whether there was any
// work. If there was none, all rings rest. Unlike Drive, it does not tell the pump that the owner
// is active. The caller must hold no QP's or CQ's lock.
func (e *Engine) ServeReady() (served bool) {
	e.serving.Lock()
	defer e.serving.Unlock()
	if e.closed {
		return false
	}
	e.findReady()
	for len(e.unserved) > 0 {
		if e.serveNext() {
			served = true
		}
	}
	if e.rings.poll(e) || served {
		e.rings.restAwaited(e)
		return true
	}
	e.rings.restAll(e)
	e.supervised = false
	return false
}

// RestAwaited makes FD announce the work of each connection that the owner may be about to sleep
// for. It must follow whatever can make [Rings.Awaited] true, and each Drive while that can be so.
// The caller must hold no QP's or CQ's lock.
func (e *Engine) RestAwaited() {
	if !e.rings.notEmpty.Load() {
		return
	}
	e.serving.Lock()
	defer e.serving.Unlock()
	e.rings.restAwaited(e)
}

// Wait blocks its thread until FD is readable, a signal has come, or limit has passed, rounded up
// to a millisecond. It keeps what epoll has reported for the Drive that must follow. The engine
// must stay open meanwhile.
func (e *Engine) Wait(limit time.Duration) {
	var events [waitEvents]unix.EpollEvent
	n, err := unix.EpollWait(e.fd, events[:], int((limit+time.Millisecond-1)/time.Millisecond))
	if err != nil {
		return
	}
	e.serving.Lock()
	defer e.serving.Unlock()
	e.unserved = append(e.events[:0], events[:n]...)
	// The pump may drop these events, and a doorbell is reported only once.
	for _, event := range e.unserved {
		e.listIfDoorbell(event)
	}
}

// findReady asks epoll for the ready sockets, without waiting.
func (e *Engine) findReady() {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd),
		uintptr(unsafe.Pointer(&e.events[0])), uintptr(len(e.events)), 0, 0, 0)
	if errno != 0 {
		n = 0
	}
	e.unserved = e.events[:n]
}

// serveNext serves the first unserved event. It reports false if the event is for the descriptor
// that AddSignal added, or for a socket that has left the set.
func (e *Engine) serveNext() bool {
	event := e.unserved[0]
	e.unserved = e.unserved[1:]
	watch := e.watchOf(event)
	switch {
	case watch == nil:
		return false
	case watch.Rings != nil:
		e.rings.add(e, watch)
	default:
		e.pace.noteSocket()
		watch.Source.Ready(sys.Readiness(event.Events), e)
	}
	return true
}

func (e *Engine) listIfDoorbell(event unix.EpollEvent) bool {
	watch := e.watchOf(event)
	if watch == nil || watch.Rings == nil {
		return false
	}
	e.rings.add(e, watch)
	return true
}

func (e *Engine) watchOf(event unix.EpollEvent) *Watch {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.members[event.Fd].watch
}
