//go:build linux

package rc

import (
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

const (
	// largePayload is the size from which a separate system call for a payload costs less than
	// copying it.
	largePayload = 40 << 10
	// largeRingPayload is that size for a ring, from which a read is only a copy. ringRead bounds
	// the reads that go through scratch, and so how much of a first large frame is copied twice.
	largeRingPayload = 1 << 10
	ringRead         = 4 << 10
	// lookAhead is how far a read among large frames goes past the present frame. That is enough to
	// reach the next large frame's header, even behind a segment of leadSize.
	lookAhead = 2 * leadSize
	// smallFrameRun is how many small frames in a row bring back reads of full size.
	smallFrameRun = 4
)

// directRead is a large frame whose payload is being read from the socket straight into its place,
// with no copy. Each part that arrives is handled as a segment of its own.
type directRead struct {
	// header is the frame's header, with its Offset moved on to the next part.
	header iwarp.Header
	// payloadLeft and trailerLeft count the bytes of the frame that have yet to be read.
	payloadLeft, trailerLeft int
}

// directFrom returns the least payload that is worth a direct read.
func (s *stream) directFrom() int {
	if s.socket.in != nil {
		return largeRingPayload
	}
	return largePayload
}

// noteFrameSize keeps track of whether large frames are arriving.
func (s *stream) noteFrameSize(size int) {
	if size > s.directFrom() && !s.terms.CRC {
		s.shortReads = smallFrameRun
	} else {
		s.shortReads = max(s.shortReads-1, 0)
	}
}

// beginDirect starts a direct read of the frame that begins with start, and reports whether it did.
// Much of the payload must be missing, and all of it must have one place to go. A frame with a CRC
// never qualifies, because it must be checked before any of it is placed.
func (s *stream) beginDirect(start []byte) bool {
	if len(start) == 0 || s.terms.CRC || s.held.Len() > 0 {
		return false
	}
	var segment iwarp.Segment
	missing, trailer := segment.ParseStart(start)
	if missing < s.directFrom() {
		return false
	}
	isSend := segment.Opcode == iwarp.OpSend || segment.Opcode == iwarp.OpSendSolicited
	// A header alone may not take a receive, but the start of a payload may.
	if isSend && len(segment.Payload) > 0 && !s.qp.TakeReceive() {
		return false
	}
	size := len(segment.Payload) + missing
	_, region := s.borrowPlace(segment.Header, size)
	if region == nil {
		return false
	}
	// That was only a check. readDirect borrows the memory again for each read.
	region.Return()
	s.shortReads = smallFrameRun
	s.direct = directRead{header: segment.Header, payloadLeft: size, trailerLeft: trailer}
	s.handleDirectPart(segment.Payload)
	return true
}

// borrowPlace returns the memory to which the size bytes behind h belong, and its region, which
// stays registered until the caller calls Return. It returns nil if the memory spans several
// buffers, or if anything is wrong. The payload then goes through scratch, and the attempt to copy
// it reports any fault.
func (s *stream) borrowPlace(h iwarp.Header, size int) ([]byte, *memory.Region) {
	domain := &s.qp.Domain.Memory
	var buffers *memory.Buffers
	switch h.Opcode {
	case iwarp.OpWrite:
		target := provider.SGE{Addr: h.Offset, Length: uint32(size), LKey: h.STag}
		mem, region, _ := s.borrowForPeer(target, provider.AccessRemoteWrite)
		return mem, region
	case iwarp.OpReadResponse:
		w := s.oldestUnanswered()
		if w != nil && w.Opcode == provider.OpRead && h.Offset == s.responseOffset {
			buffers = &w.Buffers
		}
	case iwarp.OpSend, iwarp.OpSendSolicited:
		buffers = s.qp.CurrentReceive()
		domain = s.qp.ReceiveDomain()
	}
	if buffers == nil || h.Offset+uint64(size) > buffers.Size {
		return nil, nil
	}
	piece := buffers.Piece(h.Offset, size)
	if int(piece.Length) < size {
		return nil, nil
	}
	mem, region, _ := domain.Borrow(piece, provider.AccessLocalWrite)
	return mem, region
}

// readDirect reads the rest of the frame's payload into its place, and a little of what follows
// into scratch. It returns how many bytes it got, and how many it asked for.
func (s *stream) readDirect(scratch []byte) (n, asked int, errno syscall.Errno) {
	d := &s.direct
	following := scratch[d.payloadLeft:][:d.trailerLeft+lookAhead]
	asked = d.payloadLeft + len(following)

	payload, region := s.borrowPlace(d.header, d.payloadLeft)
	if region != nil {
		n, errno = s.socket.readPair(payload, following)
		region.Return()
	}
	if region == nil || errno == syscall.EFAULT {
		// The place has gone. The bytes go to scratch, and the attempt to copy them reports the
		// fault.
		payload = scratch[:d.payloadLeft]
		n, errno = s.socket.read(scratch[:asked])
	}
	if n > 0 {
		s.handleDirectPart(payload[:min(n, len(payload))])
	}
	if n > len(payload) && s.open() {
		s.consume(following[:n-len(payload)])
	}
	return n, asked, errno
}

// handleDirectPart handles the next part of the frame's payload as if it were a segment.
func (s *stream) handleDirectPart(part []byte) {
	d := &s.direct
	segment := iwarp.Segment{Header: d.header, Payload: part}
	d.payloadLeft -= len(part)
	d.header.Offset += uint64(len(part))
	segment.Last = segment.Last && d.payloadLeft == 0
	err := s.incoming.Check(&segment)
	if err == nil {
		// There is no frame to pass. handleSegment would need one only to hold the segment, and a
		// direct read starts only when its memory is ready and nothing is held.
		err = s.handleSegment(&segment, nil)
	}
	if err != nil {
		s.abort(err)
	}
}
