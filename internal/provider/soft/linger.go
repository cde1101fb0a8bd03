//go:build linux

package soft

import (
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A lingerer looks at its socket at intervals that double between these.
const firstLingerLook, lastLingerLook = 100 * time.Microsecond, 20 * time.Millisecond

// lingerer sees out the bytes that a closed connection had already completed.
// Closing a socket that has or gets input resets it, and a reset discards
// whatever is unsent; so the socket stays open, and is read, until the peer has it all.
// It runs on timers, so nobody has to wait for it.
type lingerer struct {
	all *lingerers
	// backlog is the ioctl that counts the bytes at risk.
	backlog  uint
	deadline time.Time
	patience time.Duration
	// told is closed when announce has been called.
	told chan struct{}

	mu   sync.Mutex
	fd   int
	look alarm
	// remaining is the backlog at the last look, and moved when that last changed.
	remaining int
	moved     time.Time
	// announce, until it has been called, is owed the news that the peer has everything, or takes nothing.
	announce func()
	// orderly says that Disconnect ended the connection, and orphan that its id is closed.
	orderly, orphan bool
}

// lingerers are those that have not ended.
type lingerers struct {
	mu  sync.Mutex
	set map[*lingerer]struct{}
}

// start takes over fd. Announce is nil unless the end is an orderly one.
func (all *lingerers) start(fd int, sameHost bool, limits *timeouts, announce func()) *lingerer {
	now := time.Now()
	l := &lingerer{
		all: all, fd: fd, backlog: unix.SIOCOUTQ, deadline: now.Add(limits.linger), patience: limits.patience,
		moved: now, announce: announce, orderly: announce != nil, told: make(chan struct{}),
	}
	if sameHost {
		// What was sent has arrived, and its acknowledgement may be 40 ms away.
		l.backlog = unix.SIOCOUTQNSD
	}
	_ = unix.Shutdown(fd, unix.SHUT_WR) // It fails if the peer has reset, which settled then finds.
	all.mu.Lock()
	if all.set == nil {
		all.set = map[*lingerer]struct{}{}
	}
	all.set[l] = struct{}{}
	all.mu.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.review(firstLingerLook)
	return l
}

func (all *lingerers) endAll() {
	all.mu.Lock()
	left := slices.Collect(maps.Keys(all.set))
	all.mu.Unlock()
	for _, l := range left {
		l.mu.Lock()
		l.giveUp()
		l.mu.Unlock()
	}
}

func (l *lingerer) review(pause time.Duration) {
	if l.settled() {
		l.end()
		return
	}
	stuck := time.Since(l.moved) >= l.patience
	if stuck && l.orphan || time.Now().After(l.deadline) {
		l.giveUp()
		return
	}
	if stuck {
		l.tell()
	}
	l.look.set(pause, &l.mu, func() { l.review(min(2*pause, lastLingerLook)) })
}

// settled discards input, and reports whether the peer has all that it will take.
func (l *lingerer) settled() bool {
	// With MSG_TRUNC, TCP drops the bytes and needs no buffer.
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(l.fd), 0, 1<<30, unix.MSG_TRUNC, 0, 0)
	if errno == 0 && n == 0 || errno != 0 && !transient(errno) {
		return true
	}
	remaining, err := unix.IoctlGetInt(l.fd, l.backlog)
	if remaining != l.remaining {
		l.remaining, l.moved = remaining, time.Now()
	}
	return err != nil || remaining <= 1 // The FIN counts as a byte.
}

// disown hears that the id is closed. An orderly end goes on for as long as the peer keeps taking bytes.
func (l *lingerer) disown() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.orphan = true; !l.orderly || time.Since(l.moved) >= l.patience {
		l.giveUp()
	}
}

// giveUp leaves the rest to the kernel, which goes on sending unless the peer speaks.
func (l *lingerer) giveUp() {
	if l.fd == noSocket {
		return
	}
	if l.orderly {
		ignoreInput(l.fd)
	}
	l.settled()
	l.end()
}

// ignoreInput has the kernel cut each arriving segment down to its header, so
// that acknowledgements still count and data no longer resets the closed socket.
func ignoreInput(fd int) {
	headerOnly := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1}
	_ = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &headerOnly}) // A sandbox may forbid it.
}

func (l *lingerer) end() {
	l.look.stop()
	closeSocket(l.fd)
	l.fd = noSocket
	l.tell()
	l.all.mu.Lock()
	defer l.all.mu.Unlock()
	delete(l.all.set, l)
}

func (l *lingerer) tell() {
	if announce := l.announce; announce != nil {
		l.announce = nil
		announce()
		close(l.told)
	}
}
