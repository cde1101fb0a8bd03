package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

const (
	// A message of several frames that is above this size is large, and waits for room at its receiver.
	largestUnasked = 64 << 10
	// Frames that start below this offset need no room. They tell the receiver of the message.
	largeStart = 16 << 10
	// signalBits is the part of a control frame's value that holds signals. The rest is a mark.
	signalBits = 0xff
)

// position counts the bytes of all large messages in one direction. It wraps around.
type position uint32

// after returns how far p lies beyond q.
func (p position) after(q position) int { return int(int32(p - q)) }

// turns is the flow control of large messages. The receiver sets a mark, and
// the sender starts a frame only before it. Credits alone would not do: they are given before a message's size is known.
type turns struct {
	// agreed is false for a peer that knows no marks.
	agreed bool
	// waiting is set while the peer's message is in line for room.
	waiting bool
	// sentEnd and receivedEnd are where the latest large message in each direction ends.
	sentEnd, receivedEnd position
	// peerMark is the peer's mark. mark is this side's, and told is what the peer knows of it.
	peerMark, mark, told position
}

// MaySend reports whether the peer takes the frame that carries a message of total bytes from offset on.
func (s *Session) MaySend(total, offset uint32) bool {
	t := &s.turns
	unasked := total <= largestUnasked || offset < largeStart || !t.agreed
	frameStart := t.sentEnd - position(total-offset)
	return s.credits > 0 && (unasked || t.peerMark.after(frameStart) > 0)
}

// Large reports whether the unfinished message is one that waits for room.
func (s *Session) Large() bool { return s.total > largestUnasked }

// Started reports whether the peer has sent all of its large message that needs no room.
func (s *Session) Started() bool { return s.arrived >= largeStart }

// received returns the position up to which the peer's large messages have arrived.
func (s *Session) received() position {
	if !s.Large() {
		return s.turns.receivedEnd
	}
	return s.turns.receivedEnd - position(s.Missing())
}

// Allow says that there is room to assemble more. It returns the credits that were withheld, and lets
// the peer send so many more bytes of large messages, in place of what it was allowed before.
func (s *Session) Allow(bytes int) {
	s.owed, s.withheld = s.owed+s.withheld, 0
	s.setMark(bytes)
}

// TakeBackRoom makes the peer's next large message wait for Allow.
func (s *Session) TakeBackRoom() { s.setMark(0) }

func (s *Session) setMark(bytes int) {
	if bytes > 0 {
		// A mark has no low bits. Room is rounded up, and no room stays none.
		bytes += signalBits
	}
	if s.turns.agreed {
		s.turns.mark = (s.received() + position(bytes)) &^ signalBits
	}
}

// roomBefore returns how many bytes may still come before mark.
func (s *Session) roomBefore(mark position) int { return max(mark.after(s.received()), 0) }

// markDue reports whether the peer has under half of the room that it could have, or much more than it should.
func (s *Session) markDue() bool {
	t := &s.turns
	if t.mark == t.told || s.PeerEnded() {
		return false
	}
	room, known := s.roomBefore(t.mark), s.roomBefore(t.told)
	return 2*known < room || known > 2*room+largeStart
}

// Expected returns how much of the unfinished message the peer is free to send, in frames of frameSize.
func (s *Session) Expected(frameSize int) int {
	t := &s.turns
	byCredits := min(s.Missing(), int(s.granted+s.owed)*frameSize)
	if !t.agreed || !s.Large() {
		return byCredits
	}
	unasked := largeStart - int(s.arrived)
	byMarks := max(s.roomBefore(t.mark), s.roomBefore(t.told), unasked)
	return min(byCredits, byMarks)
}

// SetWaiting says whether the peer's message is in line for room. While it is, a ping gets the answer [wire.Moving].
func (s *Session) SetWaiting(waiting bool) { s.turns.waiting = waiting }

// takeMark notes the mark in a control frame's value, and returns the signals.
func (t *turns) takeMark(value uint32) wire.Signals {
	if !t.agreed {
		return wire.Signals(value)
	}
	t.peerMark = position(value &^ signalBits)
	return wire.Signals(value & signalBits)
}

// withMark returns a control frame's value.
func (t *turns) withMark(signals wire.Signals) uint32 {
	t.told = t.mark
	return uint32(signals) | uint32(t.mark)
}
