//go:build linux

package soft

import (
	"errors"
	"net/netip"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	datagramsPerCall = 32
	datagramsPerTurn = 256
	// receiveBuffer is a wish, which net.core.rmem_max caps.
	receiveBuffer = 4 << 20
	// packetSize has a byte to spare, by which an oversize packet shows.
	packetSize = datagram.HeaderSize + mtu + 1
)

// datagrams is a UD QP's sockets. The QP's lock guards it.
type datagrams struct {
	q *qp
	// local has the wildcard address if no id made the QP, and link is then zero.
	local netip.AddrPort
	link  localAddr
	// salt keeps a new QP on an old port from taking its predecessor's datagrams.
	salt uint32

	unicast *udSocket
	groups  map[netip.Addr]*udSocket
	// unwatched are the sockets that wait for the QP to have receives.
	unwatched []*udSocket
	repost    alarm
	// lost is set if datagrams wait for a receive for good. It hears of those that the kernel drops.
	lost func(count uint64)

	// publisher sends to groups, through publisherLink. It is made when it is needed, in the QP's namespace.
	publisher     int
	publisherLink localAddr
	namespace     *netns.Namespace
	// retries counts the tries since a socket last took a datagram.
	retry, narrowing alarm
	retries          int
}

// udSocket receives for a QP, either its own datagrams or one group's.
type udSocket struct {
	watched
	ud    *datagrams
	group netip.Addr
	// drops is the kernel's count when it was last reported.
	drops uint32
}

// message is struct mmsghdr.
type message struct {
	header unix.Msghdr
	size   uint32
}

// messages is the argument of one sendmmsg or recvmmsg.
type messages struct {
	list    [datagramsPerCall]message
	vectors [datagramsPerCall]unix.Iovec
	names   [datagramsPerCall]unix.RawSockaddrInet6
}

func (m *messages) set(i int, data []byte) {
	m.vectors[i] = iovec(data)
	m.list[i].header = unix.Msghdr{Name: (*byte)(unsafe.Pointer(&m.names[i])), Namelen: unix.SizeofSockaddrInet6, Iov: &m.vectors[i], Iovlen: 1}
}

func (m *messages) transfer(call uintptr, fd, count int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&m.list[0])), uintptr(count), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func (m *messages) source(i int) netip.Addr {
	if m.names[i].Family == unix.AF_INET {
		return netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&m.names[i])).Addr)
	}
	return netip.AddrFrom16(m.names[i].Addr).Unmap()
}

func newDatagrams(q *qp, link localAddr) (*datagrams, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, err
	}
	u := &datagrams{q: q, link: link, salt: uint32(random()), publisher: noSocket, namespace: namespace}
	var fd int
	if link.addr.IsValid() {
		fd, err = boundSocket(netip.AddrPortFrom(link.addr, 0), false)
	} else if fd, err = boundSocket(netip.AddrPortFrom(netip.IPv6Unspecified(), 0), false); errors.Is(err, unix.EAFNOSUPPORT) {
		fd, err = boundSocket(netip.AddrPortFrom(netip.IPv4Unspecified(), 0), false)
	}
	if err != nil {
		namespace.Close()
		return nil, err
	}
	reportErrors(fd)
	u.local, u.unicast = localAddrOf(fd), u.adopt(fd, netip.Addr{})
	q.dev.readers.add(q.recvCQ.engine)
	return u, nil
}

