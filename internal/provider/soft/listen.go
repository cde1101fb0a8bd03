//go:build linux

package soft

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const maxBacklog = 1024

// listener is guarded by the device's cm lock.
type listener struct {
	id      *id
	fd      int
	backlog int
	paused  bool
	retry   alarm
	// lobby is for RC, and lookups for UD.
	lobby   lobby
	lookups lookupTable
}

func (i *id) Listen(backlog int) error {
	return i.locked(func() error {
		if i.state == idle {
			if err := i.bind(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)); err != nil {
				return err
			}
		}
		if i.state != bound {
			return invalid("the id is in use, and cannot listen")
		}
		if backlog <= 0 || backlog > maxBacklog {
			backlog = maxBacklog
		}
		l := &listener{id: i, fd: i.fd, backlog: backlog, lobby: lobby{spare: noSocket}}
		if err := l.start(); err != nil {
			return err
		}
		if i.reliable() {
			l.lobby.open()
		}
		i.state, i.listener, i.fd = listening, l, noSocket
		return nil
	})
}

func (l *listener) start() error {
	i, serve := l.id, l.accept
	setTOS(l.fd, i.tos)
	if i.reliable() {
		tune(l.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		if err := unix.Listen(l.fd, 1<<16); err != nil {
			return err
		}
	} else {
		i.pump.forget(l.fd)
		serve = l.readLookups
	}
	return i.pump.watch(l.fd, sys.Readable, func() {
		_ = i.locked(func() error { // A closed listener has nothing to do.
			serve()
			l.throttle()
			return nil
		})
	})
}

func (l *listener) full() bool {
	return int(l.id.unfetched.Load()) >= l.backlog || l.retry.running()
}

// throttle leaves newcomers in the kernel's queue while the listener is full.
func (l *listener) throttle() {
	if l.paused == l.full() || l.id.closed {
		return
	}
	if l.paused = !l.paused; l.paused {
		l.id.pump.rewatch(l.fd, 0)
	} else {
		l.id.pump.rewatch(l.fd, sys.Readable)
	}
}

func (l *listener) newChild(local, remote netip.AddrPort) *id {
	i := l.id
	child := &id{dev: i.dev, pump: i.pump, space: i.space, fd: noSocket, tos: i.tos, ackTimeout: i.ackTimeout}
	child.setRoute(local, remote)
	return child
}

func (l *listener) announce(child *id, param provider.ConnParam) {
	child.state = requested
	l.id.report(provider.Event{Type: provider.EventConnectRequest, ID: child, Listener: l.id, Conn: param})
}

func (l *listener) close() {
	l.retry.stop()
	l.lobby.close()
	l.id.pump.forget(l.fd)
	l.closeIfUnused()
}

// closeIfUnused keeps a closed UD listener's socket until its requests are answered through it.
func (l *listener) closeIfUnused() {
	if l.id.closed && l.lookups.unanswered == 0 && l.fd != noSocket {
		l.id.pump.forget(l.fd)
		closeSocket(l.fd)
		l.fd = noSocket
	}
}
