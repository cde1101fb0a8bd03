package datagram

import "encoding/binary"

const (
	// MaxRequestData bounds a request's private data, as InfiniBand does.
	MaxRequestData = 180
	// MaxReplyData does so for a reply.
	MaxReplyData = 136
	// LookupSize is the size of every request and reply, so that a forged sender gains no amplification.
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
	kind, order := byte(kindRequest), binary.BigEndian
	if l.Reply {
		kind = kindReply
	}
	b = append(append(b, magic...), Version, kind, byte(l.Outcome), byte(len(l.PrivateData)))
	b = order.AppendUint64(order.AppendUint16(b, l.Space), l.Token)
	b = order.AppendUint32(order.AppendUint32(b, l.QP), l.QKey)
	var data [MaxRequestData]byte
	copy(data[:], l.PrivateData)
	return append(b, data[:]...)
}

// ParseLookup decodes a request, or a reply.
func ParseLookup(packet []byte, reply bool) (Lookup, error) {
	kind, limit := byte(kindRequest), byte(MaxRequestData)
	if reply {
		kind, limit = kindReply, MaxReplyData
	}
	if len(packet) != LookupSize || kindOf(packet) != kind || Outcome(packet[4]) > Rejected || packet[5] > limit || packet[16] != 0 {
		return Lookup{}, ErrMalformed
	}
	order := binary.BigEndian
	return Lookup{
		Reply: reply, Outcome: Outcome(packet[4]), Space: order.Uint16(packet[6:]), Token: order.Uint64(packet[8:]),
		QP: order.Uint32(packet[16:]), QKey: order.Uint32(packet[20:]), PrivateData: packet[lookupHeaderSize:][:packet[5]],
	}, nil
}
