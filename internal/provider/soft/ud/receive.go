//go:build linux

package ud

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// maxReadsAtOnce is how many datagrams one socket may yield before the engine moves on.
	maxReadsAtOnce = 256
	// maxBacklog bounds how many datagrams are dropped in order to empty a socket.
	maxBacklog = 16 << 10
	// packetSize has one byte more than the longest packet, so that an oversize packet shows.
	packetSize = datagram.HeaderSize + base.MTU + 1
)

// receiveSocket receives for a QP, either the QP's own datagrams or those of one group.
type receiveSocket struct {
	engine.Watch
	qp *QP
	// group is zero for the QP's own socket.
	group netip.Addr
	// reportedDrops is the kernel's count of dropped datagrams when it was last reported.
	reportedDrops uint32
}

// addSocket takes over fd. The socket stays paused until the QP is next advanced.
func (q *QP) addSocket(fd int, group netip.Addr) *receiveSocket {
	s := &receiveSocket{qp: q, group: group}
	s.Watch = engine.Watch{FD: fd, Source: s, RecvEngine: q.RecvEngine(), SendEngine: q.SendEngine()}
	q.paused = append(q.paused, s)
	return s
}

// pause leaves datagrams in the socket until the QP resumes it.
func (s *receiveSocket) pause() {
	if s.Interest() != 0 {
		s.Stop()
		s.qp.paused = append(s.qp.paused, s)
	}
}

func (s *receiveSocket) close() {
	s.reportOverflow()
	sock.Close(s.FD)
}

// waitForRepost reports whether datagrams should wait in their sockets although the QP has no
// receive. After KeepDatagrams they always wait. Otherwise they wait only while the QP expects a
// repost, and an alarm has Advance check that again after RepostGrace.
func (q *QP) waitForRepost() bool {
	if q.onLoss != nil {
		return true
	}
	grace := q.service.RepostGrace
	if !q.ExpectsRepost(grace) {
		return false
	}
	if !q.repostAlarm.Running() {
		q.repostAlarm.Set(grace, &q.Mutex, q.Advance)
	}
	return true
}

// discardWaiting drops the datagrams in the QP's sockets, unless KeepDatagrams has been called.
func (q *QP) discardWaiting() {
	if q.onLoss != nil {
		return
	}
	for s := range q.sockets {
		discardDatagrams(s.FD, maxBacklog)
	}
}

// Ready reads as many datagrams as there are receives, and leaves the rest in the socket. The
// engine calls it.
func (s *receiveSocket) Ready(events sys.Readiness, e *engine.Engine) {
	q := s.qp
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if s.Interest() == 0 {
		return
	}
	if events&sys.Failed != 0 {
		clearErrors(s.FD)
	}
	switch {
	case q.AvailableReceives() > 0:
		s.drain(e.Messages(), e.Scratch())
	case q.waitForRepost():
		s.pause()
	default:
		discardDatagrams(s.FD, maxReadsAtOnce)
	}
	q.Advance()
}

// drain delivers datagrams until the socket is empty, the receives run out, or it has read
// maxReadsAtOnce.
func (s *receiveSocket) drain(m *sock.Messages, scratch []byte) {
	filledARead := false
	for range maxReadsAtOnce / sock.MaxMessages {
		count := min(s.qp.AvailableReceives(), sock.MaxMessages)
		if count == 0 {
			break
		}
		got := s.read(m, scratch, count)
		if got < count {
			break
		}
		filledARead = true
	}
	// A socket that has overflowed fills at least one read, so light traffic is spared the system
	// call that asks about drops.
	if filledARead {
		s.reportOverflow()
	}
}

// read delivers up to count datagrams with one system call, and returns how many it read.
func (s *receiveSocket) read(m *sock.Messages, scratch []byte, count int) int {
	for i := range count {
		m.SetBuffer(i, scratch[i*packetSize:][:packetSize])
	}
	n, _ := m.Recv(s.FD, count)
	for i := range n {
		s.deliver(scratch[i*packetSize:][:m.Size(i)], m.Source(i))
	}
	return n
}

// deliver completes a receive with packet. It silently drops a packet that is malformed, is not
// for this QP, or finds no receive.
func (s *receiveSocket) deliver(packet []byte, source netip.Addr) {
	q := s.qp
	var h datagram.Header
	payload, err := h.Parse(packet)
	if err != nil || len(payload) > base.MTU {
		return
	}
	if h.QKey != q.Attr.QKey || !s.isDestination(&h) {
		return
	}
	if !q.TakeReceive() {
		return
	}
	if s.group.Is6() && source.IsLoopback() {
		// On loopback, an IPv6 group's packets travel as IPv4.
		source = netip.IPv6Loopback()
	}
	c := provider.Completion{Status: q.FillReceive(provider.GRHSize, payload)}
	if c.Status == provider.StatusSuccess {
		var grh [datagram.GRHSize]byte
		c.Status = q.FillReceive(0, h.AppendGRH(grh[:0], source, len(payload)))
	}
	if c.Status == provider.StatusSuccess {
		c.Opcode = provider.CompletedRecv
		c.Length = uint32(provider.GRHSize + len(payload))
		c.SourceQP = h.SourceQP
		c.Flags = provider.WithGRH
		if h.HasImmediate {
			c.Immediate = h.Immediate
			c.Flags |= provider.WithImmediate
		}
	}
	q.CompleteReceive(&c)
}

// isDestination reports whether h is meant for this socket. For a group's socket, h must name the
// group. For the QP's own socket, it must name the QP and its address.
func (s *receiveSocket) isDestination(h *datagram.Header) bool {
	dest := netip.AddrFrom16(h.DestGID).Unmap()
	if s.group.IsValid() {
		return h.DestQP == base.MulticastQP && dest == s.group
	}
	if h.DestQP != s.qp.Number() {
		return false
	}
	bound := s.qp.bound.Addr().WithZone("")
	return dest == bound || (bound.IsUnspecified() && !dest.IsMulticast())
}

// reportOverflow tells the QP's owner how many datagrams the kernel has dropped at this socket
// since the last report.
func (s *receiveSocket) reportOverflow() {
	if s.qp.onLoss == nil {
		return
	}
	drops := sock.MemInfo(s.FD)[unix.SK_MEMINFO_DROPS]
	if drops != s.reportedDrops {
		s.qp.onLoss(uint64(drops - s.reportedDrops))
		s.reportedDrops = drops
	}
}
