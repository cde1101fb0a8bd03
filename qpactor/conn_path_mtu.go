package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// On RoCE, the CM takes a connection's packet size from the dialler's port alone. If the acceptor's
// port or a switch takes less, small messages pass, and the first large one looks like the peer's
// failure. Managed connections agree on a size that both ports take. That does not help a raw
// connection, or against a switch, so this file also adds a hint to the error.

// ethernetPacket is the largest RoCE packet that fits Ethernet's usual MTU of 1500.
const ethernetPacket = 1024

// findPacketSize asks the port for the size that a managed acceptor tells the dialler. It may
// block.
func (c *Conn) findPacketSize() (err error) {
	if c.managed && c.device.Info.Transport == provider.TransportIB {
		c.handshake.packetSize, err = handle.Get[provider.Device](c.device.Verbs).ActiveMTU(c.id.Port())
	}
	return err
}

// packetSizes is the size of a connection's packets, and the largest that its own port takes.
type packetSizes struct{ path, port int }

// queryPacketSizes returns the zero value unless the connection is on RoCE, with packets that are
// larger than every Ethernet carries. It may block.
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
	return packetSizes{path: attr.PathMTU, port: port.ActiveMTU}
}

// suspectMTULocked adds a hint to a cause that blames the peer, if the MTU may be at fault instead.
func (c *Conn) suspectMTULocked(cause error) error {
	sizes := c.teardown.packets
	if sizes.path == 0 || errors.Is(cause, ErrAborted) {
		return cause
	}
	peerSeemsDead := errors.Is(cause, ErrPeerDead)
	if !peerSeemsDead && !errors.Is(cause, ErrReset) {
		return cause
	}
	mayHaveSentLarge := c.outbox.bytes > ethernetPacket
	hasReceivedLarge := c.inbox.bytes > c.inbox.messages*ethernetPacket
	switch {
	case sizes.path > sizes.port:
		return fmt.Errorf("%w (the likely cause is the MTU: the dialler chose packets of %d bytes, "+
			"and this port takes %d, so give both interfaces one MTU)", cause, sizes.path, sizes.port)
	case peerSeemsDead || (mayHaveSentLarge && !hasReceivedLarge):
		return fmt.Errorf("%w (if only large messages fail, the cause is the MTU: this connection's packets "+
			"have %d bytes, which the peer's interface and every switch must take)", cause, sizes.path)
	}
	return cause
}
