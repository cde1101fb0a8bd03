package cmevents

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// PortSpace is a range of port numbers of its own, as TCP and UDP each have. It also decides an
// id's QP type.
type PortSpace uint16

const (
	// SpaceTCP is for RC connections. Only on iWARP are its ports those of real TCP.
	SpaceTCP PortSpace = 0x0106
	// SpaceUDP is for datagrams and multicast, with DefaultQKey.
	SpaceUDP PortSpace = 0x0111
	// SpaceIPoIB is for datagrams and multicast that use the groups and the qkey of IP over
	// InfiniBand.
	SpaceIPoIB PortSpace = 0x0002
)

// DefaultQKey is the qkey of QPs and groups in [SpaceUDP]: 0x01234567.
const DefaultQKey uint32 = provider.DefaultQKey

func (s PortSpace) isDatagram() bool { return s == SpaceUDP || s == SpaceIPoIB }

// String names the port space.
func (s PortSpace) String() string {
	switch s {
	case SpaceTCP:
		return "TCP"
	case SpaceUDP:
		return "UDP"
	case SpaceIPoIB:
		return "IPoIB"
	default:
		return fmt.Sprintf("PortSpace(%#x)", uint16(s))
	}
}