func boundSocket(addr netip.AddrPort, shared bool) (int, error) {
	fd, err := newSocket(addr.Addr(), unix.SOCK_DGRAM)
	if err != nil {
		return noSocket, err
	}
	tune(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	tune(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, flag(shared))
	tune(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer)
	if err := unix.Bind(fd, sockaddr(addr)); err != nil {
		closeSocket(fd)
		return noSocket, err
	}
	return fd, nil
}

func (u *datagrams) adopt(fd int, group netip.Addr) *udSocket {
	s := &udSocket{watched: watched{fd: fd}, ud: u, group: group}
	u.unwatched = append(u.unwatched, s)
	return s
}

// sockets yields the QP's receiving sockets.
func (u *datagrams) sockets(yield func(*udSocket) bool) {
	if !yield(u.unicast) {
		return
	}
	for _, s := range u.groups {
		if !yield(s) {
			return
		}
	}
}

func (s *udSocket) pause() {
	if s.interest != 0 {
		s.unwatch(s.ud.q)
		s.ud.unwatched = append(s.ud.unwatched, s)
	}
}

func (s *udSocket) close() {
	s.reportOverflow()
	closeSocket(s.fd)
}

func (u *datagrams) unwatch() {
	u.repost.stop()
	u.retry.stop()
	for s := range u.sockets {
		s.pause()
	}
}

func (u *datagrams) close() {
	u.narrowing.stop()
	u.namespace.Close()
	for s := range u.sockets {
		s.close()
	}
	if u.publisher != noSocket {
		closeSocket(u.publisher)
	}
	u.groups = nil
	u.q.dev.readers.remove(u.q.recvCQ.engine)
}

func (u *datagrams) advance() {
	q := u.q
	if q.attr.State < provider.StateRTR {
		return
	}
	u.transmit()
	if len(u.unwatched) == 0 || u.receives() == 0 && u.awaitRepost() {
		return
	}
	for _, s := range u.unwatched {
		if err := s.want(sys.Readable, q, s); err != nil {
			q.raise(provider.AsyncQPFatal)
			q.fail(err)
			return
		}
	}
	clear(u.unwatched)
	u.unwatched = u.unwatched[:0]
}

func (u *datagrams) receives() int {
	if u.q.srq != nil {
		return u.q.srq.available(u.q)
	}
	return u.q.receives.posted.Len()
}

// awaitRepost reports whether the empty receive queue is only waiting for its owner, and if so looks again later.
func (u *datagrams) awaitRepost() bool {
	if u.lost != nil {
		return true
	}
	q, grace := u.q, u.q.dev.timeouts.repost
	queue := &q.receives
	if q.srq != nil {
		q.srq.mu.Lock()
		defer q.srq.mu.Unlock()
		queue = &q.srq.queue
	}
	if !queue.awaitsOwner(grace) {
		return false
	}
	if !u.repost.running() {
		u.repost.set(grace, &q.mu, q.advance)
	}
	return true
}

// awaitsOwner reports whether an empty queue's owner has yet to poll its last completion, or did so lately.
func (r *receiveQueue) awaitsOwner(grace time.Duration) bool {
	if r.slots.Load() > 0 {
		// The poll may come at any time before the next look.
		r.emptied = time.Now().Add(grace)
	}
	return time.Since(r.emptied) < grace
}

// dropUnwanted keeps a first receive from getting what arrived before it, as the engine would have.
func (u *datagrams) dropUnwanted() {
	if !u.q.receives.awaitsOwner(u.q.dev.timeouts.repost) {
		u.discard()
	}
}

// discard drops what waits in the sockets, unless the QP's owner has asked to keep it.
func (u *datagrams) discard() {
	if u.lost != nil {
		return
	}
	for s := range u.sockets {
		s.discard(receiveBuffer / datagramsPerTurn)
	}
}

func (s *udSocket) discard(limit int) {
	var first [1]byte
	for range limit {
		if _, errno := rawRecv(s.fd, first[:], 0); errno != 0 {
			return
		}
	}
}

// ready reads no more datagrams than there are receives, and leaves the rest in the socket.
func (s *udSocket) ready(events sys.Readiness, e *engine) {
	u := s.ud
	u.q.mu.Lock()
	defer u.q.mu.Unlock()
	if s.interest == 0 {
		return
	}
	defer u.q.advance()
	if events&sys.Failed != 0 {
		clearErrors(s.fd)
	}
	if u.receives() == 0 {
		if u.awaitRepost() {
			s.pause()
		} else {
			s.discard(datagramsPerTurn)
		}
		return
	}
	if e.messages == nil {
		e.messages = new(messages)
	}
	backedUp := false
	for budget := datagramsPerTurn; budget > 0 && u.receives() > 0; budget -= datagramsPerCall {
		count := min(u.receives(), datagramsPerCall)
		if s.read(e.messages, e.scratch, count) < count {
			break
		}
		backedUp = true
	}
	// A socket that has overflowed fills at least one read, so light traffic is spared the question.
	if backedUp {
		s.reportOverflow()
	}
}

func (s *udSocket) read(m *messages, scratch []byte, count int) int {
	for i := range count {
		m.set(i, scratch[i*packetSize:][:packetSize])
	}
	n, _ := m.transfer(unix.SYS_RECVMMSG, s.fd, count)
	for i := range n {
		s.deliver(scratch[i*packetSize:][:m.list[i].size], m.source(i))
	}
	return n
}

// deliver completes a receive with packet, or drops it in silence.
func (s *udSocket) deliver(packet []byte, source netip.Addr) {
	q := s.ud.q
	var h datagram.Header
	payload, err := h.Parse(packet)
	if err != nil || len(payload) > mtu || h.QKey != q.attr.QKey || !s.addressed(&h) || !q.takeReceive() {
		return
	}
	if s.group.Is6() && source.IsLoopback() {
		source = netip.IPv6Loopback()
	}
	var grh [datagram.GRHSize]byte
	c := provider.Completion{Status: q.fill(provider.GRHSize, payload)}
	if c.Status == provider.StatusSuccess {
		c.Status = q.fill(0, h.AppendGRH(grh[:0], source, len(payload)))
	}
	if c.Status == provider.StatusSuccess {
		c.Opcode, c.Length, c.SourceQP, c.Flags = provider.CompletedRecv, uint32(provider.GRHSize+len(payload)), h.SourceQP, provider.WithGRH
		if h.HasImmediate {
			c.Immediate, c.Flags = h.Immediate, c.Flags|provider.WithImmediate
		}
	}
	q.completeReceive(c)
}

func (s *udSocket) addressed(h *datagram.Header) bool {
	dest, local := netip.AddrFrom16(h.DestGID).Unmap(), s.ud.local.Addr().WithZone("")
	if s.group.IsValid() {
		return h.DestQP == multicastQP && dest == s.group
	}
	return h.DestQP == s.ud.q.number && (dest == local || local.IsUnspecified() && !dest.IsMulticast())
}
