package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ethernetPacket is the largest RoCE packet that fits Ethernet's usual MTU of 1500.
const ethernetPacket = 1024

// findPacketSize learns what a managed acceptor tells the dialler of its port. It may block.
func (c *Conn) findPacketSize() (err error) {
	if c.managed && c.device.Info.Transport == provider.TransportIB {
		c.handshake.packetSize, err = handle.Get[provider.Device](c.device.Verbs).ActiveMTU(c.id.Port())
	}
	return err
}

// packetSizes is what a connection on RoCE sends, and what its own port takes. Unless both ends agree on it,
// the dialler's port alone sets the first. Where it is too large, small messages pass and a large one looks like the peer's failure.
type packetSizes struct{ path, port int }

// queryPacketSizes gives zeros unless packets are larger than any Ethernet is sure to carry. It may block.
func (c *Conn) queryPacketSizes() packetSizes {
	device := c.device.Verbs
	if device.Info().Transport == verbs.TransportIWARP {
		return packetSizes{}
	}
	attr, err := c.link.QP.Query()
	if err != nil || attr.PathMTU <= ethernetPacket {
		return packetSizes{}
	}
	port, err := device.Port(c.id.Port())
	if err != nil || port.LinkLayer != verbs.LinkEthernet {
		return packetSizes{}
	}
	return packetSizes{attr.PathMTU, port.ActiveMTU}
}

// suspectMTULocked adds to a cause that blames the peer, where the path may be at fault.
func (c *Conn) suspectMTULocked(cause error) error {
	sizes, dead := c.teardown.packets, errors.Is(cause, ErrPeerDead)
	if sizes.path == 0 || errors.Is(cause, ErrAborted) || !dead && !errors.Is(cause, ErrReset) {
		return cause
	}
	sentLarge, gotLarge := c.outbox.bytes > ethernetPacket, c.inbox.bytes > c.inbox.messages*ethernetPacket
	switch {
	case sizes.path > sizes.port:
		return fmt.Errorf("%w (the likely cause is the MTU: the dialler chose packets of %d bytes, and this port takes %d, "+
			"so give both interfaces one MTU)", cause, sizes.path, sizes.port)
	case dead || sentLarge && !gotLarge:
		return fmt.Errorf("%w (if only large messages fail, the cause is the MTU: this connection's packets have %d bytes, "+
			"which the peer's interface and every switch must take)", cause, sizes.path)
	}
	return cause
}
