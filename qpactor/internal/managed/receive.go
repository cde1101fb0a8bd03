package managed

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// Meaning is what a received frame asks of the session's user.
type Meaning uint8

const (
	// Nothing is a frame that the session has dealt with.
	Nothing Meaning = iota
	// Whole is a message in one frame.
	Whole
	// Several is whole messages that share a frame, and its one credit. [wire.PackedIn] finds them.
	Several
	// First is the first part of a longer message.
	First
	// Middle is a later part.
	Middle
	// Last is the part that completes it.
	Last
	// End says that the peer sends no more.
	End
	// Leave says that too, and asks this side to end.
	Leave
)

// TooLargeError is a peer's claim of a message above this side's limit.
type TooLargeError struct{ Size, Limit uint32 }

func (e *TooLargeError) Error() string {
	return fmt.Sprintf("%d bytes, and Config.MaxMessageSize is %d", e.Size, e.Limit)
}

var (
	errExtraCredits = errors.New("the peer returned more credits than had been spent")
	errNoCredit     = errors.New("the peer sent more frames than it had credits for")
	errAfterEnd     = errors.New("the peer sent data after its end")
	errInsideWrite  = errors.New("a frame came between the slices of a WRITE")
	errNested       = errors.New("a message began inside another")
)

// Missing returns how many bytes the unfinished message lacks, or 0 if there is none.
func (s *Session) Missing() int { return int(s.total - s.arrived) }

// Total returns the length of the unfinished message, or 0 if there is none.
func (s *Session) Total() int { return int(s.total) }

// Receive takes a frame, whose payload follows its header. An error is the
// peer's fault, and from then on every frame means Nothing.
func (s *Session) Receive(frame []byte) (Meaning, error) {
	s.heard = true
	h, ok := wire.ParseHeader(frame)
	switch {
	case s.broken:
		return Nothing, nil
	case !ok:
		return s.verdict(Nothing, fmt.Errorf("a frame of %d bytes is shorter than its header", len(frame)))
	case int32(h.Credits) > s.peerWindow-s.credits || h.ControlCredits > wire.ControlWindow-s.controlCredits:
		return s.verdict(Nothing, errExtraCredits)
	}
	s.credits += int32(h.Credits)
	if h.ControlCredits != 0 {
		s.controlCredits += h.ControlCredits
		s.answerDue = false
	}
	payload := uint32(len(frame) - wire.HeaderSize)
	if h.Kind == wire.Control {
		return s.verdict(s.receiveControl(s.turns.takeMark(h.Value), payload))
	}
	switch err := s.takeCredit(); {
	case err != nil:
		return s.verdict(Nothing, err)
	case s.writePrefix != 0:
		return s.verdict(Nothing, errInsideWrite)
	case h.Kind == wire.Begin && s.total == 0 && h.Value == payload && payload <= s.maxMessage:
		return Whole, nil
	case h.Kind == wire.Begin || h.Kind == wire.More:
		return s.verdict(s.receivePart(h, payload))
	case h.Kind == wire.Pack && s.packing:
		return s.verdict(s.receivePack(frame))
	case h.Kind == wire.WritePrefix:
		return s.verdict(Nothing, s.receiveWritePrefix(h.Value, payload))
	}
	return s.verdict(Nothing, fmt.Errorf("a frame of unknown kind %d", h.Kind))
}

// verdict passes on what a frame means, and ends the session at an error.
func (s *Session) verdict(meaning Meaning, err error) (Meaning, error) {
	s.broken = err != nil
	return meaning, err
}

// ReceiveWrite takes a WRITE with immediate data. It returns the length to
// report, with that of earlier slices, and false if it is not to be reported.
func (s *Session) ReceiveWrite(length uint32) (whole uint32, ok bool, err error) {
	s.heard = true
	if s.broken {
		return 0, false, nil
	}
	err = s.takeCredit()
	whole, s.writePrefix, s.broken = s.writePrefix+length, 0, err != nil
	return whole, err == nil, err
}

func (s *Session) takeCredit() error {
	if s.granted == 0 {
		return errNoCredit
	}
	if s.PeerEnded() {
		return errAfterEnd
	}
	s.granted--
	return nil
}

func (s *Session) receiveWritePrefix(written, payload uint32) error {
	if payload != 0 || s.total != 0 || written > 1<<30 {
		return fmt.Errorf("a WRITE of %d bytes was announced inside a message, with a payload, or above 1 GiB", written)
	}
	s.writePrefix = written
	s.owed++
	return nil
}

// receivePart takes a frame that should be part of a longer message.
func (s *Session) receivePart(h wire.Header, payload uint32) (Meaning, error) {
	meaning := Middle
	switch {
	case h.Kind == wire.More && (s.total == 0 || h.Value != s.arrived):
		return Nothing, fmt.Errorf("a frame continues a message at byte %d, and %d have arrived", h.Value, s.arrived)
	case h.Kind == wire.More:
	case s.total != 0:
		return Nothing, errNested
	case h.Value > s.maxMessage:
		return Nothing, &TooLargeError{h.Value, s.maxMessage}
	default:
		s.total, meaning = h.Value, First
	}
	if meaning == First && s.Large() {
		s.turns.receivedEnd += position(s.total)
	}
	if payload == 0 || payload > s.total-s.arrived {
		return Nothing, fmt.Errorf("a frame of %d bytes, where its message lacks %d", payload, s.Missing())
	}
	s.arrived += payload
	if s.arrived == s.total {
		s.total, s.arrived = 0, 0
		return Last, nil
	}
	s.withheld++
	return meaning, nil
}

// receivePack checks all of a pack, so that none of a bad one is delivered.
func (s *Session) receivePack(frame []byte) (Meaning, error) {
	longest, err := wire.CheckPack(frame)
	switch {
	case err != nil:
		return Nothing, err
	case s.total != 0:
		return Nothing, errNested
	case longest > s.maxMessage:
		return Nothing, &TooLargeError{longest, s.maxMessage}
	}
	return Several, nil
}

func (s *Session) receiveControl(signals wire.Signals, payload uint32) (Meaning, error) {
	s.controlOwed++
	switch {
	case s.controlOwed > wire.ControlWindow:
		return Nothing, errors.New("the peer sent more control frames than it had credits for")
	case payload != 0 || signals&^wire.KnownSignals != 0:
		return Nothing, fmt.Errorf("a control frame with signals %#x and %d bytes of payload", uint32(signals), payload)
	case signals&wire.End != 0 && (s.PeerEnded() || s.total != 0):
		return Nothing, errors.New("the peer ended twice, or inside a message")
	case signals&wire.Leave != 0 && (s.PeerLeaving() || (s.seen|signals)&wire.End == 0):
		return Nothing, errors.New("the peer left twice, or before its end")
	case signals&wire.EndSeen != 0 && s.sent&wire.End == 0:
		return Nothing, errors.New("the peer confirmed an end that was never sent")
	}
	s.seen |= signals & (wire.End | wire.Leave | wire.EndSeen)
	s.peerTransferring = s.peerTransferring || signals&wire.Moving != 0
	if signals&wire.Ping != 0 {
		s.pinged = true
		if s.transferring || s.unpacking || s.turns.waiting {
			s.transferring, s.unpacking = false, false
			s.signals |= wire.Moving
		}
	}
	meaning := Nothing
	if signals&wire.End != 0 {
		meaning, s.signals = End, s.signals|wire.EndSeen
	}
	if signals&wire.Leave != 0 {
		meaning = Leave
	}
	return meaning, nil
}
