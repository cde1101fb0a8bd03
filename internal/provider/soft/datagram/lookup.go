package datagram

import "encoding/binary"

const (
	// MaxRequestData bounds a request's private data, as InfiniBand does.
	MaxRequestData = 180
	// MaxReplyData bounds a reply's private data, as InfiniBand does.
	MaxReplyData = 136
	// LookupSize is the size of every request and reply, so that a request with a forged sender
	// cannot be used to amplify traffic.
	LookupSize = lookupHeaderSize + MaxRequestData

	lookupHeaderSize = 24
)

// Outcome is a reply's verdict, numbered as in InfiniBand's CM.
type Outcome uint8

// The outcomes.
const (
	Accepted Outcome = iota
	NoListener
	Rejected
)

// Lookup is a request for a listener's QP number and qkey, or the reply to one.
type Lookup struct {
	Reply   bool
	Outcome Outcome
	// Space is the CM's port space.
	Space uint16
	// Token is the client's random choice. It is the same in each try, and in the reply.
	Token    uint64
	QP, QKey uint32

	PrivateData []byte
}

// Append adds l's encoding to b. The private data must be within its limit.
func (l *Lookup) Append(b []byte) []byte {
	kind := byte(kindRequest)
	if l.Reply {
		kind = kindReply
	}
	b = append(b, magic...)
	b = append(b, Version, kind, byte(l.Outcome), byte(len(l.PrivateData)))
	b = binary.BigEndian.AppendUint16(b, l.Space)
	b = binary.BigEndian.AppendUint64(b, l.Token)
	b = binary.BigEndian.AppendUint32(b, l.QP)
	b = binary.BigEndian.AppendUint32(b, l.QKey)
	var padded [MaxRequestData]byte
	copy(padded[:], l.PrivateData)
	return append(b, padded[:]...)
}

// ParseLookup decodes a request, or a reply if reply is set.
func ParseLookup(packet []byte, reply bool) (Lookup, error) {
	kind := byte(kindRequest)
	maxData := MaxRequestData
	if reply {
		kind = kindReply
		maxData = MaxReplyData
	}
	if len(packet) != LookupSize || kindOf(packet) != kind {
		return Lookup{}, ErrMalformed
	}
	dataSize := int(packet[5])
	l := Lookup{
		Reply:   reply,
		Outcome: Outcome(packet[4]),
		Space:   binary.BigEndian.Uint16(packet[6:]),
		Token:   binary.BigEndian.Uint64(packet[8:]),
		QP:      binary.BigEndian.Uint32(packet[16:]),
		QKey:    binary.BigEndian.Uint32(packet[20:]),
	}
	if l.Outcome > Rejected || dataSize > maxData || l.QP > maxQPNumber {
		return Lookup{}, ErrMalformed
	}
	l.PrivateData = packet[lookupHeaderSize:][:dataSize]
	return l, nil
}
