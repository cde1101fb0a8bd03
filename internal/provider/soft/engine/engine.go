//go:build linux

package engine

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// ScratchSize bounds what is read from one socket at a time. It exceeds the largest frame.
	ScratchSize = 256 << 10
	// bytesPerDrive is how much a Drive reads before it stops, so that the messages are still in
	// the cache when they are handled.
	bytesPerDrive = 128 << 10
	// maxEvents is how many ready sockets one call to epoll can report.
	maxEvents = 64
	// waitEvents is that number for a Wait, after which few are ready.
	waitEvents = 8
	// While rings are listed and the sockets are quiet, only some Drives ask epoll, because that
	// takes longer than a message does. Each Drive counts 1 towards epollEvery, and 1 more for
	// each ring that it polls and for every bytesPerCount that it reads.
	epollEvery    = 512
	bytesPerCount = 256
	// After epoll has reported a socket, eagerEpolls Drives in a row ask it again.
	eagerEpolls = 64
)

// Source is the owner of a watched socket.
type Source interface {
	// Ready serves the socket, and may use e's buffers until it returns. It can be called when the
	// socket is not ready, and even after the socket has been closed.
	Ready(events sys.Readiness, e *Engine)
}

// Engine is the set of sockets behind one completion channel, or behind all the CQs that have no
// channel. Its owner is whoever asks for completions. The owner serves the sockets itself by
// calling Drive, so that a message crosses no goroutines. While it does not, the [Pump], which is
// the provider's background goroutine, serves them. Any goroutine may call its methods.
type Engine struct {
	host *Host
	pump *Pump
	// fd is a bare epoll descriptor. With a sys.Epoll, Go's poller would wake a thread for every
	// message.
	fd int
	// drives counts the calls of Drive, from which the pump learns that the owner is active.
	drives atomic.Uint32
	// ownerIsSlow is the pump's finding that Drives come too seldom for any to leave epoll out.
	ownerIsSlow atomic.Bool

	// serving is held by the goroutine that is serving the sockets. It guards the fields below it.
	serving sync.Mutex
	closed  bool
	events  [maxEvents]unix.EpollEvent
	// unserved is the tail of events that the last Drive did not reach.
	unserved []unix.EpollEvent
	// bytesRead counts what the present Drive has read from connections.
	bytesRead int
	scratch   []byte
	messages  *sock.Messages
	// listed holds the rings that are polled (rings.go), and lastPolled is an index into it. Any
	// goroutine may read hasListed and progress.
	listed     []*listing
	lastPolled int
	hasListed  atomic.Bool
	progress   atomic.Uint32
	// sinceEpoll counts towards epollEvery, and eager counts down from eagerEpolls.
	// Any goroutine may read eager.
	sinceEpoll int
	eager      atomic.Int32
	// supervised means that the pump will check on the engine, even if no descriptor is ready.
	supervised bool

	// Bursts is for the QPs whose send CQ is on this engine. Each engine has its own pool, so that
	// loops share no lock.
	Bursts memory.BurstPool

	// mu guards members, which is keyed by descriptor.
	mu      sync.Mutex
	members map[int32]member
	// only is set while the engine has one socket, and that is a connection which waits only to be
	// read. Trying the read then costs less than asking epoll first.
	only atomic.Pointer[Watch]

	// The pump's goroutine owns the remaining fields.

	// seenDrives is the value of drives at the pump's last check.
	seenDrives uint32
	// ownerActive means that the owner drove the engine between the last two checks. The pump then
	// ignores the engine's readiness, and checks again at nextCheck.
	ownerActive   bool
	checkInterval time.Duration
	nextCheck     time.Time
}

// NewEngine makes an engine with no sockets. The pump runs until the engine is closed.
func (h *Host) NewEngine() (*Engine, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create epoll set: %w", err)
	}
	pump, err := h.AcquirePump()
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	e := &Engine{host: h, pump: pump, fd: fd, members: map[int32]member{}}
	// The pump watches for edges, because an event that the owner never fetches keeps the engine
	// readable.
	if err := pump.Watch(fd, sys.Readable|EdgeTriggered, func() { pump.schedule(e) }); err != nil {
		return nil, errors.Join(err, unix.Close(fd), h.ReleasePump())
	}
	return e, nil
}

// Close releases the epoll set. It must be called only once.
func (e *Engine) Close() error {
	e.serving.Lock()
	e.closed = true
	e.scratch = nil
	e.pump.Forget(e.fd)
	err := unix.Close(e.fd)
	e.serving.Unlock()
	return errors.Join(err, e.host.ReleasePump())
}

// FD returns the epoll descriptor, which is readable while any socket is ready. The engine owns it.
func (e *Engine) FD() int { return e.fd }

// InMemory reports whether rings have had work lately, and no socket has.
func (e *Engine) InMemory() bool { return e.hasListed.Load() && e.eager.Load() == 0 }

// Progress returns a count that rises whenever rings have had work.
func (e *Engine) Progress() uint32 { return e.progress.Load() }

// AddSignal makes FD readable whenever signal is raised.
func (e *Engine) AddSignal(signal sys.EventFD) error {
	return e.control(unix.EPOLL_CTL_ADD, int(signal), sys.Readable)
}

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
	epollIsDue := cause == Woken || e.eager.Load() > 0 || e.sinceEpoll >= epollEvery || e.ownerIsSlow.Load()
	if len(e.listed) == 0 || epollIsDue {
		e.driveSockets()
	}
	if len(e.listed) == 0 {
		return
	}
	e.pollRings()
	e.sinceEpoll += 1 + len(e.listed) + e.bytesRead/bytesPerCount
	if !e.supervised {
		// Listed rings announce nothing, so the pump must notice if the owner stops driving.
		e.supervised = true
		e.pump.request(e)
	}
}

func (e *Engine) driveSockets() {
	e.sinceEpoll = 0
	if e.eager.Load() > 0 {
		e.eager.Add(-1)
	}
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
// work. If there was none, all rings rest. Unlike Drive, it does not tell the pump that the owner is
// active. The caller must hold no QP's or CQ's lock.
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
	if e.pollRings() || served {
		e.restAwaited()
		return true
	}
	e.restAll()
	e.supervised = false
	return false
}

// Wait blocks its thread until FD is readable, a signal has come, or limit has passed, rounded up
// to a millisecond. It keeps what epoll has reported for the Drive that must follow. The engine must
// stay open meanwhile.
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
		e.list(watch)
	default:
		e.eager.Store(eagerEpolls)
		watch.Source.Ready(sys.Readiness(event.Events), e)
	}
	return true
}

func (e *Engine) listIfDoorbell(event unix.EpollEvent) bool {
	watch := e.watchOf(event)
	if watch == nil || watch.Rings == nil {
		return false
	}
	e.list(watch)
	return true
}

func (e *Engine) watchOf(event unix.EpollEvent) *Watch {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.members[event.Fd].watch
}

// Scratch returns a buffer of ScratchSize bytes to read into. Only [Source.Ready] and [Rings.Poll]
// may use it.
func (e *Engine) Scratch() []byte {
	if e.scratch == nil {
		e.scratch = make([]byte, ScratchSize)
	}
	return e.scratch
}

// Messages returns the argument for a recvmmsg. Only [Source.Ready] may use it.
func (e *Engine) Messages() *sock.Messages {
	if e.messages == nil {
		e.messages = new(sock.Messages)
	}
	return e.messages
}

// CountRead charges n bytes to the present Drive. Only [Source.Ready] and [Rings.Poll] may call
// it.
func (e *Engine) CountRead(n int) { e.bytesRead += n }
