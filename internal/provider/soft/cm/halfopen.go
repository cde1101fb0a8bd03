//go:build linux

package cm

import (
	"container/list"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// halfOpenConn is a TCP connection that a listener has accepted, and whose MPA request has not yet
// arrived whole. The listener's user knows nothing of it.
type halfOpenConn struct {
	client *id
	// element is the connection's place in tcpAcceptor.halfOpen.
	element *list.Element
	// connectedAt is when TCP connected, which may be long before the accept.
	connectedAt time.Time
}

// oldestHalfOpen returns the connection that was accepted first. There must be one.
func (a *tcpAcceptor) oldestHalfOpen() *halfOpenConn {
	return a.halfOpen.Front().Value.(*halfOpenConn)
}

// addHalfOpen takes over a new client's socket, and reads its request. A client that sends
// something else, or takes too long, is dropped.
func (l *listener) addHalfOpen(fd int, peer netip.AddrPort) {
	client := l.newRequestID(sock.BoundAddr(fd), peer)
	client.fd = fd
	client.handshake = &handshake{}
	conn := &halfOpenConn{client: client, connectedAt: time.Now()}
	conn.element = l.tcp.halfOpen.PushBack(conn)
	if settled := l.readRequest(conn); settled {
		return
	}
	// This side has sent nothing, so TCP's time since the last send is the connection's age.
	if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
		conn.connectedAt = conn.connectedAt.Add(-time.Duration(info.Last_data_sent) * time.Millisecond)
	}
	if err := client.watchAttempt(sys.Readable, func() { l.readRequest(conn) }); err != nil {
		l.drop(conn, err)
		return
	}
	limit := client.manager.Timeouts.Request
	client.handshake.deadline.Set(limit, &client.manager.mu, func() {
		l.drop(conn, fmt.Errorf("it sent no request in %v", limit))
	})
}

// readRequest reads what has arrived of conn's request. It reports whether conn is half-open no
// longer, because it has become a connect request or has been closed.
func (l *listener) readRequest(conn *halfOpenConn) (settled bool) {
	client := conn.client
	h := client.handshake
	request, whole, err := h.read(client.fd, expectRequest)
	h.request = request
	leftSilently := len(h.received) == 0 && isHangUp(err)
	switch {
	case leftSilently, errors.Is(err, iwarp.ErrProbe):
		// Health checks, probes and cancelled dials look like this, and are no failures.
		client.stopAttempt()
		l.removeHalfOpen(conn)
	case err != nil:
		l.drop(conn, err)
	case !whole:
		return false
	case request.Markers:
		client.reject(nil)
		l.drop(conn, errors.New("it wants MPA markers, which the soft provider lacks"))
	default:
		h.deadline.Stop()
		client.pump.Forget(client.fd)
		// This side must serve as many READs as the client issues, and the other way round.
		clientIRD, clientORD := h.clientDepths()
		l.reportRequest(client, eventParam(clientORD, clientIRD, request.PrivateData))
		l.removeHalfOpen(conn)
	}
	return true
}

// evictOldest frees the place of the oldest half-open connection, and reports true: it takes the
// connection's request if that has come, and otherwise drops the connection. But if the connection
// is younger than Timeouts.CrowdedRequest, it pauses the listener until the connection reaches that
// age, and reports false.
//
// Everybody who is ahead of a client in the kernel's queue connected before it did. So however many
// they are, they delay the client for no longer than CrowdedRequest.
func (l *listener) evictOldest() (evicted bool) {
	conn := l.tcp.oldestHalfOpen()
	limit := l.owner.manager.Timeouts.CrowdedRequest
	if left := limit - time.Since(conn.connectedAt); left > 0 {
		l.pauseFor(left)
		return false
	}
	if settled := l.readRequest(conn); !settled {
		l.drop(conn, fmt.Errorf("it sent no request in %v, and its place was needed", limit))
	}
	return true
}

// drop closes a half-open connection, and reports why.
func (l *listener) drop(conn *halfOpenConn, why error) {
	conn.client.stopAttempt()
	l.removeHalfOpen(conn)
	failure := &l.tcp.unreported
	failure.Dropped++
	// The error of a failed accept matters more, so it is kept.
	if failure.Failed == 0 {
		failure.Err = fmt.Errorf("dropped the TCP client %v: %w", conn.client.route.Remote, why)
	}
	l.reportFailures()
}

// removeHalfOpen frees conn's place, and ends any timed pause of the listener, which may have been
// waiting for a free place.
func (l *listener) removeHalfOpen(conn *halfOpenConn) {
	l.tcp.halfOpen.Remove(conn.element)
	l.pauseAlarm.Stop()
	l.throttle()
}
