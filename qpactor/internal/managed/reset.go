package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

// reset is a close that delivers everything, and that the peer still sees as a
// reset. A ping goes in place of End, so the peer never learns of an end. Control
// credits come back in order, so the return of the ping's confirms all that went before it.
type reset struct {
	wanted, pinged bool
	// later counts the control frames behind the ping, up to a whole window.
	later uint8
}

// EndInReset makes this side's end a reset, unless End has already been called.
func (s *Session) EndInReset() {
	if s.sent&wire.End == 0 {
		s.reset.wanted = true
	}
}

// onWire returns the signals to put in the next control frame.
func (r *reset) onWire(signals wire.Signals) wire.Signals {
	if !r.wanted {
		return signals
	}
	if r.pinged {
		r.later = min(r.later+1, wire.ControlWindow)
	} else if signals&wire.End != 0 {
		r.pinged = true
		signals |= wire.Ping
	}
	return signals &^ (wire.End | wire.Leave)
}

func (s *Session) resetConfirmed() bool {
	return s.reset.pinged && wire.ControlWindow-s.controlCredits <= s.reset.later
}
