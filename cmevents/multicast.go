package cmevents

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// JoinConfig describes a membership. The zero value is a full one.
type JoinConfig struct {
	// SendOnly joins to send, and receives nothing from the group.
	SendOnly bool
}

// Join starts to join a multicast group. The id must be a datagram id with a
// device, from Bind or ResolveAddr, that has not resolved a route.
// [EventMulticastJoin] or [EventMulticastError] follows. The id's QP, if it has
// one by then, is attached before the event; members hear their own datagrams.
func (id *ID) Join(group netip.Addr, config JoinConfig) error {
	group = group.Unmap()
	var err error
	switch device := id.Device(); {
	case !group.IsMulticast():
		err = invalid("that is not a multicast address; groups are in 224.0.0.0/4 and ff00::/8")
	case !id.space.datagram():
		err = invalid("an id in port space %s cannot join; use SpaceUDP", id.space)
	case device != nil && !device.Info().Capabilities.Has(verbs.CapMulticast):
		err = explain(fmt.Sprintf("%s (%s) does not support multicast", device, device.Info().Transport), errors.ErrUnsupported)
	default:
		if err = id.inner.Join(group, config.SendOnly); err == nil {
			return nil
		}
		err = inOrder(joinFailure(group, err), "join after Bind to a device's address or EventAddrResolved, and before ResolveRoute")
	}
	return &Error{Op: opJoin, Addr: netip.AddrPortFrom(group, 0), Err: err}
}

// Leave ends a membership or a pending join, and detaches the id's QP.
// Datagrams that have already arrived still complete.
func (id *ID) Leave(group netip.Addr) error {
	group = group.Unmap()
	err := id.inner.Leave(group)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		err = explain("the id has not joined it", err)
	}
	if err != nil {
		return &Error{Op: "leave group", Addr: netip.AddrPortFrom(group, 0), Err: err}
	}
	return nil
}
