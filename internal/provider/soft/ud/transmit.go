//go:build linux

package ud

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

const (
	// controlledQKey is the bit by which a request's qkey stands for the QP's own.
	controlledQKey = 1 << 31
	// retryInterval is the pause before a full socket is tried again.
	retryInterval = time.Millisecond
	// stalledRetries is how many retries in a row show that a socket is full of datagrams for
	// neighbours that do not answer address resolution. A network that is only busy would have
	// taken one by then.
	stalledRetries = 10
	// grownFor is how long a send buffer stays grown. It outlasts the kernel's search for a
	// neighbour.
	grownFor = 5 * time.Second
)

// transmit sends the queued requests, until a socket is full. A request with a bad key, address or
// length moves the QP to SQE, in which all sends are flushed.
func (q *QP) transmit() {
	if q.Sends.Len() == 0 || q.retryAlarm.Running() {
		return
	}
	bursts := &q.SendEngine().Bursts
	b := bursts.Get()
	defer bursts.Put(b)
	for q.Sends.Len() > 0 && !q.retryAlarm.Running() {
		if q.Attr.State == provider.StateSQE || q.Sends.At(0).Status != provider.StatusSuccess {
			q.Attr.State = provider.StateSQE
			q.FlushSends()
			return
		}
		q.sendBurst(b)
		b.Reset()
	}
}

// sendBurst sends the oldest requests with one system call, and completes those that left.
func (q *QP) sendBurst(b *memory.Burst) {
	count := q.stageBurst(b)
	if count == 0 {
		return
	}
	fd, errno := q.socketFor(q.Sends.At(0).Path)
	sent := 0
	if errno == 0 {
		sent, errno = sendMessages(fd, &b.Messages, count)
	}
	if sock.Transient(errno) {
		q.retryLater(fd)
		return
	}
	q.retries = 0
	if errno != 0 {
		q.dropOldestInline()
		q.RefuseSend(errno)
		return
	}
	for range sent {
		q.dropOldestInline()
		q.CompleteSend(provider.StatusSuccess)
	}
}

// dropOldestInline frees the bytes of the oldest request, if it is inline.
func (q *QP) dropOldestInline() {
	if w := q.Sends.At(0); w.IsInline() {
		q.Inline.Drop(int(w.Buffers.Size))
	}
}

// stageBurst copies into b the oldest requests that leave by one socket, and returns their number.
// It stops at a request with a bad key, address or length, and sets that request's Status.
func (q *QP) stageBurst(b *memory.Burst) (count int) {
	first := q.Sends.At(0).Path
	inline := q.Inline.Bytes()
	for ; count < min(q.Sends.Len(), sock.MaxMessages); count++ {
		w := q.Sends.At(count)
		if count > 0 && (q.groupSource(w.Path) != q.groupSource(first) || q.leavesLoopback(w.Path)) {
			break
		}
		w.Status = q.CheckBuffers(w, base.MTU)
		if w.Status != provider.StatusSuccess {
			break
		}
		w.Status = q.stage(b, count, w, inline)
		if w.Status != provider.StatusSuccess {
			break
		}
		if w.IsInline() {
			inline = inline[w.Buffers.Size:]
		}
	}
	return count
}

