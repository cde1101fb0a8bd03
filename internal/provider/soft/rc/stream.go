//go:build linux

package rc

import (
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// stream is an RC QP's connection.
type stream struct {
	qp     *QP
	owner  Owner
	socket socket
	terms  Terms
	transmitter
	receiver
	pairing pairing
	// openingAlarm times Terms.SendDelay, or the repeats of the empty WRITE that Terms.SendRTR asks
	// for.
	openingAlarm engine.Alarm
	// stallAlarm runs while a message is unfinished, and rnrAlarm while one waits for a receive.
	stallAlarm, rnrAlarm engine.Alarm
}

// open reports whether the stream has not been closed. Any call that can fail the QP may close it.
func (s *stream) open() bool { return s.qp.stream == s }

// Ready reads what has arrived, and then advances the QP. The engine calls it.
func (s *stream) Ready(events sys.Readiness, e *engine.Engine) {
	s.qp.Mutex.Lock()
	defer s.qp.Mutex.Unlock()
	if !s.open() {
		return
	}
	if s.socket.usesRings() {
		s.socket.checkTCP()
	}
	// An error or a hang-up counts as both writable and readable, so that the next write or read
	// finds out what has happened.
	writable := events&^sys.Readable != 0
	readable := events&^sys.Writable != 0
	if writable {
		s.blocked = false
	}
	if readable && s.reading() {
		e.CountRead(s.read(e.Scratch()))
	}
	s.qp.Advance()
}

// advance delivers the messages that were held for want of a receive, sends what it can, completes
// what is done, and then decides what the socket is to be watched for.
func (s *stream) advance() {
	s.replayHeld()
	if !s.open() {
		return
	}
	if s.canWrite() {
		s.advancePairing()
		s.transmit()
	}
	s.completeWritten()
	s.endIfSendFailed()
	if !s.open() {
		return
	}
	holding := s.held.Len() > 0
	if s.peerEnded && !holding {
		// The cause is nil if the peer closed in good order. The QP is flushed either way.
		s.qp.Fail(s.endCause)
		return
	}
	if holding && !s.canWrite() {
		s.abandonSends()
	}
	if err := s.socket.Want(s.interest()); err != nil {
		s.qp.Fail(err)
		return
	}
	if s.awaitsRestOfMessage() && !s.stallAlarm.Running() {
		s.watchForStall()
	}
	if server := s.pairing.server; server != nil {
		server.askForDoorbell()
		if server.rings.Corrupt() {
			s.abort(errCorruptRings)
		}
	}
}

// canWrite reports whether bytes can still reach the peer.
func (s *stream) canWrite() bool { return !s.peerEnded && !s.writeFailed }

// reading reports whether the stream is taking bytes from the socket.
func (s *stream) reading() bool { return s.socket.Interest()&sys.Readable != 0 }

// interest returns what the socket should be watched for.
func (s *stream) interest() (interest sys.Readiness) {
	if !s.peerEnded && !s.holdsEnough() {
		interest = sys.Readable
	}
	switch {
	case s.socket.out != nil:
		// A stream that is not reading must still learn that nobody will make room in its ring.
		interest |= peerShutDown
	case s.blocked && s.canWrite():
		interest |= sys.Writable
	}
	return interest
}

// awaitsRestOfMessage reports whether the peer owes the rest of a message that this side is ready
// to take.
func (s *stream) awaitsRestOfMessage() bool { return s.reading() && s.midMessage() }

// watchForStall ends the connection if the peer stops in the middle of a message, which could
// otherwise keep a receive for ever.
func (s *stream) watchForStall() {
	progressBefore := s.progress
	limit := s.qp.service.Timeouts.Stall
	s.stallAlarm.Set(limit, &s.qp.Mutex, func() {
		if !s.awaitsRestOfMessage() {
			return
		}
		if s.progress != progressBefore || s.socket.hasUnread() {
			s.watchForStall()
			return
		}
		s.abort(fmt.Errorf("the peer stopped in the middle of a message for %v: %w", limit, syscall.ETIMEDOUT))
	})
}

// close frees the stream's buffers, and gives the socket back to the CM id, which sees to it that
// the bytes already written are delivered.
func (s *stream) close(cause error) {
	s.openingAlarm.Stop()
	s.stallAlarm.Stop()
	s.rnrAlarm.Stop()
	s.socket.Stop()
	s.endPairing()
	s.qp.service.HeldBytes.Add(-int64(s.held.Len()))
	s.held.Clear()
	s.partial.Clear()
	s.unsent.Clear()
	s.owner.StreamEnded(s.socket.FD, cause)
}
