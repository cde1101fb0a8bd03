//go:build linux

package cm

import (
	"container/list"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// A connection is half-open from its TCP accept until its MPA request has arrived. A listener
	// keeps at most the process's descriptor limit divided by halfOpenShare of such connections,
	// and never more than maxHalfOpen. With a limit of 1,024, that is 128.
	halfOpenShare = 8
	maxHalfOpen   = 1024

	// The highest descriptors count as scarce: as many as the limit divided by scarceShare, and
	// never more than maxScarce. With a limit of 1,024, they are those from 960 up. After a client
	// has got one, the listener pauses for scarcePause. Otherwise a crowd of clients that are
	// waiting to be refused would take all the descriptors that are left.
	scarceShare = 16
	maxScarce   = 512
	scarcePause = 10 * time.Millisecond

	// failurePause is the pause after an accept has failed.
	failurePause = 100 * time.Millisecond
)

// tcpAcceptor is the state with which an RC listener accepts TCP connections.
type tcpAcceptor struct {
	// halfOpen holds a *halfOpenConn for each client whose request has not arrived, the oldest
	// first.
	halfOpen      list.List
	halfOpenLimit int
	// firstScarce is the lowest of the descriptors that count as scarce.
	firstScarce int
	// spare is a descriptor that can be given up, so that a client can be turned away when the
	// process has no other.
	spare int
	// failingSince is when accepts began to fail. It is zero after one has succeeded.
	failingSince time.Time

	// unreported sums up the failures since the last report.
	unreported provider.AcceptFailure
	// reportAlarm runs while the next report has to wait.
	reportAlarm engine.Alarm
}

func (a *tcpAcceptor) open() {
	descriptors := sys.DescriptorLimit()
	a.halfOpenLimit = max(1, min(descriptors/halfOpenShare, maxHalfOpen))
	a.firstScarce = descriptors - min(descriptors/scarceShare, maxScarce)
	a.openSpare()
}

func (a *tcpAcceptor) close() {
	a.reportAlarm.Stop()
	a.closeSpare()
	for a.halfOpen.Len() > 0 {
		conn := a.oldestHalfOpen()
		conn.client.stopAttempt()
		a.halfOpen.Remove(conn.element)
	}
}

func (a *tcpAcceptor) openSpare() {
	if a.spare == sock.None {
		a.spare, _ = unix.Eventfd(0, unix.EFD_CLOEXEC) // On failure it returns -1, which is sock.None.
	}
}

func (a *tcpAcceptor) closeSpare() {
	if a.spare != sock.None {
		sock.Close(a.spare)
		a.spare = sock.None
	}
}

// pauseFor keeps the listener from accepting for a while.
func (l *listener) pauseFor(pause time.Duration) {
	l.pauseAlarm.Set(pause, &l.owner.manager.mu, l.throttle)
}

// acceptClient takes a TCP connection from the kernel's queue, and starts to read its request. It
// leaves any others to the pump's next call, because an accept that finds nobody costs more than
// asking epoll.
func (l *listener) acceptClient() {
	if l.mustPause() {
		return
	}
	if l.tcp.halfOpen.Len() >= l.tcp.halfOpenLimit {
		if evicted := l.evictOldest(); !evicted {
			return
		}
	}
	fd, peer, err := sock.Accept(l.fd)
	switch {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.ECONNABORTED), errors.Is(err, unix.EINTR):
		return
	case err != nil:
		l.acceptFailed(err)
		return
	}
	l.tcp.failingSince = time.Time{}
	l.tcp.openSpare()
	l.addHalfOpen(fd, peer)
	if fd >= l.tcp.firstScarce {
		l.pauseFor(scarcePause)
	}
}

// acceptFailed reports err. If the process is out of descriptors, it frees one by evicting a
// half-open connection. If there is none, clients wait in the kernel's queue, and are turned away
// once the shortage has lasted for Timeouts.DescriptorShortage.
func (l *listener) acceptFailed(err error) {
	a := &l.tcp
	outOfDescriptors := errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
	a.unreported.Failed++
	a.unreported.Err = fmt.Errorf("accept: %w", err)
	if outOfDescriptors {
		a.unreported.Err = fmt.Errorf(
			"accept: %w; the soft provider needs a socket for each connection, so raise ulimit -n", err)
	}
	l.reportFailures()

	if outOfDescriptors && a.halfOpen.Len() > 0 {
		l.evictOldest()
		return
	}
	if a.failingSince.IsZero() {
		a.failingSince = time.Now()
	}
	if outOfDescriptors && time.Since(a.failingSince) >= l.owner.manager.Timeouts.DescriptorShortage {
		if turnedAway := l.turnAwayOne(); turnedAway {
			return
		}
	}
	l.pauseFor(failurePause)
}

// turnAwayOne uses the spare descriptor to accept a client and hang up on it. It reports whether
// that worked.
func (l *listener) turnAwayOne() bool {
	l.tcp.closeSpare()
	defer l.tcp.openSpare()
	fd, _, err := sock.Accept(l.fd)
	if err != nil {
		return false
	}
	sock.Close(fd)
	return true
}

// reportFailures raises an event for the unreported failures. The first failure is reported at
// once, and those that follow it closely are summed up in a later event.
func (l *listener) reportFailures() {
	a := &l.tcp
	if a.unreported.Err == nil || a.reportAlarm.Running() {
		return
	}
	l.owner.report(provider.Event{Type: provider.EventAcceptFailure, Cause: new(a.unreported)})
	a.unreported = provider.AcceptFailure{}
	m := l.owner.manager
	a.reportAlarm.Set(m.Timeouts.FailureReport, &m.mu, l.reportFailures)
}
