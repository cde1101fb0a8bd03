package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

// A control frame has no payload. It carries signals, such as a ping, and a mark, which says how
// far into its large messages the peer may send (marks.go). It also returns credits when no data
// frame is about to return them.

// Returning control credits takes a control frame, and so a credit. They therefore go back two at a
// time, or the two sides would answer each other for ever.
const controlCreditsPerReturn = 2

// ControlDue reports whether a control frame should be sent now.
func (s *Session) ControlDue() bool {
	isNeeded := s.Signalling() || s.owesAnswer || s.controlOwed >= controlCreditsPerReturn || s.creditsAreDue()
	if !isNeeded {
		return false
	}
	if !s.ShortOfControlCredits() {
		return true
	}
	// The last control credit is spent only on a frame that returns one, so that the two sides
	// cannot both run out.
	return s.controlCredits == 1 && s.controlOwed > 0
}

// creditsAreDue reports whether the data credits that are owed are worth a frame of their own.
func (s *Session) creditsAreDue() bool {
	if s.OwesHalf() && !s.PeerEnded() {
		return true
	}
	// In two cases, a peer that has run out of credits gets them back before half a window is owed:
	//
	//   - It is in the middle of a message, which holds memory that others may need.
	//   - This side's handler is held back, so that no more credits will come to be owed. If the
	//     peer is held back too, each side would wait for what the other owes.
	peerHasRunOut := s.granted == 0 && s.owed > 0
	return peerHasRunOut && (s.total != 0 || s.heldBack)
}

// SetHeldBack says whether the handler gets no further message until its replies have left.
func (s *Session) SetHeldBack(heldBack bool) { s.heldBack = heldBack }

// Signalling reports whether a signal or a mark is waiting for a control frame.
func (s *Session) Signalling() bool { return s.pending != 0 || s.markIsDue() }

// OwesHalf reports whether half a window of credits is waiting to be returned.
func (s *Session) OwesHalf() bool { return 2*s.owed >= s.window }

// ShortOfControlCredits reports whether a control frame may have to wait for the peer's next frame.
func (s *Session) ShortOfControlCredits() bool { return s.controlCredits <= 1 }

// StampControl stamps the control frame that is due.
func (s *Session) StampControl(header []byte) {
	s.controlCredits--
	peerMustAnswer := s.pending&wire.Ping != 0 || wire.ControlWindow-s.controlCredits >= controlCreditsPerReturn
	if peerMustAnswer && !s.awaitsAnswer {
		s.awaitsAnswer = true
		s.sinceAsking = 0
	}
	signals := s.reset.onWire(s.pending)
	s.putHeader(header, wire.Control, s.marks.addTo(signals))
	s.pending = 0
}

// Ping asks the peer for any frame.
func (s *Session) Ping() { s.pending |= wire.Ping }

// Greet has a frame sent even if there is nothing to say. Unlike a ping, it asks for no answer.
func (s *Session) Greet() { s.owesAnswer = true }

// Heard reports whether any frame has arrived since the last call of TakeHeard.
func (s *Session) Heard() bool { return s.heard }

// TakeHeard reports whether any frame has arrived since its last call.
func (s *Session) TakeHeard() bool {
	heard := s.heard
	s.heard = false
	return heard
}

// SentSinceAsking returns how many bytes of messages have followed a control frame that the peer
// has yet to answer, such as a ping.
func (s *Session) SentSinceAsking() uint32 {
	if !s.awaitsAnswer {
		return 0
	}
	return s.sinceAsking
}

// Some progress brings the other side no frame and no completion. That side learns of it by
// pinging: the answer then has the signal Moving.

// SetTransferring says whether this side has READs or WRITEs under way that have just made
// progress.
func (s *Session) SetTransferring(moving bool) { s.transferring = moving }

// SetUnpacking says whether the message that the handler is being given has more behind it in its
// pack. The peer gets no credit back until the pack's last message has been handled.
func (s *Session) SetUnpacking(moving bool) { s.unpacking = moving }

// MayHavePacksOut reports whether the peer's handler may be working through a pack of this side's.
func (s *Session) MayHavePacksOut() bool { return s.sentPack && s.credits < s.peerWindow }

// TakePeerTransferring reports whether the peer has signalled Moving since the last call.
func (s *Session) TakePeerTransferring() bool {
	moving := s.peerTransferring
	s.peerTransferring = false
	return moving
}

// answerPing notes that the peer is owed a frame, which tells of any progress since its last ping.
func (s *Session) answerPing() {
	s.owesAnswer = true
	if s.transferring || s.unpacking || s.marks.peerIsWaiting {
		s.pending |= wire.Moving
	}
	s.transferring = false
	s.unpacking = false
}
