package cmevents

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// JoinConfig describes a membership. With the zero value the member both sends and receives.
type JoinConfig struct {
	// SendOnly makes a member that sends to the group, and receives nothing from it.
	SendOnly bool
}

// Join starts joining a multicast group. [EventMulticastJoin] or [EventMulticastError] follows. The
// id must be a datagram id that has a device, from Bind or ResolveAddr, and that has not resolved a
// route.
//
// If the id has a QP when the join completes, the QP is attached to the group before the event is
// reported. Members receive their own datagrams too.
func (id *ID) Join(group netip.Addr, config JoinConfig) error {
	group = group.Unmap()
	if err := id.join(group, config); err != nil {
		return &Error{Op: opJoin, Addr: netip.AddrPortFrom(group, 0), Err: err}
	}
	return nil
}

func (id *ID) join(group netip.Addr, config JoinConfig) error {
	device := id.Device()
	switch {
	case !group.IsMulticast():
		return errs.Invalid("that is not a multicast address; groups are in 224.0.0.0/4 and ff00::/8")
	case !id.space.isDatagram():
		return errs.Invalid("an id in port space %s cannot join; use SpaceUDP", id.space)
	case device != nil && !device.Info().Capabilities.Has(verbs.CapMulticast):
		return errs.Worded(errors.ErrUnsupported, "%s (%s) does not support multicast", device, device.Info().Transport)
	}
	if err := id.inner.Join(group, config.SendOnly); err != nil {
		return withOrderHint(joinFailure(group, err),
			"join after Bind to a device's address or EventAddrResolved, and before ResolveRoute")
	}
	return nil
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
