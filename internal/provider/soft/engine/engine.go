//go:build linux

package engine

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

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
	rings     ringList
	pace      epollPace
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
func (e *Engine) InMemory() bool { return e.rings.notEmpty.Load() && !e.pace.isEager() }

// Progress returns a count that rises whenever rings have had work.
func (e *Engine) Progress() uint32 { return e.rings.progress.Load() }

// AddSignal makes FD readable whenever signal is raised.
func (e *Engine) AddSignal(signal sys.EventFD) error {
	return e.control(unix.EPOLL_CTL_ADD, int(signal), sys.Readable)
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
