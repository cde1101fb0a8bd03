//go:build linux

package soft

import (
	"container/list"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// maxHalfOpen bounds the clients whose requests have not arrived, and so does an eighth of the process's descriptors.
	maxHalfOpen    = 1024
	acceptsPerTurn = 16
	// acceptRetry is the pause after an accept has failed.
	acceptRetry = 100 * time.Millisecond
	// The last sixteenth of the descriptors, up to mostScarce, goes to one client in each scarcePause.
	// So a crowd that is being refused does not take them all meanwhile.
	mostScarce  = 512
	scarcePause = 10 * time.Millisecond
)

// lobby is where an RC listener's clients wait until their requests have arrived.
// The device's cm lock guards it.
type lobby struct {
	// guests holds a *guest for each, the oldest first.
	guests list.List
	size   int
	// scarceFrom is the number of the first descriptor that shows the process to be nearly out of them.
	scarceFrom int
	// spare is a descriptor to give up, so that a client can be turned away when there is no other.
	spare int
	// failingSince is when accepts began to fail.
	failingSince time.Time

	// failure is what has not been reported, and quiet runs while the next report has to wait.
	failure provider.AcceptFailure
	quiet   alarm
}

// guest is a client in the lobby.
type guest struct {
	*id
	place *list.Element
	// connected includes the time spent in the kernel's queue.
	connected time.Time
}

func (b *lobby) open() {
	limit := sys.DescriptorLimit()
	b.size, b.scarceFrom = max(1, min(limit/8, maxHalfOpen)), limit-min(limit/16, mostScarce)
	b.takeSpare()
}

func (b *lobby) takeSpare() {
	if b.spare == noSocket {
		b.spare, _ = unix.Eventfd(0, unix.EFD_CLOEXEC) // It stays noSocket on failure.
	}
}

func (b *lobby) dropSpare() {
	if b.spare != noSocket {
		closeSocket(b.spare)
		b.spare = noSocket
	}
}

func (b *lobby) oldest() *guest {
	if b.guests.Len() == 0 {
		return nil
	}
	g, _ := b.guests.Front().Value.(*guest)
	return g
}

func (b *lobby) close() {
	b.quiet.stop()
	b.dropSpare()
	for g := b.oldest(); g != nil; g = b.oldest() {
		g.stopAttempt()
		b.guests.Remove(g.place)
	}
}

func (l *listener) accept() {
	for n := 0; n < acceptsPerTurn && !l.full(); n++ {
		if l.lobby.guests.Len() >= l.lobby.size && !l.makeRoom() {
			return
		}
		fd, peer, err := unix.Accept4(l.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return
		case errors.Is(err, unix.ECONNABORTED), errors.Is(err, unix.EINTR):
		case err != nil:
			// Linux looks for a descriptor before it looks for a client, so only the first try shows that one waits.
			if n == 0 {
				l.acceptFailed(err)
			}
			return
		default:
			l.lobby.failingSince = time.Time{}
			l.lobby.takeSpare()
			child := l.newChild(localAddrOf(fd), addrPort(peer))
			child.fd = fd
			l.awaitRequest(child)
			if fd >= l.lobby.scarceFrom {
				l.retry.set(scarcePause, &l.id.dev.cm, l.throttle)
			}
		}
	}
}

// makeRoom sends the oldest guest away, or pauses the listener until that one has had its time.
// All who are ahead of a client in the kernel's queue connected before it did,
// so however many they are, they hold it up for no longer than that time.
func (l *listener) makeRoom() bool {
	g, grace := l.lobby.oldest(), l.id.dev.timeouts.crowded
	if left := grace - time.Since(g.connected); left > 0 {
		l.retry.set(left, &l.id.dev.cm, l.throttle)
		return false
	}
	if !l.readRequest(g) {
		l.drop(g, fmt.Errorf("it sent no request in %v, and its place was needed", grace))
	}
	return true
}

