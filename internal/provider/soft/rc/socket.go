//go:build linux

package rc

import (
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// socket moves a stream's bytes, and knows nothing of frames. None of its methods blocks. A read
// that returns no bytes and no error has met the end of the peer's bytes.
type socket struct {
	engine.Watch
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

func (s *socket) read(buffer []byte) (int, syscall.Errno) { return sock.Recv(s.FD, buffer, 0) }

// readPair fills first and then second. It fails with EFAULT if a page of first is gone.
func (s *socket) readPair(first, second []byte) (int, syscall.Errno) {
	vector := [...]unix.Iovec{sock.Iovec(first), sock.Iovec(second)}
	return sock.RecvVector(s.FD, vector[:])
}

// hasUnread reports whether bytes have arrived that have not been read.
func (s *socket) hasUnread() bool {
	unread, _ := unix.IoctlGetInt(s.FD, unix.SIOCINQ)
	return unread > 0
}

// writeMode says whether later bytes may share a TCP segment with those of a write.
type writeMode uintptr

const (
	mayCoalesce writeMode = 0
	endsSegment writeMode = unix.MSG_EOR
)

func (s *socket) write(data []byte, mode writeMode) (int, syscall.Errno) {
	return sock.Send(s.FD, data, uintptr(mode))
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
	n, errno := sock.SendVector(s.FD, b.Vector())
	if !b.CopyRest(n, rest) {
		return unix.EFAULT
	}
	return errno
}

// sendRoom estimates how many bytes a write could take now. It is 0 if the kernel does not say.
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
