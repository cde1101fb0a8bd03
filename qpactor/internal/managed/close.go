package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

// In a graceful close each side signals End after its last data, and confirms the other side's End
// with EndSeen. The side that closes first adds Leave, which asks the other to end too.

// End says that this side sends no more data. With leave, it also asks the peer to end. It may be
// called again, and signals only what is new.
func (s *Session) End(leave bool) {
	signals := wire.End
	if leave && !s.PeerLeaving() {
		signals |= wire.Leave
	}
	s.pending |= signals &^ s.sent
	s.sent |= signals
}

// EndStamped reports whether a control frame has taken this side's End.
func (s *Session) EndStamped() bool { return s.sent&wire.End != 0 && s.pending&wire.End == 0 }

// PeerEnded reports whether the peer has sent its last data.
func (s *Session) PeerEnded() bool { return s.seen&wire.End != 0 }

// PeerLeaving reports whether the peer has asked this side to end.
func (s *Session) PeerLeaving() bool { return s.seen&wire.Leave != 0 }

// Delivered reports whether the peer has confirmed everything up to this side's end.
func (s *Session) Delivered() bool { return s.seen&wire.EndSeen != 0 || s.resetConfirmed() }

// Complete reports whether the close has nothing more to wait for. Either each side has all of the
// other's data, or this side ends in a reset and the peer has all of this side's data.
func (s *Session) Complete() bool { return (s.PeerEnded() && s.Delivered()) || s.resetConfirmed() }

// reset is a close that delivers everything, and that the peer still sees as a reset. A ping is
// sent in place of End, so the peer never learns of an end. Control credits come back in order, so
// the return of that ping's credit confirms all that was sent before it.
type reset struct {
	wanted bool
	pinged bool
	// framesSince counts the control frames that have followed the ping, up to a whole window.
	framesSince uint8
}

// EndInReset makes this side's end a reset, unless End has already been called.
func (s *Session) EndInReset() {
	if s.sent&wire.End == 0 {
		s.reset.wanted = true
	}
}

// onWire returns the signals to put in the next control frame, in place of those that are pending.
func (r *reset) onWire(signals wire.Signals) wire.Signals {
	if !r.wanted {
		return signals
	}
	if r.pinged {
		r.framesSince = min(r.framesSince+1, wire.ControlWindow)
	} else if signals&wire.End != 0 {
		r.pinged = true
		signals |= wire.Ping
	}
	return signals &^ (wire.End | wire.Leave)
}

// resetConfirmed reports whether the only control credits that are still out are those of the
// frames that followed the ping.
func (s *Session) resetConfirmed() bool {
	return s.reset.pinged && wire.ControlWindow-s.controlCredits <= s.reset.framesSince
}
