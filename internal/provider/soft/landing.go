//go:build linux

package soft

import (
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

const (
	// largePayload is the size from which a read of its own costs less than a copy.
	largePayload = 40 << 10
	// lookAhead is how far a read among large frames goes past the present one. It takes in the next header, also behind a lead segment.
	lookAhead = 2 * leadSize
	// bulkPatience is how many small frames in a row end that way of reading.
	bulkPatience = 4
)

// landing is a large frame whose payload is read from the socket straight into
// its place. Each part that arrives is then taken as a segment of its own.
type landing struct {
	// header is that of the next part, except that Last is the frame's.
	header iwarp.Header
	// left is what remains of the payload, and trailer of what follows it.
	left, trailer int
}

// beginLanding takes the start of a frame, if all of its payload has a place. A CRC must be checked first.
func (s *stream) beginLanding(start []byte) bool {
	var segment iwarp.Segment
	if s.crc || s.held.len() > 0 {
		return false
	}
	missing, trailer := segment.ParseStart(start)
	if missing < largePayload {
		return false
	}
	region, _ := s.placeFor(segment.Header, len(segment.Payload)+missing)
	if region == nil {
		return false
	}
	region.giveBack()
	s.bulk, s.landing = bulkPatience, landing{segment.Header, len(segment.Payload) + missing, trailer}
	s.landed(segment.Payload)
	return true
}

// placeFor borrows the memory that the next size bytes of a message go to. It gives
// nil if that is in pieces, or if anything is wrong: the usual path then finds what.
func (s *stream) placeFor(h iwarp.Header, size int) (*mr, []byte) {
	q, domain := s.q, s.q.pd
	var into *buffers
	switch h.Opcode {
	case iwarp.OpWrite:
		mem, region, _ := s.expose(provider.SGE{Addr: h.Offset, Length: uint32(size), LKey: h.STag}, provider.AccessRemoteWrite)
		return region, mem
	case iwarp.OpReadResponse:
		if w := s.oldestQuestion(); w != nil && w.Opcode == provider.OpRead && h.Offset == s.responseOffset {
			into = &w.buffers
		}
	case iwarp.OpSend, iwarp.OpSendSolicited:
		// A mere header does not get to take a receive.
		if q.receiving {
			into = &q.current.buffers
		}
		if q.srq != nil {
			domain = q.srq.pd
		}
	default:
	}
	if into == nil || h.Offset+uint64(size) > into.size {
		return nil, nil
	}
	piece := into.piece(h.Offset, size)
	if int(piece.Length) < size {
		return nil, nil
	}
	mem, region, _ := domain.borrow(piece, provider.AccessLocalWrite)
	return region, mem
}

// land reads the rest of the landing frame and a little more, and returns how many bytes came of those asked for.
func (s *stream) land(scratch []byte) (n, asked int, errno syscall.Errno) {
	l := &s.landing
	payload, behind := scratch[:l.left], scratch[l.left:][:l.trailer+lookAhead]
	errno = unix.EFAULT
	if region, place := s.placeFor(l.header, l.left); region != nil {
		vector := [...]unix.Iovec{iovec(place), iovec(behind)}
		if n, errno = rawRecvVector(s.sock.fd, vector[:]); errno != unix.EFAULT {
			payload = place
		}
		region.giveBack()
	}
	asked = len(payload) + len(behind)
	if errno == unix.EFAULT {
		// The place has gone, which the copy will report.
		n, errno = rawRecv(s.sock.fd, scratch[:asked], 0)
	}
	if n > 0 {
		s.landed(payload[:min(n, len(payload))])
	}
	if n > len(payload) && s.open() {
		s.consume(behind[:n-len(payload)])
	}
	return n, asked, errno
}

func (s *stream) landed(part []byte) {
	l := &s.landing
	segment := iwarp.Segment{Header: l.header, Payload: part}
	l.left, l.header.Offset = l.left-len(part), l.header.Offset+uint64(len(part))
	segment.Last = segment.Last && l.left == 0
	err := s.arrivals.Check(&segment)
	if err == nil {
		err = s.admit(&segment, nil)
	}
	if err != nil {
		s.violated(err, nil)
	}
}
