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
	// ErrWouldBlock means that nothing was taken, since the send queue is full or
	// the group is being joined again. OnWritable follows. It is [qpactor.ErrWouldBlock].
	ErrWouldBlock = qpactor.ErrWouldBlock
	// ErrTooLarge means that a datagram is above the MTU. It is [qpactor.ErrTooLarge].
	ErrTooLarge = qpactor.ErrTooLarge
	// ErrNotGroup means that an address is not that of a multicast group.
	ErrNotGroup = errors.New("not a multicast group; groups are in 224.0.0.0/4 and ff00::/8")
	// ErrJoined means that the endpoint is already in the group, or is joining it.
	ErrJoined = multicast.ErrJoined
	// ErrNotJoined means that the endpoint is not in the group, or has left it.
	ErrNotJoined = multicast.ErrNotJoined
)

func failed(op string, group netip.Addr, cause error) error {
	if step, ok := cause.(*cmevents.Error); ok && step.Addr.Addr() == group { //nolint:errorlint // Only a direct cause repeats the address.
		return cause
	}
	return &qpactor.Error{Op: fmt.Sprintf("%s %s", op, group), Err: cause}
}

func parseGroup(op, text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil {
		return addr, &qpactor.Error{Op: fmt.Sprintf("%s %q", op, text), Err: fmt.Errorf("that is no IP address, so it is %w", ErrNotGroup)}
	}
	if addr = addr.Unmap().WithZone(""); !addr.IsMulticast() {
		return addr, failed(op, addr, fmt.Errorf("that is a unicast address, %w", ErrNotGroup))
	}
	return addr, nil
}
