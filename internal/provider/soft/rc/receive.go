//go:build linux

package rc

import (
	"errors"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// A message that finds no receive is held: its frames are kept until one is posted. A stream that
// holds any frames stops reading once it holds maxHeldPerStream bytes, or all the streams together
// hold maxHeldPerDevice. TCP then slows the sender.
const (
	maxHeldPerStream = 1 << 20
	maxHeldPerDevice = 256 << 20
)

// errNoReceive means that a segment cannot be executed until a receive is posted.
var errNoReceive = errors.New("no receive is posted")

// receiver is the receiving half of a stream.
type receiver struct {
	incoming iwarp.Sequence
	// partial holds the start of a frame whose end has not arrived.
	partial memory.Spool
	direct  directRead
	// shortReads is set to smallFrameRun by each large frame, and lowered by each small one. While
	// it is above zero, reads stop soon after the present frame, so that the next payload can be
	// read straight into its place (receive_direct.go).
	shortReads int
	// held holds a message that found no receive, and all the peer's later requests, which must
	// keep their order. Responses to this side's requests are never held.
	held memory.Spool
	// progress counts the segments that carried data or ended a message, so that watchForStall can
	// tell a slow peer from one that has stopped.
	progress uint32
	// awaitsRTR is set until the first frame arrives, if Terms.SkipRTR says to skip that frame.
	awaitsRTR bool
	// peerEnded means that the peer will send no more. endCause is nil if it closed in good order.
	peerEnded bool
	endCause  error

	// writeSize is the size so far of the peer's latest WRITE, for immediate data that may follow
	// it.
	writeSize uint32
	midWrite  bool
	// immediate belongs to the peer's next SEND, if hasImmediate is set.
	immediate    uint32
	hasImmediate bool

	// answered counts this side's READs and atomics that have got their whole response.
	answered uint32
	// responseOffset counts the bytes of the present response.
	responseOffset uint64
}

// midFrame reports whether a frame has begun to arrive and has not ended.
func (s *stream) midFrame() bool { return s.partial.Len() > 0 || s.direct.payloadLeft > 0 }

// midMessage reports whether a frame or a message has begun to arrive and has not ended.
func (s *stream) midMessage() bool {
	return s.midFrame() || s.incoming.MidMessage() || s.responseOffset > 0
}

// isBehindTCP reports whether the peer has given TCP bytes that this side has not read.
func (s *stream) isBehindTCP() bool {
	return s.socket.in == nil && s.midFrame() || s.socket.tcpHasUnread()
}

// read takes up to a scratch buffer's worth of bytes from the socket, acts on them, and returns how
// many it took. Unless frames are large, that takes one system call.
func (s *stream) read(scratch []byte) (total int) {
	budget := len(scratch) - s.partial.Len()
	for total < budget && s.open() {
		var n, asked int
		var errno syscall.Errno
		if s.direct.payloadLeft > 0 {
			n, asked, errno = s.readDirect(scratch)
		} else {
			n, asked, errno = s.readFrames(scratch, budget-total)
		}
		if n == 0 && !sock.Transient(errno) {
			s.notePeerEnded(errno)
		}
		total += n
		if n < asked {
			break
		}
	}
	if total > 0 {
		s.pairing.traffic.count(total)
	}
	return total
}

// readFrames reads up to limit bytes into scratch, behind the partial frame, and acts on them. It
// returns how many bytes it got, and how many it asked for.
func (s *stream) readFrames(scratch []byte, limit int) (n, asked int, errno syscall.Errno) {
	kept := s.partial.Len()
	asked = min(limit, len(scratch)-kept)
	if s.socket.in != nil {
		asked = min(asked, ringRead)
	}
	if s.shortReads > 0 {
		restOfFrame := max(iwarp.FrameSize(s.partial.Bytes())-kept, 0)
		asked = min(asked, restOfFrame+lookAhead)
	}
	n, errno = s.socket.read(scratch[kept:][:asked])
	if n > 0 {
		copy(scratch, s.partial.Bytes())
		s.partial.Clear()
		s.consume(scratch[:kept+n])
	}
	return n, asked, errno
}

// consume acts on each whole frame in data, and keeps what is left over.
func (s *stream) consume(data []byte) {
	// The data may start with the trailer of a frame that was read directly.
	skipped := min(s.direct.trailerLeft, len(data))
	data = data[skipped:]
	s.direct.trailerLeft -= skipped

	var segment iwarp.Segment
	for frame := iwarp.NextFrame(data); frame != nil; frame = iwarp.NextFrame(data) {
		data = data[len(frame):]
		s.noteFrameSize(len(frame))
		err := segment.Parse(frame, s.terms.CRC)
		if err == nil {
			err = s.incoming.Check(&segment)
		}
		if err == nil {
			err = s.handleSegment(&segment, frame)
		}
		if err == nil && len(data) > 0 && segment.IsRingSwitch() {
			// The next byte is in the ring, and the peer may not leave that before it is read.
			err = iwarp.FaultMalformed
		}
		if err != nil {
			s.abortForFrame(err, frame)
		}
		if !s.open() {
			return
		}
	}
	if !s.beginDirect(data) {
		s.partial.Add(data)
	}
}

// handleSegment acts on a segment that is in sequence, or holds its frame until there is a receive.
func (s *stream) handleSegment(segment *iwarp.Segment, frame []byte) error {
	if segment.Last || len(segment.Payload) > 0 {
		s.progress++
	}
	// The peer has spoken, so this side need neither delay its sends nor repeat its empty WRITE.
	s.openingAlarm.Stop()
	s.sendsDelayed = false
	if s.awaitsRTR {
		s.awaitsRTR = false
		if segment.Opcode == iwarp.OpSend && segment.Last && len(segment.Payload) == 0 {
			return nil
		}
	}
	switch segment.Opcode {
	case iwarp.OpTerminate:
		s.handleTerminate(segment.Terminate())
		return nil
	case iwarp.OpReadResponse, iwarp.OpAtomicResponse:
		return s.placeResponse(segment)
	case iwarp.OpRingStep:
		return s.handleRingStep(segment.RingStep())
	}
	if s.held.Len() == 0 {
		if err := s.execute(segment); !errors.Is(err, errNoReceive) {
			return err
		}
		if s.terms.RNRRetries == 0 {
			return iwarp.FaultNoBuffer
		}
		s.startRNRAlarm()
	}
	s.held.Add(frame)
	s.qp.service.HeldBytes.Add(int64(len(frame)))
	return nil
}

// holdsEnough reports whether the stream must stop reading until receives are posted.
func (s *stream) holdsEnough() bool {
	held := s.held.Len()
	return held >= maxHeldPerStream || (held > 0 && s.qp.service.HeldBytes.Load() >= maxHeldPerDevice)
}

// startRNRAlarm lets the oldest held message wait for as long as its RNR retries would take.
func (s *stream) startRNRAlarm() {
	if s.terms.RNRRetries >= UnlimitedRetries {
		return
	}
	limit := time.Duration(s.terms.RNRRetries) * s.qp.service.Timeouts.RNR
	s.rnrAlarm.Set(limit, &s.qp.Mutex, func() { s.abort(iwarp.FaultNoBuffer) })
}

// replayHeld executes held frames for as long as there are receives.
func (s *stream) replayHeld() {
	var segment iwarp.Segment
	progressed := false
	for s.held.Len() > 0 {
		frame := iwarp.NextFrame(s.held.Bytes())
		// Any CRC was checked when the frame arrived.
		const checkCRC = false
		err := segment.Parse(frame, checkCRC)
		if err == nil {
			err = s.execute(&segment)
		}
		if errors.Is(err, errNoReceive) {
			if progressed {
				// Another message is now the oldest, and its wait starts afresh.
				s.startRNRAlarm()
			}
			return
		}
		if err != nil {
			s.abortForFrame(err, frame)
			return
		}
		progressed = true
		s.rnrAlarm.Stop()
		s.progress++
		s.held.Drop(len(frame))
		s.qp.service.HeldBytes.Add(-int64(len(frame)))
	}
}
