package mcast

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

var (
	// ErrWouldBlock means that a datagram was not accepted, because the send queue is full or the
	// group is being joined again. OnWritable follows. It is [qpactor.ErrWouldBlock].
	ErrWouldBlock = qpactor.ErrWouldBlock
	// ErrTooLarge means that a datagram is larger than the MTU. It is [qpactor.ErrTooLarge].
	ErrTooLarge = qpactor.ErrTooLarge
	// ErrNotGroup means that an address is not that of a multicast group.
	ErrNotGroup = errors.New("not a multicast group; groups are in 224.0.0.0/4 and ff00::/8")
	// ErrJoined means that the endpoint is already in the group, or is joining it.
	ErrJoined = multicast.ErrJoined
	// ErrNotJoined means that the endpoint is not in the group, or has left it.
	ErrNotJoined = multicast.ErrNotJoined
)

// These name the operation in an error.
const (
	opJoin    = "join group"
	opLeave   = "leave group"
	opPublish = "publish to group"
	opStay    = "stay in group"
)

// groupError adds the operation and the group to cause, unless cause is an error of the CM that
// names the group already.
func groupError(op string, group netip.Addr, cause error) error {
	cmError, ok := cause.(*cmevents.Error) //nolint:errorlint // Only a direct cause repeats the address.
	if ok && cmError.Addr.Addr() == group {
		return cause
	}
	return &qpactor.Error{Op: fmt.Sprintf("%s %s", op, group), Err: cause}
}

// parseGroup returns the address of the group in text, without a zone, and as IPv4 if it is mapped.
func parseGroup(op, text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		cause := fmt.Errorf("that is no IP address, so it is %w", ErrNotGroup)
		return addr, &qpactor.Error{Op: fmt.Sprintf("%s %q", op, text), Err: cause}
	}
	addr = addr.Unmap().WithZone("")
	if !addr.IsMulticast() {
		return addr, groupError(op, addr, fmt.Errorf("that is a unicast address, %w", ErrNotGroup))
	}
	return addr, nil
}
