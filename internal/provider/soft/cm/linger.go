//go:build linux

package cm

import (
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// A lingerer checks its socket at intervals that double from minLingerInterval to
// maxLingerInterval.
const (
	minLingerInterval = 100 * time.Microsecond
	maxLingerInterval = 20 * time.Millisecond
)

// lingerer delivers the bytes of sends that had completed when their connection ended. Closing a
// socket that has input, or that gets some later, resets it, and a reset discards whatever is
// unsent. So the socket stays open, and is read, until the peer has everything.
//
// A lingerer runs on timers, so nobody has to wait for it. It never needs the manager's lock.
type lingerer struct {
	set *lingerers
	// backlogRequest is the ioctl that counts the bytes which a reset would lose.
	backlogRequest uint
	deadline       time.Time
	stallLimit     time.Duration
	// orderly means that Disconnect ended the connection.
	orderly bool
	// delivered is closed once onDelivered has been called. It is never closed unless orderly is
	// set.
	delivered chan struct{}

	// mu guards the fields below it.
	mu sync.Mutex
	// fd is sock.None once the lingerer has ended.
	fd    int
	alarm engine.Alarm
	// backlog is the count of bytes at the last check, and lastProgress is when that last changed.
	backlog      int
	lastProgress time.Time
	// onDelivered is called once, when the peer has everything or has stopped taking it.
	onDelivered func()
	// orphaned means that the id has been closed.
	orphaned bool
}

// lingerers is the set of the lingerers that have not ended. The zero value is empty.
type lingerers struct {
	mu     sync.Mutex
	active map[*lingerer]struct{}
}

// start takes over fd, which has been closed for writing. The caller passes an onDelivered if
// Disconnect ended the connection, and nil after any other end, so the func also decides whether
// the lingerer is orderly. It may be called before start returns.
func (s *lingerers) start(fd int, backlogRequest uint, timeouts *Timeouts, onDelivered func()) *lingerer {
	now := time.Now()
	l := &lingerer{
		set:            s,
		backlogRequest: backlogRequest,
		deadline:       now.Add(timeouts.Linger),
		stallLimit:     timeouts.LingerStall,
		orderly:        onDelivered != nil,
		delivered:      make(chan struct{}),
		fd:             fd,
		lastProgress:   now,
		onDelivered:    onDelivered,
	}
	s.add(l)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.checkLocked(minLingerInterval)
	return l
}

func (s *lingerers) add(l *lingerer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.active == nil {
		s.active = map[*lingerer]struct{}{}
	}
	s.active[l] = struct{}{}
}

func (s *lingerers) remove(l *lingerer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.active, l)
}

// endAll closes every lingering socket, and leaves its last bytes to the kernel.
func (s *lingerers) endAll() {
	s.mu.Lock()
	active := slices.Collect(maps.Keys(s.active))
	s.mu.Unlock()
	for _, l := range active {
		l.mu.Lock()
		l.giveUpLocked()
		l.mu.Unlock()
	}
}

// checkLocked checks again after interval, unless one of these ends the lingerer:
//
//   - The peer has everything, or has closed its socket.
//   - Timeouts.Linger has passed.
//   - The id is closed, and the peer has taken nothing for Timeouts.LingerStall.
//
// A stall while the id is open only calls onDelivered early.
func (l *lingerer) checkLocked(interval time.Duration) {
	backlog, delivered := checkDelivery(l.fd, l.backlogRequest)
	if delivered {
		l.endLocked()
		return
	}
	if backlog != l.backlog {
		l.backlog = backlog
		l.lastProgress = time.Now()
	}
	stalled := l.stalledLocked()
	if (stalled && l.orphaned) || time.Now().After(l.deadline) {
		l.giveUpLocked()
		return
	}
	if stalled {
		l.reportLocked()
	}
	l.alarm.Set(interval, &l.mu, func() { l.checkLocked(min(2*interval, maxLingerInterval)) })
}

// discardInput drops what has arrived on fd, and reports whether the peer has closed or reset it.
func discardInput(fd int) (peerClosed bool) {
	// With MSG_TRUNC, TCP drops the bytes and needs no buffer.
	const everything = 1 << 30
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), 0, everything, unix.MSG_TRUNC, 0, 0)
	if errno != 0 {
		return !sock.Transient(errno)
	}
	return n == 0
}

// backlogRequestFor returns the ioctl that counts the bytes which a reset would lose.
func backlogRequestFor(ends rc.Ends) uint {
	if ends.SameHost() {
		// Whatever was sent has arrived, though its acknowledgement may be 40 ms away. So only the
		// bytes that are unsent count.
		return unix.SIOCOUTQNSD
	}
	return unix.SIOCOUTQ
}

// checkDelivery drops fd's input and measures its backlog. It reports whether no bytes are left to
// wait for, because the peer has them all or has closed its socket.
func checkDelivery(fd int, backlogRequest uint) (backlog int, delivered bool) {
	if peerClosed := discardInput(fd); peerClosed {
		return 0, true
	}
	backlog, err := sock.Count(fd, backlogRequest)
	return backlog, err != nil || backlog <= 1 // The FIN counts as a byte.
}

func (l *lingerer) stalledLocked() bool { return time.Since(l.lastProgress) >= l.stallLimit }

// idClosed ends the lingerer, unless the end was orderly and the peer is still taking bytes.
func (l *lingerer) idClosed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.orphaned = true
	if !l.orderly || l.stalledLocked() {
		l.giveUpLocked()
	}
}

// giveUpLocked closes the socket early. The kernel goes on sending, unless data from the peer makes
// it reset the connection.
func (l *lingerer) giveUpLocked() {
	if l.fd == sock.None {
		return
	}
	if l.orderly {
		ignoreInput(l.fd)
	}
	discardInput(l.fd)
	l.endLocked()
}

// ignoreInput has the kernel cut each arriving segment down to its header. Acknowledgements then
// still count, and data no longer resets the closed socket.
func ignoreInput(fd int) {
	headerOnly := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1}
	program := unix.SockFprog{Len: 1, Filter: &headerOnly}
	_ = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &program) // A sandbox may forbid it.
}

func (l *lingerer) endLocked() {
	l.alarm.Stop()
	sock.CloseUnicast(l.fd)
	l.fd = sock.None
	l.reportLocked()
	l.set.remove(l)
}

// reportLocked calls onDelivered, if there is one that has not been called.
func (l *lingerer) reportLocked() {
	if onDelivered := l.onDelivered; onDelivered != nil {
		l.onDelivered = nil
		onDelivered()
		close(l.delivered)
	}
}
