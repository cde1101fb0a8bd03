//go:build linux

package soft

import (
	"errors"
	"math"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

const (
	// bytesPerTurn bounds one call's work. The socket is then watched for room, which brings the next turn.
	bytesPerTurn = longBurst
	// sinkSTag stands for every READ's destination, so that no real key or address leaves the process.
	sinkSTag = 1
	// A write that starts with a large payload sends a short segment first. With
	// one header alone, the kernel would copy a page-aligned payload to 20 bytes
	// past a page's start, a distance at which AMD's string copy is many times slower.
	splitLimit, leadSize = 4096, 128
)

var errBadRequest = errors.New("a request had a bad local key, address or length")

// response is owed to the peer for a READ or an atomic.
type response struct {
	read     iwarp.ReadRequest
	atomic   iwarp.AtomicResponse
	isAtomic bool
}

// transmitter is the sending half of a stream.
type transmitter struct {
	numbers     iwarp.Sequence
	segmentSize int
	// unsent is what was framed and did not fit in the socket.
	unsent spool
	// blocked waits for room in the socket, and broken says that writing has failed.
	blocked, broken bool
	// abandoned says that requests no longer reach the peer, and unanswerable that one has failed for it.
	abandoned, unanswerable bool

	// From the front of the send queue, framed requests are wholly encoded, and written ones wholly in TCP.
	framed, written int
	// outstanding counts the framed READs and atomics that await a response.
	outstanding int
	responses   fifo.Queue[response]
	// torn says that a region went away under the present message.
	torn bool
	// faulted says that its pages did, in the middle of a frame.
	faulted bool

	// offset is how much of the present message is framed. Messages never interleave.
	offset     uint64
	responding bool
}

// transmit writes as much as the socket and the turn allow.
func (s *stream) transmit() {
	if s.blocked || s.silence > 0 || !s.writeUnsent() || !s.hasWork() {
		return
	}
	bursts := &s.q.sendCQ.engine.bursts
	b := bursts.get()
	defer bursts.put(b)
	// siw miscounts a CRC that TCP has split, so it gets each frame in a segment of its own.
	aligned, flags := s.crc && !s.soft, uintptr(0)
	if aligned {
		flags = unix.MSG_EOR
	}
	for budget := bytesPerTurn; s.hasWork() && !s.blocked && !s.broken; b.reset() {
		if budget <= 0 {
			s.blocked = true
			return
		}
		if s.frame(b); !aligned && s.fill(b, burstSize) {
			s.fill(b, min(sendRoom(s.sock.fd), budget))
		}
		if b.size() > 0 {
			budget -= b.size()
			s.wrote(b.write(s.sock.fd, flags, &s.unsent))
		}
	}
}

// fill adds frames until b has limit bytes, and reports whether any are left.
func (s *stream) fill(b *burst, limit int) (more bool) {
	for more = s.hasWork(); more && b.takesMore(limit); more = s.hasWork() {
		s.frame(b)
	}
	return more
}

func (s *stream) writeUnsent() bool {
	if s.unsent.len() > 0 {
		n, errno := rawSend(s.sock.fd, s.unsent.bytes(), unix.MSG_EOR)
		s.unsent.drop(n)
		s.wrote(errno)
	}
	return s.unsent.len() == 0
}

// wrote takes a write's outcome. After a failure the reader goes on, since the peer's last words may be unread.
func (s *stream) wrote(errno syscall.Errno) {
	switch {
	case errno == unix.EFAULT:
		s.broken, s.faulted = true, true
	case errno != 0 && !transient(errno):
		s.broken = true
		if errno != unix.EPIPE {
			s.failed(errno)
		}
	case s.unsent.len() > 0:
		s.blocked = true
	default:
		s.written = s.framed
	}
}

func (s *stream) hasWork() bool {
	return !s.torn && (s.sendRTR || s.responses.Len() > 0 || s.canRequest())
}

func (s *stream) canRequest() bool {
	if s.framed == s.q.sends.Len() {
		return false
	}
	w := s.q.sends.At(s.framed)
	return w.status == provider.StatusSuccess &&
		(w.Flags&provider.SendFence == 0 || s.outstanding == 0) &&
		(!w.Opcode.AwaitsAnswer() || s.outstanding < int(s.ord))
}

// frame adds the next segment to b. Requests and responses take turns.
func (s *stream) frame(b *burst) {
	if s.offset == 0 {
		if s.sendRTR {
			s.sendRTR = false
			s.frameBody(b, iwarp.Header{Opcode: iwarp.OpWrite, STag: sinkSTag}, nil)
			return
		}
		s.responding = s.responses.Len() > 0 && (!s.responding || !s.canRequest())
	}
	if s.responding {
		s.frameResponse(b)
	} else {
		s.frameRequest(b, s.q.sends.At(s.framed))
	}
}

// frameBody adds a message of one small segment.
func (s *stream) frameBody(b *burst, h iwarp.Header, body []byte) {
	h.Last = true
	s.numbers.Number(&h)
	b.staged = iwarp.AppendFrame(b.staged, h, body, s.crc)
}

// frameData adds the next segment of a message whose payload is l, or inline
// if that is not nil. It reports whether the message is whole, and whether its memory was there.
func (s *stream) frameData(b *burst, h iwarp.Header, l *buffers, inline []byte, need provider.Access) (whole, ok bool) {
	size, start := int(min(l.size-s.offset, uint64(s.segmentSize))), len(b.staged)
	if b.size() == 0 && size > splitLimit && s.soft {
		size = leadSize
	}
	h.Offset += s.offset
	h.Last = s.offset+uint64(size) == l.size
	s.numbers.Number(&h)
	b.staged = h.Append(b.staged, size)
	// A CRC must cover a copy: the peer may READ memory that is changing.
	if inline != nil {
		b.staged = append(b.staged, inline[s.offset:][:size]...)
	} else if !b.gather(s.q.pd, l, s.offset, size, need, s.crc, start) {
		return false, false
	}
	b.staged = iwarp.AppendTrailer(b.staged, start, s.crc)
	if s.offset += uint64(size); h.Last {
		s.offset = 0
	}
	return h.Last, true
}

func (s *stream) frameResponse(b *burst) {
	r := s.responses.At(0)
	if r.isAtomic {
		var body [iwarp.MaxBodySize]byte
		s.frameBody(b, iwarp.Header{Opcode: iwarp.OpAtomicResponse}, r.atomic.Append(body[:0]))
		s.responses.Drop()
		return
	}
	var source buffers
	source.add(provider.SGE{Addr: r.read.SourceOffset, Length: r.read.Size, LKey: r.read.SourceSTag})
	h := iwarp.Header{Opcode: iwarp.OpReadResponse, STag: r.read.SinkSTag, Offset: r.read.SinkOffset}
	whole, ok := s.frameData(b, h, &source, nil, provider.AccessRemoteRead)
	if s.torn = !ok; whole {
		s.responses.Drop()
	}
}

func (s *stream) frameRequest(b *burst, w *send) {
	if s.offset == 0 {
		if w.status = s.q.vet(w, maxMessageSize); w.status != provider.StatusSuccess {
			return
		}
	}
	if w.Opcode.AwaitsAnswer() {
		s.frameQuestion(b, w)
		s.outstanding++
		s.framed++
		return
	}
	h, immediate := iwarp.Header{Opcode: iwarp.OpSend}, iwarp.Header{Opcode: iwarp.OpImmediate}
	if w.Flags&provider.SendSolicited != 0 {
		h.Opcode, immediate.Opcode = iwarp.OpSendSolicited, iwarp.OpImmediateSolicited
	}
	if w.Opcode == provider.OpSendInvalidate {
		// Each form of Send is followed in the numbering by its form with invalidate.
		h.Opcode, h.STag = h.Opcode+1, w.RemoteKey
	}
	var body [iwarp.MaxBodySize]byte
	if w.Opcode == provider.OpWrite || w.Opcode == provider.OpWriteImmediate {
		h = iwarp.Header{Opcode: iwarp.OpWrite, STag: w.RemoteKey, Offset: w.RemoteAddr}
	} else if w.Opcode == provider.OpSendImmediate && s.offset == 0 {
		s.frameBody(b, immediate, iwarp.Immediate{Value: w.Immediate, ForNextSend: true}.Append(body[:0]))
	}
	var inline []byte
	if w.inline() {
		inline = s.q.inline.bytes()
	}
	whole, ok := s.frameData(b, h, &w.buffers, inline, 0)
	if !ok {
		w.status, s.torn = provider.StatusLocalProtection, true
	}
	if !whole {
		return
	}
	if w.inline() {
		s.q.inline.drop(int(w.size))
	}
	if w.Opcode == provider.OpWriteImmediate {
		s.frameBody(b, immediate, iwarp.Immediate{Value: w.Immediate}.Append(body[:0]))
	}
	s.framed++
}

// frameQuestion adds a READ's or an atomic's request.
func (s *stream) frameQuestion(b *burst, w *send) {
	var body [iwarp.MaxBodySize]byte
	if w.Opcode == provider.OpRead {
		r := iwarp.ReadRequest{SinkSTag: sinkSTag, Size: uint32(w.size), SourceSTag: w.RemoteKey, SourceOffset: w.RemoteAddr}
		s.frameBody(b, iwarp.Header{Opcode: iwarp.OpReadRequest}, r.Append(body[:0]))
		return
	}
	r := iwarp.AtomicRequest{
		Op: iwarp.FetchAdd, ID: s.answers + uint32(s.outstanding), STag: w.RemoteKey, Offset: w.RemoteAddr,
		Data: w.CompareAdd, CompareMask: math.MaxUint64,
	}
	if w.Opcode == provider.OpCompareSwap {
		r.Op, r.Data, r.DataMask, r.Compare = iwarp.CompareSwap, w.Swap, math.MaxUint64, w.CompareAdd
	}
	s.frameBody(b, iwarp.Header{Opcode: iwarp.OpAtomicRequest}, r.Append(body[:0]))
}

// retire completes what is done, and ends the connection for a request or a response that cannot be sent.
func (s *stream) retire() {
	s.completeWritten()
	q := s.q
	switch {
	case s.faulted:
		q.raise(provider.AsyncQPFatal)
		q.fail(errMemoryGone)
	case s.torn && s.responding:
		s.violated(iwarp.FaultSTag, nil)
	case s.torn || q.sends.Len() > 0 && q.sends.At(0).status != provider.StatusSuccess:
		s.terminate(iwarp.FaultLocal, nil)
		q.fail(errBadRequest)
	}
}

func (s *stream) completeWritten() {
	for s.written > 0 && !s.q.sends.At(0).awaitsResponse() {
		s.q.completeSend(provider.StatusSuccess)
		s.written--
		s.framed--
	}
}

// abandonSends keeps the send queue moving while the messages of a peer that
// has left wait for receives, so that an owner that answers each one still
// gets them all. SENDs and WRITEs fare as if TCP had taken them just before
// the peer left. A READ or an atomic is flushed, with all that follows it.
func (s *stream) abandonSends() {
	for q := s.q; q.sends.Len() > 0; {
		if s.unanswerable = s.unanswerable || q.sends.At(0).awaitsResponse(); s.unanswerable {
			q.completeSend(provider.StatusFlushed)
		} else {
			q.completeSend(provider.StatusSuccess)
		}
	}
	s.q.inline.clear()
	s.abandoned, s.framed, s.written, s.responseOffset = true, 0, 0, 0
}
