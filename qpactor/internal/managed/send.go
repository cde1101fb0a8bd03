package managed

import "github.com/rdmaloop/rdmaloop/internal/wire"

// To stamp a frame is to spend a credit on it and to write its header. The caller has checked that
// there is a credit, and must send the frame.

// StampMessage stamps the frame that carries a message of total bytes, from offset on.
func (s *Session) StampMessage(header []byte, total, offset uint32) {
	s.credits--
	if offset > 0 {
		s.putHeader(header, wire.More, offset)
		return
	}
	if total > max(largestUnpaced, s.frameSize) {
		s.marks.sentEnd += position(total)
	}
	s.sinceAsking += total
	s.putHeader(header, wire.Begin, total)
}

// StampShortStart stamps the first frame of a message of total bytes, when that frame has less than
// it could. The message then has several frames even if one could hold it.
func (s *Session) StampShortStart(header []byte, total uint32) {
	if total > largestUnpaced && total <= s.frameSize {
		s.marks.sentEnd += position(total)
	}
	s.StampMessage(header, total, 0)
}

// StampPack stamps a frame that count messages share.
func (s *Session) StampPack(header []byte, messages wire.Packed, count int) {
	s.credits--
	s.sentPack = true
	s.sinceAsking += uint32(len(messages))
	s.putHeader(header, wire.Pack, messages.Value(count))
}

// StampWritePrefix stamps the frame that tells the peer how many bytes the earlier slices of a
// WRITE with immediate data have written.
func (s *Session) StampWritePrefix(header []byte, written uint32) {
	s.credits--
	s.putHeader(header, wire.WritePrefix, written)
}

// SpendOnWrite spends a credit on a WRITE with immediate data, which uses one of the peer's
// receives but has no header.
func (s *Session) SpendOnWrite() { s.credits-- }

// putHeader writes a header. Every header returns all the credits that are owed, and answers a
// ping.
func (s *Session) putHeader(header []byte, kind wire.Kind, value uint32) {
	wire.Header{Kind: kind, ControlCredits: s.controlOwed, Credits: uint16(s.owed), Value: value}.Put(header)
	s.granted += s.owed
	s.owed = 0
	s.controlOwed = 0
	s.owesAnswer = false
}
