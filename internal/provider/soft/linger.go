//go:build linux

package soft

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// lingerer sees out the bytes that a closed connection had already completed.
// Closing a socket that has or gets input resets it, and a reset discards
// whatever is unsent; so the socket stays open, and is read, until the peer has it all.
type lingerer struct {
	fd int
	// backlog is the ioctl that counts the bytes at risk.
	backlog    uint
	remaining  atomic.Int64
	stop, done chan struct{}
}

// closeGently closes fd, or returns the lingerer that will.
func closeGently(fd int, sameHost bool, limit time.Duration) *lingerer {
	l := &lingerer{fd: fd, backlog: unix.SIOCOUTQ}
	if sameHost {
		// What was sent has arrived, and its acknowledgement may be 40 ms away.
		l.backlog = unix.SIOCOUTQNSD
	}
	_ = unix.Shutdown(fd, unix.SHUT_WR) // It fails if the peer has reset, which settled then finds.
	if l.settled() {
		closeSocket(fd)
		return nil
	}
	l.stop, l.done = make(chan struct{}), make(chan struct{})
	go l.run(limit)
	return l
}

// settled discards input, and reports whether the peer has all that it will take.
func (l *lingerer) settled() bool {
	// With MSG_TRUNC, TCP drops the bytes and needs no buffer.
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(l.fd), 0, 1<<30, unix.MSG_TRUNC, 0, 0)
	if errno == 0 && n == 0 || errno != 0 && !transient(errno) {
		return true
	}
	remaining, err := unix.IoctlGetInt(l.fd, l.backlog)
	l.remaining.Store(int64(remaining))
	return err != nil || remaining <= 1 // The FIN counts as a byte.
}

func (l *lingerer) run(limit time.Duration) {
	defer close(l.done)
	defer closeSocket(l.fd)
	deadline := time.Now().Add(limit)
	for pause := 100 * time.Microsecond; !l.settled() && time.Now().Before(deadline); pause = min(2*pause, 20*time.Millisecond) {
		select {
		case <-l.stop:
			l.settled()
			return
		case <-time.After(pause):
		}
	}
}

// wait returns when the socket is closed, or the peer has taken nothing for a spell of patience.
func (l *lingerer) wait(patience time.Duration) {
	for {
		before := l.remaining.Load()
		select {
		case <-l.done:
			return
		case <-time.After(patience):
		}
		if l.remaining.Load() == before {
			return
		}
	}
}

// abort leaves the rest to the kernel, which goes on sending unless the peer speaks.
func (l *lingerer) abort() {
	close(l.stop)
	<-l.done
}
