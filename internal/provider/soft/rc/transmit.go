//go:build linux

package rc

import (
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

const (
	// usualWrite is the size at which a write stops growing, which bounds how much a full socket
	// leaves to be copied. But each write ends in a short TCP segment and wakes the peer, so a
	// write that the socket has room for may grow to maxTransmit.
	usualWrite = memory.BurstSize
	// maxTransmit bounds the work of one call to transmit. The socket is then watched for room,
	// which brings the next call.
	maxTransmit = 1 << 20

	// ringPayload is the most payload in a frame that goes through a ring. The peer can start to
	// copy a write only when it is whole, so a write to a ring stops growing at that size too.
	ringPayload = 32 << 10
	// ringWrite is the most that such a write can come to.
	ringWrite = 2*ringPayload + 1<<10
)

// transmitter is the sending half of a stream.
type transmitter struct {
	outgoing iwarp.Sequence
	// segmentSize is the most payload that one frame carries.
	segmentSize int
	// unsent holds the bytes that were framed and did not fit in the socket.
	unsent memory.Spool
	// blocked means that nothing is written until the socket is reported writable. Either the
	// socket is full, or transmit has used up maxTransmit and gives way to other sockets.
	blocked bool
	// sendsDelayed means that nothing is written yet, because Terms.SendDelay has not run out.
	sendsDelayed bool
	// rtrDue means that the empty WRITE of Terms.SendRTR is to be framed before the next message.
	rtrDue bool
	// writeFailed means that the socket will never take more.
	writeFailed bool
	// abandoned means that the peer has left, and that abandonSends ends requests without sending
	// them. flushing means that it has flushed a READ or an atomic, and so must flush all later
	// requests too.
	abandoned, flushing bool

	// framed counts the requests at the front of the send queue that are wholly encoded, and
	// written counts the framed requests that the socket has wholly taken.
	framed, written int
	// outstanding counts the framed READs and atomics that await a response.
	outstanding int
	// responses holds what this side owes the peer for its READs and atomics.
	responses fifo.Queue[response]
	// blockLists holds the lists of those responses that are for READs of blocks, in their order.
	blockLists memory.Spool
	// regionLost means that a region went away while the present message was being framed.
	regionLost bool
	// pageFaulted means that a region's pages went away in the middle of writing a frame.
	pageFaulted bool

	// offset is how much of the present message is framed. Messages never interleave.
	offset uint64
	// responding means that the present or latest message is a response, and not a request.
	responding bool
}

// transmit frames requests and responses, and writes them until the socket is full or maxTransmit
// bytes have gone.
func (s *stream) transmit() {
	if s.blocked || s.sendsDelayed {
		return
	}
	if s.unsent.Len() > 0 {
		s.writeUnsent()
	}
	if s.unsent.Len() == 0 && s.pairing.due != nil {
		// If the peer has exited, any byte makes its kernel reset the connection, and drop what it
		// has not delivered yet. A step must not be the only cause of that.
		if !s.hasWork() && s.isBehindTCP() {
			return
		}
		s.writeRingStep()
	}
	if s.unsent.Len() > 0 {
		return
	}
	if s.pairing.switchUnsent {
		s.switchWrites()
	}
	if !s.hasWork() {
		return
	}
	bursts := &s.qp.SendEngine().Bursts
	b := bursts.Get()
	defer bursts.Put(b)

	// siw miscounts a CRC that TCP has split, so any peer that does not run this provider gets each
	// frame in a TCP segment of its own.
	framePerSegment := s.terms.CRC && !s.terms.SoftPeer
	mode := mayCoalesce
	if framePerSegment {
		mode = endsSegment
	}
	budget := maxTransmit
	for s.hasWork() && !s.blocked && !s.writeFailed {
		ringIsFull := s.socket.out != nil && s.socket.out.Room(ringWrite) < ringWrite
		if budget <= 0 || ringIsFull {
			s.blocked = true
			return
		}
		s.frameNext(b)
		switch {
		case s.socket.out != nil:
			s.fill(b, ringPayload)
		case !framePerSegment:
			more := s.fill(b, usualWrite)
			if more {
				s.fill(b, min(s.socket.sendRoom(), budget))
			}
		}
		if b.Size() > 0 {
			budget -= b.Size()
			s.pairing.traffic.count(b.Size())
			s.noteWrite(s.socket.writeBurst(b, mode, &s.unsent))
		}
		b.Reset()
	}
}

// fill adds frames until b has limit bytes, and reports whether there is more to frame.
func (s *stream) fill(b *memory.Burst, limit int) (more bool) {
	for s.hasWork() {
		if !b.HasRoom(limit) {
			return true
		}
		s.frameNext(b)
	}
	return false
}

// writeRingStep sends the pairing's next step, which may come between any two frames.
func (s *stream) writeRingStep() {
	header := iwarp.Header{Opcode: iwarp.OpRingStep, Last: true}
	s.outgoing.Number(&header)
	s.unsent.Add(iwarp.AppendFrame(nil, header, s.pairing.due.Append(nil), s.terms.CRC))
	s.pairing.due = nil
	s.writeUnsent()
}

func (s *stream) writeUnsent() {
	n, errno := s.socket.write(s.unsent.Bytes(), endsSegment)
	s.unsent.Drop(n)
	s.noteWrite(errno)
}

// noteWrite records the outcome of a write. A failure does not stop the reading, because the peer
// may have said why before it left.
func (s *stream) noteWrite(errno syscall.Errno) {
	switch {
	case errno == syscall.EFAULT:
		s.writeFailed = true
		s.pageFaulted = true
	case errno != 0 && !sock.Transient(errno):
		s.writeFailed = true
		if errno != syscall.EPIPE {
			s.noteSocketError(errno)
		}
	case s.unsent.Len() > 0:
		s.blocked = true
	default:
		s.written = s.framed
	}
}

// hasWork reports whether there is anything that can be framed now.
func (s *stream) hasWork() bool {
	return !s.regionLost && (s.rtrDue || s.responses.Len() > 0 || s.canFrameRequest())
}

// canFrameRequest reports whether the send queue has a request that may be framed now.
func (s *stream) canFrameRequest() bool {
	if s.framed == s.qp.Sends.Len() {
		return false
	}
	w := s.qp.Sends.At(s.framed)
	if w.Status != provider.StatusSuccess {
		return false
	}
	if w.Flags&provider.SendFence != 0 && s.outstanding > 0 {
		return false
	}
	return !w.Opcode.AwaitsAnswer() || s.outstanding < int(s.terms.ORD)
}

// completeWritten completes the requests that the socket has taken, up to the first that still
// awaits its response.
func (s *stream) completeWritten() {
	for s.written > 0 && !s.qp.Sends.At(0).AwaitsResponse() {
		s.qp.CompleteSend(provider.StatusSuccess)
		s.written--
		s.framed--
	}
}
