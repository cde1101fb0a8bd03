package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

// Session is one end of a managed connection. The zero value has no credits.
//
// A credit is permission to send one frame. Data frames and control frames have separate credits,
// so that a side whose handler is slow can still be pinged and can still answer.
type Session struct {
	// credits is how many data frames the peer will take now, out of peerWindow.
	credits    int32
	peerWindow int32

	// Each credit of this side's window is in one of four places. The peer has it (granted), its
	// frame is with the handler, it waits to be returned (owed), or it waits until there is memory
	// for the rest of a long message (withheld).
	granted  int32
	owed     int32
	withheld int32
	window   int32

	// frameSize is the largest payload to send, and maxMessage the longest message to take.
	frameSize  uint32
	maxMessage uint32

	// total is the length of the peer's unfinished message, and arrived is how much of it has come.
	total   uint32
	arrived uint32

	// pending is the signals that wait for a control frame. sent and seen are the signals of the
	// close that this side has given, and has received.
	pending wire.Signals
	sent    wire.Signals
	seen    wire.Signals

	// controlCredits is how many control frames the peer will take now, and controlOwed is how many
	// of the peer's control credits wait to be returned.
	controlCredits uint8
	controlOwed    uint8

	// owesAnswer is set from a ping of the peer's, or from Greet, until any frame has been sent.
	owesAnswer bool
	// heard is set by every frame that arrives, and cleared by TakeHeard.
	heard bool
	// broken is set once the peer has broken a rule.
	broken bool

	// packing is set if both ends know packs, which are frames that small messages share, and
	// sentPack once this side has sent one. unpacking is set while the handler is working through a
	// pack of the peer's.
	packing   bool
	sentPack  bool
	unpacking bool

	reset reset

	// awaitsAnswer is set from a control frame that the peer must answer until the peer returns
	// control credits. sinceAsking counts the bytes of the messages that have followed that frame.
	awaitsAnswer bool
	sinceAsking  uint32

	marks marks

	// These two say that READs or WRITEs are making progress, on this side and at the peer.
	transferring     bool
	peerTransferring bool
	// heldBack is set while the handler gets no further message until its replies have left.
	heldBack bool
	// writePrefix is the length of the earlier slices of a WRITE whose last slice is still to come.
	writePrefix uint32
}

// NewSession starts a session on the terms of both ends.
func NewSession(own Limits, a Agreement) Session {
	return Session{
		credits:        int32(a.Peer.Window),
		peerWindow:     int32(a.Peer.Window),
		granted:        int32(own.Window),
		window:         int32(own.Window),
		frameSize:      uint32(min(a.Peer.FrameSize, max(own.LargestCopy, own.FrameSize))),
		maxMessage:     uint32(own.MaxMessage),
		controlCredits: wire.ControlWindow,
		packing:        a.Features&wire.Packing != 0,
		marks:          marks{agreed: a.Features&wire.Turns != 0},
	}
}

// FrameSize returns the largest payload to send in one frame.
func (s *Session) FrameSize() int { return int(s.frameSize) }

// Packing reports whether the peer takes frames that several messages share.
func (s *Session) Packing() bool { return s.packing }

// Credits returns how many data frames this side may send.
func (s *Session) Credits() int { return int(s.credits) }

// Granted returns how many data frames the peer may send.
func (s *Session) Granted() int { return int(s.granted) }

// Consumed says that the handler is done with n more messages, packs or write notices, so that
// their credits can go back to the peer.
func (s *Session) Consumed(n int) { s.owed += int32(n) }

// Withholding reports whether the credits for parts of a long message are waiting for Allow.
func (s *Session) Withholding() bool { return s.withheld > 0 }
