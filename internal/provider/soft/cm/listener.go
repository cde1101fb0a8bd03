//go:build linux

package cm

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// maxBacklog bounds a listener's requests that the user has not fetched.
	maxBacklog = 1024
	// kernelBacklog is the length that a TCP listener asks for the kernel's own queue.
	kernelBacklog = 1 << 16
)

// listener is the part of a listening id that turns clients into connect requests.
type listener struct {
	owner   *id
	fd      int
	backlog int
	// paused means that the socket is not being watched, so clients wait in the kernel's queue.
	paused bool
	// The listener stays paused for as long as pauseAlarm runs.
	pauseAlarm engine.Alarm
	// tcp is for an RC listener, and lookups for a UD one.
	tcp     tcpAcceptor
	lookups lookupTable
}

func (i *id) Listen(backlog int) error {
	return i.whileOpen(func() error {
		if i.state == idle {
			if err := i.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
				return err
			}
		}
		if i.state != bound {
			return errs.Invalid("the id is in use, and cannot listen")
		}
		if backlog <= 0 || backlog > maxBacklog {
			backlog = maxBacklog
		}
		l := &listener{owner: i, fd: i.fd, backlog: backlog, tcp: tcpAcceptor{spare: sock.None}}
		if err := l.start(); err != nil {
			return err
		}
		i.state = listening
		i.listener = l
		i.fd = sock.None
		return nil
	})
}

func (l *listener) start() error {
	sock.SetTOS(l.fd, l.owner.tos)
	if !l.owner.reliable() {
		// The socket has been refusing lookups since it was bound.
		l.owner.pump.Forget(l.fd)
		return l.watch(l.readLookups)
	}
	// A bad setting would otherwise fail each Accept, far from whoever can mend it.
	if _, err := rc.RingPolicyFromEnvironment(); err != nil {
		return err
	}
	sock.SetFlag(l.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, true)
	if err := unix.Listen(l.fd, kernelBacklog); err != nil {
		return err
	}
	if err := l.watch(l.acceptClient); err != nil {
		return err
	}
	l.tcp.open()
	return nil
}

// watch calls serve, under the manager's lock, whenever clients are waiting.
func (l *listener) watch(serve func()) error {
	return l.owner.pump.Watch(l.fd, sys.Readable, func() {
		// The only error is that the listener has closed, and then there is nothing to do.
		_ = l.owner.whileOpen(func() error {
			serve()
			l.throttle()
			return nil
		})
	})
}

// mustPause reports whether the listener should take no more clients for now.
func (l *listener) mustPause() bool {
	return int(l.owner.unfetched.Load()) >= l.backlog || l.pauseAlarm.Running()
}

// throttle pauses or resumes the listener, as mustPause says.
func (l *listener) throttle() {
	pause := l.mustPause()
	if pause == l.paused || l.owner.closed {
		return
	}
	l.paused = pause
	if pause {
		l.owner.pump.SetInterest(l.fd, 0)
	} else {
		l.owner.pump.SetInterest(l.fd, sys.Readable)
	}
}

// newRequestID makes the id for a client. It has no channel until its request is fetched.
func (l *listener) newRequestID(local, remote netip.AddrPort) *id {
	owner := l.owner
	request := &id{
		manager:    owner.manager,
		pump:       owner.pump,
		space:      owner.space,
		fd:         sock.None,
		tos:        owner.tos,
		ackTimeout: owner.ackTimeout,
	}
	request.setRoute(local, remote)
	return request
}

// reportRequest raises the connect request for a client's id.
func (l *listener) reportRequest(request *id, param provider.ConnParam) {
	request.state = requested
	l.owner.report(provider.Event{Type: provider.EventConnectRequest, ID: request, Listener: l.owner, Conn: param})
}

func (l *listener) close() {
	l.pauseAlarm.Stop()
	l.tcp.close()
	l.owner.pump.Forget(l.fd)
	l.closeSocketIfUnused()
}

// closeSocketIfUnused closes the socket of a closed listener. A UD listener's socket must stay open
// until all its requests have been answered, because the answers leave through it.
func (l *listener) closeSocketIfUnused() {
	if l.owner.closed && l.lookups.unanswered == 0 && l.fd != sock.None {
		l.owner.pump.Forget(l.fd)
		sock.Close(l.fd)
		l.fd = sock.None
	}
}