// acceptFailed takes a descriptor from a silent client if there is one. Otherwise
// clients wait in the kernel's queue, and are turned away if the shortage lasts.
func (l *listener) acceptFailed(err error) {
	b, short := &l.lobby, errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE)
	b.failure.Failed++
	if b.failure.Err = fmt.Errorf("accept: %w", err); short {
		b.failure.Err = fmt.Errorf("accept: %w; the soft provider needs a socket for each connection, so raise ulimit -n", err)
	}
	l.reportFailure()
	if short && b.guests.Len() > 0 {
		l.makeRoom()
		return
	}
	if b.failingSince.IsZero() {
		b.failingSince = time.Now()
	}
	if !short || time.Since(b.failingSince) < l.id.dev.timeouts.shortage || !l.turnAway() {
		l.retry.set(acceptRetry, &l.id.dev.cm, l.throttle)
	}
}

func (l *listener) turnAway() bool {
	l.lobby.dropSpare()
	defer l.lobby.takeSpare()
	fd, _, err := unix.Accept4(l.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	if err == nil {
		closeSocket(fd)
	}
	return err == nil
}

// awaitRequest reads a new client's request. One that errs or dawdles is dropped.
func (l *listener) awaitRequest(child *id) {
	g, limit := &guest{id: child, connected: time.Now()}, child.dev.timeouts.request
	g.handshake, g.place = &handshake{}, l.lobby.guests.PushBack(g)
	if l.readRequest(g) {
		return
	}
	// This side has sent nothing, so that clock has run since the connection was made.
	if info, err := unix.GetsockoptTCPInfo(g.fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
		g.connected = g.connected.Add(-time.Duration(info.Last_data_sent) * time.Millisecond)
	}
	if err := g.watchAttempt(sys.Readable, func() { l.readRequest(g) }); err != nil {
		l.drop(g, err)
		return
	}
	g.handshake.deadline.set(limit, &g.dev.cm, func() { l.drop(g, fmt.Errorf("it sent no request in %v", limit)) })
}

// readRequest reports whether g has left the lobby.
func (l *listener) readRequest(g *guest) bool {
	h := g.handshake
	request, whole, err := h.read(g.fd, false)
	switch h.request = request; {
	case len(h.received) == 0 && isHangUp(err), errors.Is(err, iwarp.ErrProbe):
		// Health checks, probes and cancelled dials come and go like this.
		g.stopAttempt()
	case err != nil:
		l.drop(g, err)
		return true
	case !whole:
		return false
	case request.Markers:
		g.refuse(nil)
		l.drop(g, errors.New("it wants MPA markers, which the soft provider lacks"))
		return true
	default:
		h.deadline.stop()
		g.pump.forget(g.fd)
		ird, ord := h.clientDepths()
		l.announce(g.id, peerParam(ord, ird, request.PrivateData))
	}
	l.lobby.guests.Remove(g.place)
	l.resume()
	return true
}

func (l *listener) drop(g *guest, why error) {
	g.stopAttempt()
	l.lobby.guests.Remove(g.place)
	l.resume()
	f := &l.lobby.failure
	f.Dropped++
	if f.Failed == 0 {
		f.Err = fmt.Errorf("dropped the TCP client %v: %w", g.route.Remote, why)
	}
	l.reportFailure()
}

// resume ends a pause that a guest's leaving has made needless.
func (l *listener) resume() {
	l.retry.stop()
	l.throttle()
}

// reportFailure raises one event at once, and then sums up what follows.
func (l *listener) reportFailure() {
	b := &l.lobby
	if b.failure.Err == nil || b.quiet.running() {
		return
	}
	l.id.report(provider.Event{Type: provider.EventAcceptFailure, Cause: new(b.failure)})
	b.failure = provider.AcceptFailure{}
	b.quiet.set(l.id.dev.timeouts.report, &l.id.dev.cm, l.reportFailure)
}
