//go:build linux

package rc

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// peerShutDown is the readiness of a socket whose peer will send no more.
const peerShutDown sys.Readiness = unix.EPOLLRDHUP

// socket moves a stream's bytes, and knows nothing of frames. None of its methods blocks. A read
// that returns no bytes and no error has met the end of the peer's bytes.
//
// For a stretch of the stream, each direction's bytes may go through a shared ring instead of TCP.
// The writer sends nothing by TCP meanwhile. So whatever TCP brings next, be it bytes, an end or an
// error, belongs behind the ring's last byte.
type socket struct {
	engine.Watch
	// in is set while reads come from a ring, and out while writes go to one.
	in, out *shm.Rings
	// inEnds means that TCP has brought something, so the peer will put no more in its ring.
	inEnds bool
	// reset means that the peer died with bytes unread in its ring, as TCP would have reported.
	reset bool
}

// init has the engines of q's CQs tell source when fd is ready.
func (s *socket) init(fd int, source engine.Source, q *QP) {
	s.Watch = engine.Watch{
		FD:           fd,
		IsConnection: true,
		Source:       source,
		RecvEngine:   q.RecvEngine(),
		SendEngine:   q.SendEngine(),
	}
}

// usesRings reports whether either direction goes through a ring.
func (s *socket) usesRings() bool { return s.in != nil || s.out != nil }

// checkTCP finds out whether the peer has finished with the rings. It asks the kernel, because a
// report that a socket is ready may be stale.
func (s *socket) checkTCP() {
	state := []unix.PollFd{{Fd: int32(s.FD), Events: unix.POLLIN | unix.POLLRDHUP}}
	if n, _ := unix.Poll(state, 0); n <= 0 {
		return
	}
	if s.in != nil {
		s.inEnds = true
	}
	peerHasGone := state[0].Revents&^unix.POLLIN != 0
	if peerHasGone && s.out != nil {
		s.reset = s.out.PeerLeftBytesUnread()
		// Nobody will make room in the ring again. TCP deals with later writes as it always does.
		s.out = nil
	}
}

// read fills buffer, which is the provider's own memory.
func (s *socket) read(buffer []byte) (int, syscall.Errno) {
	if s.in != nil {
		if n := s.in.Take(buffer); n > 0 {
			s.in.Acknowledge()
			return n, 0
		}
		if !s.leaveEmptyRing() {
			return 0, unix.EAGAIN
		}
	}
	return s.withReset(sock.Recv(s.FD, buffer, 0))
}

// readPair fills first and then second. It fails with EFAULT if a page of first is gone.
func (s *socket) readPair(first, second []byte) (n int, errno syscall.Errno) {
	if s.in != nil {
		if !sys.CatchFault(func() { n = s.in.Take(first) }) {
			return 0, unix.EFAULT
		}
		if n == len(first) {
			n += s.in.Take(second)
		}
		if n > 0 {
			s.in.Acknowledge()
			return n, 0
		}
		if !s.leaveEmptyRing() {
			return 0, unix.EAGAIN
		}
	}
	vector := [...]unix.Iovec{sock.Iovec(first), sock.Iovec(second)}
	return s.withReset(sock.RecvVector(s.FD, vector[:]))
}

// leaveEmptyRing has reads go on from TCP if the peer has finished with its ring, and reports
// whether it has.
func (s *socket) leaveEmptyRing() bool {
	if !s.inEnds || s.in.Corrupt() {
		return false
	}
	s.in = nil
	return true
}

// withReset takes the results of a read from TCP, and turns an end into a reset if one is due.
func (s *socket) withReset(n int, errno syscall.Errno) (int, syscall.Errno) {
	if n == 0 && errno == 0 && s.reset {
		return 0, unix.ECONNRESET
	}
	return n, errno
}

// hasUnread reports whether bytes have arrived that have not been read.
func (s *socket) hasUnread() bool { return s.in != nil && s.in.HasBytes() || s.tcpHasUnread() }

func (s *socket) tcpHasUnread() bool {
	unread, _ := unix.IoctlGetInt(s.FD, unix.SIOCINQ)
	return unread > 0
}

// writeMode says whether later bytes may share a TCP segment with those of a write.
type writeMode uintptr

const (
	mayCoalesce writeMode = 0
	endsSegment writeMode = unix.MSG_EOR
)

// write sends data, which is the provider's own memory.
func (s *socket) write(data []byte, mode writeMode) (int, syscall.Errno) {
	if s.out == nil {
		return sock.Send(s.FD, data, uintptr(mode))
	}
	n := s.out.Put(data)
	s.out.Publish()
	return n, 0
}

// writeBurst writes b, and copies to rest whatever the socket did not take. The mode applies only
// if b holds copies of all its bytes, and points into no region. It fails with EFAULT if a page
// that b points at is gone.
func (s *socket) writeBurst(b *memory.Burst, mode writeMode, rest *memory.Spool) syscall.Errno {
	if b.AllStaged() {
		n, errno := s.write(b.Staged, mode)
		rest.Add(b.Staged[n:])
		return errno
	}
	n, errno := s.writeVector(b.Vector())
	if errno == unix.EFAULT || !b.CopyRest(n, rest) {
		return unix.EFAULT
	}
	return errno
}

func (s *socket) writeVector(vector []unix.Iovec) (n int, errno syscall.Errno) {
	if s.out == nil {
		return sock.SendVector(s.FD, vector)
	}
	ok := sys.CatchFault(func() {
		for _, piece := range vector {
			copied := s.out.Put(unsafe.Slice(piece.Base, piece.Len))
			n += copied
			if copied < int(piece.Len) {
				return
			}
		}
	})
	s.out.Publish()
	if !ok {
		return n, unix.EFAULT
	}
	return n, 0
}

// sendRoom estimates how many bytes a write to TCP could take now. It is 0 if the kernel does not
// say.
func (s *socket) sendRoom() int {
	counters := sock.MemInfo(s.FD)
	free := int(counters[unix.SK_MEMINFO_SNDBUF]) - int(counters[unix.SK_MEMINFO_WMEM_QUEUED])
	// An eighth is left for the kernel's own overhead, which it charges to the same buffer.
	return free / 8 * 7
}

// maxSegment returns how many bytes one TCP segment can carry.
func (s *socket) maxSegment() (int, error) {
	return unix.GetsockoptInt(s.FD, unix.IPPROTO_TCP, unix.TCP_MAXSEG)
}
