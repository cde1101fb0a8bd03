package managed

import (
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// Session is one end of a managed connection. The zero value has no credits.
type Session struct {
	// credits and controlCredits are the frames that the peer will take.
	credits, peerWindow int32
	// granted is the data frames that the peer may still send. owed is the credits
	// to return to it, and withheld those that wait for room to assemble a message.
	granted, owed, withheld, window int32
	frameSize, maxMessage           uint32
	// total and arrived are the length of the unfinished message, and how much of it has come.
	total, arrived uint32
	// signals wait for a control frame, and sent and seen are those of the close that have gone each way.
	signals, sent, seen         wire.Signals
	controlCredits, controlOwed uint8
	// pinged is set from a peer's ping until any frame has gone to it. heard is set by every frame, and cleared by TakeHeard.
	pinged, heard bool
	broken        bool
	// packing is agreed. packed is set once a pack has been sent, and unpacking while the handler is getting on with one.
	packing, packed, unpacking bool
	reset                      reset
	// answerDue is set from a control frame that the peer must answer until it
	// returns control credits. sinceAsking counts the bytes of the messages after that frame.
	answerDue   bool
	sinceAsking uint32

	turns                          turns
	transferring, peerTransferring bool
	writePrefix                    uint32
}

// NewSession starts a session on the terms of both ends.
func NewSession(own Limits, a Agreement) Session {
	return Session{
		credits: int32(a.Peer.Window), peerWindow: int32(a.Peer.Window), controlCredits: wire.ControlWindow,
		granted: int32(own.Window), window: int32(own.Window), maxMessage: uint32(own.MaxMessage),
		frameSize: uint32(min(a.Peer.FrameSize, max(own.LargestCopy, own.FrameSize))),
		turns:     turns{agreed: a.Features&wire.Turns != 0},
		packing:   a.Features&wire.Packing != 0,
	}
}

// FrameSize returns the largest payload to send in one frame.
func (s *Session) FrameSize() int { return int(s.frameSize) }

// Packing reports whether the peer takes frames that several messages share.
func (s *Session) Packing() bool { return s.packing }

// Credits returns how many data frames may be sent.
func (s *Session) Credits() int { return int(s.credits) }

// Granted returns how many data frames the peer may send.
func (s *Session) Granted() int { return int(s.granted) }

// StampMessage spends a credit on the frame that carries a message of total bytes from offset on, and writes its header.
func (s *Session) StampMessage(header []byte, total, offset uint32) {
	s.credits--
	if offset > 0 {
		s.stamp(header, wire.More, offset)
		return
	}
	if total > max(largestUnasked, s.frameSize) {
		s.turns.sentEnd += position(total)
	}
	s.sinceAsking += total
	s.stamp(header, wire.Begin, total)
}

// StampPack spends a credit on the frame that count messages share, and writes its header.
func (s *Session) StampPack(header []byte, messages wire.Packed, count int) {
	s.credits--
	s.packed = true
	s.sinceAsking += uint32(len(messages))
	s.stamp(header, wire.Pack, messages.Value(count))
}

// StampWritePrefix spends a credit on a [wire.WritePrefix] frame, and writes it.
func (s *Session) StampWritePrefix(header []byte, written uint32) {
	s.credits--
	s.stamp(header, wire.WritePrefix, written)
}

// SpendOnWrite spends a credit on a WRITE with immediate data, which has no header.
func (s *Session) SpendOnWrite() { s.credits-- }

// stamp writes a header, which returns all the credits that are owed.
func (s *Session) stamp(header []byte, kind wire.Kind, value uint32) {
	wire.Header{Kind: kind, ControlCredits: s.controlOwed, Credits: uint16(s.owed), Value: value}.Put(header)
	s.granted += s.owed
	s.owed, s.controlOwed, s.pinged = 0, 0, false
}

// Consumed says that the handler is done with n more messages, packs or write notices.
func (s *Session) Consumed(n int) { s.owed += int32(n) }

// Withholding reports whether credits for parts of a message wait for Allow.
func (s *Session) Withholding() bool { return s.withheld > 0 }

// Signalling reports whether a signal or a mark waits for a control frame.
func (s *Session) Signalling() bool { return s.signals != 0 || s.markDue() }

// OwesHalf reports whether half a window of credits waits to be returned, which is worth a control frame.
func (s *Session) OwesHalf() bool { return 2*s.owed >= s.window }

// ControlDue reports whether a control frame should be sent now.
func (s *Session) ControlDue() bool {
	// An unfinished message holds memory that others may need, so it does not wait for half a window.
	credits := s.OwesHalf() && !s.PeerEnded() || s.owed > 0 && s.granted == 0 && s.total != 0
	// Returning control credits takes one, so they go back two at a time or the exchange would never end.
	if !s.Signalling() && !s.pinged && s.controlOwed < 2 && !credits {
		return false
	}
	// The last control credit is spent only on a frame that returns one, so that both sides cannot run out.
	return !s.ShortOfControlCredits() || s.controlCredits == 1 && s.controlOwed > 0
}

// ShortOfControlCredits reports whether a control frame may have to wait for the peer's next frame.
func (s *Session) ShortOfControlCredits() bool { return s.controlCredits <= 1 }

// StampControl writes the control frame that is due.
func (s *Session) StampControl(header []byte) {
	s.controlCredits--
	asks := s.signals&wire.Ping != 0 || wire.ControlWindow-s.controlCredits >= 2
	if asks && !s.answerDue {
		s.answerDue, s.sinceAsking = true, 0
	}
	s.stamp(header, wire.Control, s.turns.withMark(s.reset.onWire(s.signals)))
	s.signals = 0
}

// End says that no data follows. With leave, it also asks the peer to end. It may be repeated.
func (s *Session) End(leave bool) {
	signals := wire.End
	if leave && !s.PeerLeaving() {
		signals |= wire.Leave
	}
	s.signals |= signals &^ s.sent
	s.sent |= signals
}

// EndStamped reports whether a frame has taken this side's end.
func (s *Session) EndStamped() bool { return (s.sent&^s.signals)&wire.End != 0 }

// PeerEnded reports whether the peer has sent its last data.
func (s *Session) PeerEnded() bool { return s.seen&wire.End != 0 }

// PeerLeaving reports whether the peer has asked this side to end.
func (s *Session) PeerLeaving() bool { return s.seen&wire.Leave != 0 }

// Delivered reports whether the peer has confirmed everything up to this side's end.
func (s *Session) Delivered() bool { return s.seen&wire.EndSeen != 0 || s.resetConfirmed() }

// Complete reports whether each side has all of the other's data.
func (s *Session) Complete() bool { return s.PeerEnded() && s.Delivered() || s.resetConfirmed() }

// Ping asks the peer for any frame.
func (s *Session) Ping() { s.signals |= wire.Ping }

// SentSinceAsking returns how many bytes of messages have followed a control frame, such as a ping, that the peer has yet to answer.
func (s *Session) SentSinceAsking() uint32 {
	if !s.answerDue {
		return 0
	}
	return s.sinceAsking
}

// Heard reports whether any frame has arrived since the last call of TakeHeard.
func (s *Session) Heard() bool { return s.heard }

// TakeHeard returns what Heard does, and starts a new period.
func (s *Session) TakeHeard() bool {
	heard := s.heard
	s.heard = false
	return heard
}

// SetTransferring says whether this side has READs or WRITEs under way that have just made progress.
// The peer sees no completions for them, and learns of them by pinging.
func (s *Session) SetTransferring(moving bool) { s.transferring = moving }

// SetUnpacking says whether the message that the handler is being given has more behind it in its pack.
// The peer gets no credit for such a message, and learns of the progress by pinging.
func (s *Session) SetUnpacking(moving bool) { s.unpacking = moving }

// MayHavePacksOut reports whether the peer's handler may be working through a pack.
func (s *Session) MayHavePacksOut() bool { return s.packed && s.credits < s.peerWindow }

// TakePeerTransferring reports whether the peer has told of either kind of progress since the last call.
func (s *Session) TakePeerTransferring() (moving bool) {
	moving, s.peerTransferring = s.peerTransferring, false
	return moving
}
