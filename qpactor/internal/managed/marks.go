package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

// Credits bound frames, and are given before a message's size is known. So they cannot keep a large
// message waiting until its receiver has memory for it. Marks do that. Think of all large messages
// in one direction as one stream of bytes. The receiver names a position in it, the mark, and the
// sender starts no frame at or beyond that position.

const (
	// A message of several frames that is longer than this is large, and is paced by marks.
	largestUnpaced = 64 << 10
	// Frames that start below this offset ignore the mark. They tell the receiver of the message.
	unpacedStart = 16 << 10
	// signalBits is the part of a control frame's value that holds signals. The rest is the mark.
	signalBits = 0xff
)

// position is a place in the stream of large messages. It wraps around.
type position uint32

// after returns how far p lies beyond q.
func (p position) after(q position) int { return int(int32(p - q)) }

// marks is the state of that pacing, in both directions.
type marks struct {
	// agreed is false if the peer knows no marks.
	agreed bool
	// peerIsWaiting is set while the peer's message is in line for memory on this side.
	peerIsWaiting bool
	// sentEnd and receivedEnd are where the latest large message in each direction ends.
	sentEnd     position
	receivedEnd position
	// peers is the mark that the peer has set. own is this side's, and told is the value of own
	// that was last sent to the peer.
	peers position
	own   position
	told  position
}

// MaySend reports whether the peer takes the frame that carries a message of total bytes, from
// offset on.
func (s *Session) MaySend(total, offset uint32) bool {
	if s.credits == 0 {
		return false
	}
	if total <= largestUnpaced || offset < unpacedStart || !s.marks.agreed {
		return true
	}
	frameStart := s.marks.sentEnd - position(total-offset)
	return s.marks.peers.after(frameStart) > 0
}

// Large reports whether the peer's unfinished message is paced by marks.
func (s *Session) Large() bool { return s.total > largestUnpaced }

// Started reports whether the peer has sent the whole start of its large message, which needs no
// mark.
func (s *Session) Started() bool { return s.arrived >= unpacedStart }

// Allow says that there is memory to assemble more. It frees the credits that were withheld, and
// lets the peer send that many more bytes of large messages, in place of what it was allowed
// before.
func (s *Session) Allow(bytes int) {
	s.owed += s.withheld
	s.withheld = 0
	s.setMark(bytes)
}

// TakeBackRoom makes the peer's next large message wait for Allow.
func (s *Session) TakeBackRoom() { s.setMark(0) }

// SetWaiting says whether the peer's message is in line for memory. While it is, the answer to a
// ping has the signal Moving.
func (s *Session) SetWaiting(waiting bool) { s.marks.peerIsWaiting = waiting }

// Expected returns how much of its unfinished message the peer is free to send, in frames of
// frameSize.
func (s *Session) Expected(frameSize int) int {
	byCredits := min(s.Missing(), int(s.granted+s.owed)*frameSize)
	if !s.marks.agreed || !s.Large() {
		return byCredits
	}
	leftOfStart := unpacedStart - int(s.arrived)
	byMarks := max(s.roomBefore(s.marks.own), s.roomBefore(s.marks.told), leftOfStart)
	return min(byCredits, byMarks)
}

// setMark puts the mark that many bytes ahead of what has arrived.
func (s *Session) setMark(bytes int) {
	if !s.marks.agreed {
		return
	}
	if bytes > 0 {
		// The wire has no room for a mark's low bits, so the next statement rounds the mark down.
		// This addition keeps that from taking away any of the bytes that were allowed.
		bytes += signalBits
	}
	s.marks.own = (s.received() + position(bytes)) &^ signalBits
}

// received returns the position up to which the peer's large messages have arrived.
func (s *Session) received() position {
	if !s.Large() {
		return s.marks.receivedEnd
	}
	return s.marks.receivedEnd - position(s.Missing())
}

// roomBefore returns how many bytes may still come before a mark.
func (s *Session) roomBefore(mark position) int { return max(mark.after(s.received()), 0) }

// markIsDue reports whether the peer should be told the mark, because the room that it was last
// told is less than half of its real room, or is much more than its real room.
func (s *Session) markIsDue() bool {
	if s.marks.own == s.marks.told || s.PeerEnded() {
		return false
	}
	room := s.roomBefore(s.marks.own)
	known := s.roomBefore(s.marks.told)
	return 2*known < room || known > 2*room+unpacedStart
}

// addTo returns the value of a control frame with those signals and this side's mark.
func (m *marks) addTo(signals wire.Signals) uint32 {
	m.told = m.own
	return uint32(signals) | uint32(m.own)
}

// takeFrom notes the mark in the value of a peer's control frame, and returns its signals.
func (m *marks) takeFrom(value uint32) wire.Signals {
	if !m.agreed {
		return wire.Signals(value)
	}
	m.peers = position(value &^ signalBits)
	return wire.Signals(value & signalBits)
}
