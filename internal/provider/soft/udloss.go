//go:build linux

package soft

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// This file deals with the datagrams that the host will not send, or has no room to receive.

const (
	// sendTries bounds how often a send is repeated because it met the error of an earlier datagram.
	sendTries = 8
	// A socket that has taken nothing at so many retries is held by silent neighbours, and not by a busy link.
	stalledRetries = 10
	// widenedFor outlasts the kernel's search for a neighbour.
	widenedFor = 5 * time.Second
)

// KeepDatagrams implements provider.DatagramKeeper.
func (q *qp) KeepDatagrams(lost func(count uint64)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ud != nil {
		q.ud.lost = lost
	}
}

// reportOverflow tells the QP's owner of the datagrams that the kernel has dropped at this socket since the last call.
func (s *udSocket) reportOverflow() {
	if s.ud.lost == nil {
		return
	}
	if drops := socketMemory(s.fd)[unix.SK_MEMINFO_DROPS]; drops != s.drops {
		s.ud.lost(uint64(drops - s.drops))
		s.drops = drops
	}
}

// reportErrors has a send fail when the interface's queue drops it, which Linux otherwise hides.
// The socket then also collects ICMP's answers to earlier datagrams, for clearErrors.
func reportErrors(fd int) {
	tune(fd, unix.IPPROTO_IP, unix.IP_RECVERR, 1)
	tune(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVERR, 1)
}

// clearErrors empties a socket's error queue, and reports whether that had anything.
func clearErrors(fd int) (found bool) {
	var first [1]byte
	for range datagramsPerTurn {
		if _, errno := rawRecv(fd, first[:], unix.MSG_ERRQUEUE); errno != 0 {
			break
		}
		found = true
	}
	return found
}

// send returns how many of the first count messages have left, or else why the first cannot.
func (m *messages) send(fd, count int) (sent int, errno unix.Errno) {
	for try := range sendTries {
		sent, errno = m.transfer(unix.SYS_SENDMMSG, fd, count)
		if errno == 0 || transient(errno) {
			break
		}
		// ICMP's answer to an earlier datagram fails one call, whether or not the error queue still has it.
		if stale := clearErrors(fd); !stale && try > 0 {
			break
		}
	}
	return sent, errno
}

// refuse ends the oldest request, which the host would not send. The QP carries on.
func (u *datagrams) refuse(errno unix.Errno) {
	q := u.q
	w := q.sends.Pop()
	if w.inline() {
		q.inline.drop(int(w.size))
	}
	refusal := provider.Completion{ID: w.ID, Status: provider.StatusRefusedByHost, VendorError: uint32(errno), QPNumber: q.number}
	if !q.sendCQ.push(entry{refusal, q.sendSlots, q.unsignalled + 1}) {
		q.overrun = true
	}
	q.unsignalled = 0
}

// awaitRoom tries a full socket again later. Datagrams that wait in the kernel for a silent neighbour count against
// the socket for seconds, so it is widened to let others pass. A socket that was always wide would flood a slow link.
func (u *datagrams) awaitRoom(fd int) {
	u.retry.set(sendRetry, &u.q.mu, u.q.advance)
	u.retries++
	if u.retries < stalledRetries || fd != u.unicast.fd {
		return
	}
	u.retries = 0
	// The kernel doubles the size that it is given, up to twice net.core.wmem_max.
	size := int(socketMemory(fd)[unix.SK_MEMINFO_SNDBUF])
	tune(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	if !u.narrowing.running() {
		u.narrowing.set(widenedFor, &u.q.mu, func() { tune(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size/2) })
	}
}
