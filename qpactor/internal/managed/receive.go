package managed

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// Meaning says what the session's user must do with a frame that has arrived.
type Meaning uint8

const (
	// Nothing is a frame that the session has dealt with by itself.
	Nothing Meaning = iota
	// Whole is a message in one frame.
	Whole
	// Several is whole messages that share a frame, and its one credit. [wire.PackedIn] finds them.
	Several
	// First is the first part of a longer message.
	First
	// Middle is a later part of that message.
	Middle
	// Last is the part that completes it.
	Last
	// End says that the peer sends no more.
	End
	// Leave says that the peer sends no more, and asks this side to end too.
	Leave
)

// TooLargeError means that the peer has announced a message above this side's limit.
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

// largestWritePrefix is the most that the earlier slices of a WRITE can have written.
const largestWritePrefix = 1 << 30

// Missing returns how many bytes the peer's unfinished message lacks, or 0 if there is none.
func (s *Session) Missing() int { return int(s.total - s.arrived) }

// Total returns the length of the peer's unfinished message, or 0 if there is none.
func (s *Session) Total() int { return int(s.total) }

// Receive takes a frame, which is a header and its payload. An error means that the peer has broken
// a rule. From then on every frame means Nothing.
func (s *Session) Receive(frame []byte) (Meaning, error) {
	s.heard = true
	header, ok := wire.ParseHeader(frame)
	switch {
	case s.broken:
		return Nothing, nil
	case !ok:
		return s.breakOn(Nothing, fmt.Errorf("a frame of %d bytes is shorter than its header", len(frame)))
	case int32(header.Credits) > s.peerWindow-s.credits, header.ControlCredits > wire.ControlWindow-s.controlCredits:
		return s.breakOn(Nothing, errExtraCredits)
	}
	s.credits += int32(header.Credits)
	if header.ControlCredits != 0 {
		s.controlCredits += header.ControlCredits
		s.awaitsAnswer = false
	}

	payload := uint32(len(frame) - wire.HeaderSize)
	if header.Kind == wire.Control {
		signals := s.marks.takeFrom(header.Value)
		return s.breakOn(s.receiveControl(signals, payload))
	}
	if err := s.takeCredit(); err != nil {
		return s.breakOn(Nothing, err)
	}
	switch {
	case s.writePrefix != 0:
		return s.breakOn(Nothing, errInsideWrite)
	case header.Kind == wire.Begin && s.total == 0 && header.Value == payload && payload <= s.maxMessage:
		// This is the usual case, a valid message whose length is that of its one frame.
		return Whole, nil
	case header.Kind == wire.Begin:
		return s.breakOn(s.receiveFirstPart(header.Value, payload))
	case header.Kind == wire.More:
		return s.breakOn(s.receiveLaterPart(header.Value, payload))
	case header.Kind == wire.Pack && s.packing:
		return s.breakOn(s.receivePack(frame))
	case header.Kind == wire.WritePrefix:
		return s.breakOn(Nothing, s.receiveWritePrefix(header.Value, payload))
	}
	return s.breakOn(Nothing, fmt.Errorf("a frame of unknown kind %d", header.Kind))
}

// breakOn returns its arguments, and marks the session as broken if err is not nil.
func (s *Session) breakOn(meaning Meaning, err error) (Meaning, error) {
	s.broken = err != nil
	return meaning, err
}

// ReceiveWrite takes a WRITE with immediate data, which has no header. It returns the length to
// report to the handler, which includes any earlier slices. ok is false if there is nothing to
// report, because the session is broken.
func (s *Session) ReceiveWrite(length uint32) (whole uint32, ok bool, err error) {
	s.heard = true
	if s.broken {
		return 0, false, nil
	}
	if err := s.takeCredit(); err != nil {
		s.broken = true
		return 0, false, err
	}
	whole = s.writePrefix + length
	s.writePrefix = 0
	return whole, true, nil
}

// takeCredit charges the peer for a data frame.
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

// receiveFirstPart takes a frame that begins a message of total bytes.
func (s *Session) receiveFirstPart(total, payload uint32) (Meaning, error) {
	if s.total != 0 {
		return Nothing, errNested
	}
	if total > s.maxMessage {
		return Nothing, &TooLargeError{Size: total, Limit: s.maxMessage}
	}
	s.total = total
	if s.Large() {
		s.marks.receivedEnd += position(total)
	}
	return s.addPart(First, payload)
}

// receiveLaterPart takes a frame that continues a message at offset.
func (s *Session) receiveLaterPart(offset, payload uint32) (Meaning, error) {
	if s.total == 0 || offset != s.arrived {
		return Nothing, fmt.Errorf("a frame continues a message at byte %d, and %d have arrived", offset, s.arrived)
	}
	return s.addPart(Middle, payload)
}

// addPart counts a frame's payload. It returns Last if that completes the message, and otherwise
// the meaning that it was given.
func (s *Session) addPart(meaning Meaning, payload uint32) (Meaning, error) {
	if payload == 0 || payload > s.total-s.arrived {
		return Nothing, fmt.Errorf("a frame of %d bytes, where its message lacks %d", payload, s.Missing())
	}
	s.arrived += payload
	if s.arrived < s.total {
		s.withheld++
		return meaning, nil
	}
	s.total = 0
	s.arrived = 0
	return Last, nil
}

// receivePack checks the whole of a pack, so that no message of a bad one is delivered.
func (s *Session) receivePack(frame []byte) (Meaning, error) {
	longest, err := wire.CheckPack(frame)
	switch {
	case err != nil:
		return Nothing, err
	case s.total != 0:
		return Nothing, errNested
	case longest > s.maxMessage:
		return Nothing, &TooLargeError{Size: longest, Limit: s.maxMessage}
	}
	return Several, nil
}

func (s *Session) receiveWritePrefix(written, payload uint32) error {
	if payload != 0 || s.total != 0 || written > largestWritePrefix {
		return fmt.Errorf("a WRITE of %d bytes was announced inside a message, with a payload, or above 1 GiB", written)
	}
	s.writePrefix = written
	// The handler never sees this frame, so its credit is owed at once.
	s.owed++
	return nil
}

func (s *Session) receiveControl(signals wire.Signals, payload uint32) (Meaning, error) {
	s.controlOwed++
	if err := s.checkControl(signals, payload); err != nil {
		return Nothing, err
	}
	s.seen |= signals & (wire.End | wire.Leave | wire.EndSeen)
	if signals&wire.Moving != 0 {
		s.peerTransferring = true
	}
	if signals&wire.Ping != 0 {
		s.answerPing()
	}
	meaning := Nothing
	if signals&wire.End != 0 {
		s.pending |= wire.EndSeen
		meaning = End
	}
	if signals&wire.Leave != 0 {
		meaning = Leave
	}
	return meaning, nil
}

func (s *Session) checkControl(signals wire.Signals, payload uint32) error {
	ends := signals&wire.End != 0
	leaves := signals&wire.Leave != 0
	switch {
	case s.controlOwed > wire.ControlWindow:
		return errors.New("the peer sent more control frames than it had credits for")
	case payload != 0 || signals&^wire.KnownSignals != 0:
		return fmt.Errorf("a control frame with signals %#x and %d bytes of payload", uint32(signals), payload)
	case ends && (s.PeerEnded() || s.total != 0):
		return errors.New("the peer ended twice, or inside a message")
	case leaves && (s.PeerLeaving() || (!ends && !s.PeerEnded())):
		return errors.New("the peer left twice, or before its end")
	case signals&wire.EndSeen != 0 && s.sent&wire.End == 0:
		return errors.New("the peer confirmed an end that was never sent")
	}
	return nil
}
