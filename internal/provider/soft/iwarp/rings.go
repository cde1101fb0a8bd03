package iwarp

import (
	"encoding/binary"
	"net/netip"
)

const (
	// ringStepSize is the size of OpRingStep's payload: a kind, a reason, two bytes of padding, the
	// mailbox's name and secret, and the two ends of the TCP connection.
	ringStepSize = ringStepHeaderSize + 2*ringTokenSize + 2*ringAddrSize

	ringStepHeaderSize = 4
	ringTokenSize      = 16
	ringAddrSize       = 16 + 2
)

// RingStepKind names a step by which a stream moves to rings in shared memory, or back.
type RingStepKind uint8

// The steps, in the order in which they come.
const (
	// RingInvite is from the server, and says where to send the rings.
	RingInvite RingStepKind = iota + 1
	// RingOffer is from the client, which has sent the rings.
	RingOffer
	// RingDecline takes the place of any of the other steps before the server's RingSwitch.
	RingDecline
	// RingSwitch says that the sender's next byte is in its ring. The server sends it first.
	RingSwitch
	// RingLeave means nothing in itself. Any byte on the socket tells the reader that the sender
	// has finished with its ring, and this step makes sure that there is one.
	RingLeave
)

// RingStep is the payload of OpRingStep.
type RingStep struct {
	Kind RingStepKind
	// Reason belongs to RingDecline.
	Reason uint8
	// The remaining fields belong to RingInvite. The addresses are as the server sees them, and
	// travel without their zones.
	Name, Secret   [ringTokenSize]byte
	Server, Client netip.AddrPort
}

// Append adds r's encoding to b.
func (r RingStep) Append(b []byte) []byte {
	b = append(b, byte(r.Kind), r.Reason, 0, 0)
	b = append(b, r.Name[:]...)
	b = append(b, r.Secret[:]...)
	for _, addr := range [...]netip.AddrPort{r.Server, r.Client} {
		ip := addr.Addr().As16()
		b = append(b, ip[:]...)
		b = binary.BigEndian.AppendUint16(b, addr.Port())
	}
	return b
}

// RingStep decodes the payload of an OpRingStep.
func (s *Segment) RingStep() RingStep {
	tokens := s.Payload[ringStepHeaderSize:]
	addrs := tokens[2*ringTokenSize:]
	return RingStep{
		Kind:   RingStepKind(s.Payload[0]),
		Reason: s.Payload[1],
		Name:   [ringTokenSize]byte(tokens),
		Secret: [ringTokenSize]byte(tokens[ringTokenSize:]),
		Server: parseRingAddr(addrs),
		Client: parseRingAddr(addrs[ringAddrSize:]),
	}
}

// IsRingSwitch reports whether s holds a RingSwitch.
func (s *Segment) IsRingSwitch() bool {
	return s.Opcode == OpRingStep && RingStepKind(s.Payload[0]) == RingSwitch
}

func parseRingAddr(b []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
}
