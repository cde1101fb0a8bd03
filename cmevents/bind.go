package cmevents

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// firstUnprivilegedPort is the lowest port that any process may bind.
const firstUnprivilegedPort = 1024

// Bind gives the id a local address, which is a wildcard or one of [verbs.PortInfo.Addrs]. Port 0
// picks a free port. An id on :: takes IPv4 too, unless [ID.SetIPv6Only] says otherwise, and
// reports IPv4 addresses unmapped.
//
// A port that is taken gives [syscall.EADDRINUSE]. An address that no device has gives
// [syscall.EADDRNOTAVAIL], in an error that lists the addresses that would do.
func (id *ID) Bind(addr netip.AddrPort) error {
	const op = "bind"
	addr = unmap(addr)
	if err := id.checkAddr(addr.Addr()); err != nil {
		return &Error{Op: op, Addr: addr, Err: err}
	}
	if err := id.bind(addr); err != nil {
		return &Error{Op: op, Addr: addr, Err: id.bindFailure(addr, err, "an id is bound once, before anything else")}
	}
	return nil
}

// Listen makes a bound id take connect requests. The backlog limits the requests that have not yet
// been fetched from the channel. Zero means the system's maximum.
func (id *ID) Listen(backlog int) error {
	err := id.onBoth(func(inner provider.ID) error { return inner.Listen(backlog) })
	if err == nil {
		return nil
	}
	addr := id.LocalAddr()
	err = id.bindFailure(addr, err, "only an id that is just bound can listen")
	return &Error{Op: "listen on", Addr: addr, Err: err}
}

// bindFailure explains an error of Bind or Listen. An EINVAL with no other cause means that the
// call came out of order. The error then quotes rule, which says when the call is allowed.
func (id *ID) bindFailure(addr netip.AddrPort, err error, rule string) error {
	switch {
	case !errors.Is(err, syscall.EINVAL):
		return id.localAddrFailure(addr, err)
	case lacksZone(addr.Addr()):
		return errNoZone
	case id.space == SpaceIPoIB && !id.LocalAddr().IsValid():
		return explain("the IPoIB port space needs an address on an InfiniBand link; on RoCE use SpaceUDP",
			errors.ErrUnsupported, err)
	}
	return withOrderHint(err, rule)
}

var errPortInUse = errs.Worded(syscall.EADDRINUSE,
	"the port is in use; stop its owner (see `rdma resource show cm_id` and `ss -tulp`) or choose another")

// localAddrFailure explains why a local address cannot be used. The kernel gives the same errno for
// several causes, so it looks at the host's ports to tell them apart.
func (id *ID) localAddrFailure(addr netip.AddrPort, err error) error {
	privileged := addr.Port() != 0 && addr.Port() < firstUnprivilegedPort
	switch {
	case privileged && errors.Is(err, syscall.EACCES):
		return explain("ports below 1024 need privilege; choose a higher one, or grant CAP_NET_BIND_SERVICE", err)
	case errors.Is(err, syscall.EADDRINUSE):
		return errPortInUse
	case !isAny(err, syscall.EADDRNOTAVAIL, syscall.ENODEV, syscall.ENETDOWN, syscall.ENETUNREACH):
		return err
	}
	ports := id.channel.Load().ports()
	owner := slices.IndexFunc(ports, func(p localPort) bool { return p.hasAddr(addr.Addr()) })
	switch {
	case owner >= 0 && ports[owner].State != verbs.PortActive:
		return ports[owner].notActive(ports, err)
	case owner < 0 && !addr.Addr().IsUnspecified():
		return explain("no RDMA device has that address; "+usableAddrs(ports), syscall.EADDRNOTAVAIL, err)
	case errors.Is(err, syscall.EADDRNOTAVAIL) && addr.Port() != 0:
		// The kernel gives this errno for a clash of two ids if either is bound to the wildcard.
		return errPortInUse
	}
	return err
}
