package iwarp

// Sequence numbers or checks the segments of one direction of a stream. The zero value is ready for
// a new stream.
type Sequence struct {
	// finished counts each queue's whole messages.
	finished [queueCount]uint32
	// While inSend is set, send has the opcode and offset that must continue the present Send.
	// While inWrite is set, write has the STag and offset that must continue the present Write.
	send, write     Header
	inSend, inWrite bool
}

// Number gives an outgoing untagged segment its MSN.
func (q *Sequence) Number(h *Header) {
	if h.Opcode.Tagged() {
		return
	}
	finished := &q.finished[forms[h.Opcode].queue]
	h.MSN = *finished + 1
	if h.Last {
		*finished++
	}
}

// Check records the next incoming segment, or returns a [Fault] if it is out of order. It accepts
// every Read Response, because only the requester knows what it asked for.
func (q *Sequence) Check(s *Segment) error {
	end := s.Offset + uint64(len(s.Payload))
	switch s.Opcode {
	case OpReadResponse, OpTerminate:
		return nil
	case OpWrite:
		switch {
		case end < s.Offset:
			return FaultTaggedWrap
		case q.inWrite && s.STag != q.write.STag:
			return FaultTaggedSTag
		case q.inWrite && s.Offset != q.write.Offset:
			return FaultTaggedBounds
		}
		q.write.STag = s.STag
		q.write.Offset = end
		q.inWrite = !s.Last
		return nil
	}
	queue := forms[s.Opcode].queue
	if s.MSN != q.finished[queue]+1 {
		return FaultMSN
	}
	if queue == queueSend {
		switch {
		case q.inSend && s.Opcode != q.send.Opcode:
			return FaultOpcode
		case q.inSend && s.Offset != q.send.Offset, !q.inSend && s.Offset != 0:
			return FaultOffset
		}
		q.send.Opcode = s.Opcode
		q.send.Offset = end
		q.inSend = !s.Last
	}
	if s.Last {
		q.finished[queue]++
	}
	return nil
}

// MidMessage reports whether an incoming Send or Write has begun and not ended.
func (q *Sequence) MidMessage() bool { return q.inSend || q.inWrite }