// stage makes w message i of b. If w is inline, its bytes are at the start of inline.
func (q *QP) stage(b *memory.Burst, i int, w *base.Send, inline []byte) provider.Status {
	path := w.Path
	h := datagram.Header{
		DestQP:       w.RemoteQP & base.QPNumberMask,
		SourceQP:     q.Number(),
		QKey:         w.RemoteKey,
		DestGID:      path.Attr.DestGID,
		TrafficClass: path.Attr.TrafficClass,
		HopLimit:     path.Attr.HopLimit,
	}
	if h.QKey&controlledQKey != 0 {
		h.QKey = q.Attr.QKey
	}
	if w.Opcode == provider.OpSendImmediate {
		h.HasImmediate = true
		h.Immediate = w.Immediate
	}
	start := len(b.Staged)
	b.Staged = h.Append(b.Staged)
	// A message has one buffer, so the payload must be copied behind its header.
	const mustCopy = true
	if w.IsInline() {
		b.Staged = append(b.Staged, inline[:w.Buffers.Size]...)
	} else if !b.Gather(&q.Domain.Memory, &w.Buffers, 0, int(w.Buffers.Size), memory.LocalRead, mustCopy, start) {
		return provider.StatusLocalProtection
	}
	b.Messages.SetBuffer(i, b.Staged[start:])

	// The low 16 bits of a QP's number are its port.
	to := netip.AddrPortFrom(path.Dest, uint16(w.RemoteQP))
	source := q.source(path)
	ipv6Socket := q.bound.Addr().Is6()
	if path.Dest.IsMulticast() {
		to = netip.AddrPortFrom(ipGroupFor(path.Dest, source), groupPort)
		ipv6Socket = to.Addr().Is6()
	}
	control := path.Control4
	if to.Addr().Is6() {
		control = path.Control6
	}
	b.Messages.SetDestination(i, to, ipv6Socket, source.Interface, control)
	return provider.StatusSuccess
}

// source returns the QP's own address if it has one, and otherwise the address handle's source
// address.
func (q *QP) source(path *base.AH) sock.LocalAddr {
	if q.local.Addr.IsValid() {
		return q.local
	}
	return path.Source
}

// groupSource returns the address from which datagrams to path's group leave. It is zero if path
// names no group.
func (q *QP) groupSource(path *base.AH) sock.LocalAddr {
	if !path.Dest.IsMulticast() {
		return sock.LocalAddr{}
	}
	return q.source(path)
}

// leavesLoopback reports whether the QP is bound to loopback and path leads elsewhere. The provider
// must refuse such a datagram itself, because IPv6 would let it out.
func (q *QP) leavesLoopback(path *base.AH) bool {
	return q.local.Addr.IsLoopback() && !path.Dest.IsLoopback() && !path.Dest.IsMulticast()
}

// socketFor returns the socket by which path's datagrams leave, or the reason why there is none.
func (q *QP) socketFor(path *base.AH) (int, unix.Errno) {
	switch {
	case q.leavesLoopback(path):
		return sock.None, unix.ENETUNREACH
	case !path.Dest.IsMulticast():
		return q.unicast.FD, 0
	}
	if err := q.ensurePublisher(q.source(path)); err != nil {
		return sock.None, sock.Errno(err)
	}
	return q.publisher, 0
}

// ensurePublisher makes q.publisher a socket that sends to groups from source.
func (q *QP) ensurePublisher(source sock.LocalAddr) error {
	if q.publisher != sock.None && q.publisherAddr == source {
		return nil
	}
	return q.namespace.Do(func() error {
		fd, err := openPublisherSocket(source)
		if err != nil {
			return err
		}
		if q.publisher != sock.None {
			sock.Close(q.publisher)
		}
		q.publisher = fd
		q.publisherAddr = source
		return nil
	})
}

// retryLater has a full socket tried again after a pause.
func (q *QP) retryLater(fd int) {
	q.retryAlarm.Set(retryInterval, &q.Mutex, q.Advance)
	q.retries++
	if q.retries >= stalledRetries && fd == q.unicast.FD {
		q.retries = 0
		q.growSendBuffer(fd)
	}
}

// growSendBuffer doubles a socket's send buffer for a while. Datagrams that wait in the kernel for
// a silent neighbour count against that buffer for seconds, and would hold up all the others. The
// buffer is not always large, because it would then flood a slow network.
func (q *QP) growSendBuffer(fd int) {
	// The kernel doubles the size that it is given, up to twice net.core.wmem_max.
	size := int(sock.MemInfo(fd)[unix.SK_MEMINFO_SNDBUF])
	sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	if !q.shrinkAlarm.Running() {
		q.shrinkAlarm.Set(grownFor, &q.Mutex, func() { sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size/2) })
	}
}
