package cmevents

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// The statuses of a failed datagram lookup.
const (
	udNoListener = 1
	udRejected   = 2
	udNoQP       = 3
)

// failure decodes the event's status. It runs inside Next, so it asks the system nothing.
func (e *Event) failure(detail error) error {
	cause := detail
	if e.Status < 0 {
		if errno := syscall.Errno(-e.Status); detail == nil {
			cause = errno
		} else {
			cause = explain(detail.Error(), detail, errno)
		}
	}
	id := e.ID
	switch e.Type {
	case EventAddrError:
		return id.failed(opResolveAddr, id.addrNotResolved(cmp.Or(cause, ErrAddrNotResolved)))
	case EventRouteError:
		return id.failed(opResolveRoute, routeNotResolved(cmp.Or(cause, ErrRouteNotResolved)))
	case EventConnectError, EventUnreachable, EventRejected:
		return id.failed(id.handshake(), e.handshakeFailure(cause, detail != nil))
	case EventDisconnected:
		if cause == nil {
			return nil
		}
		return id.failed("disconnect from", id.connectFailure(cause))
	case EventDeviceRemoval:
		return id.failed("use CM id", explain(ErrDeviceRemoved.Error()+"; close all that was made on it", ErrDeviceRemoved, syscall.ENODEV))
	case EventMulticastError:
		return &Error{Op: opJoin, Addr: netip.AddrPortFrom(e.Group, 0), Err: joinFailure(e.Group, cause)}
	default:
		return nil
	}
}

func (e *Event) handshakeFailure(cause error, detailed bool) error {
	rejected := func(reason RejectReason) error {
		err := &RejectError{Reason: reason, PrivateData: e.PrivateData}
		if err.Unexplained() {
			return explain(err.Error()+", or by its kernel, as no reason came with it; "+
				"is the server's port bound to another of its addresses, or its backlog full?", err, cause)
		}
		return explain(err.Error(), err, cause)
	}
	switch {
	case e.Type == EventUnreachable && e.Status == udNoListener, e.Type == EventRejected && e.Status == int32(rejectNoListener):
		return e.ID.connectFailure(syscall.ECONNREFUSED)
	case e.Type == EventUnreachable && e.Status == udRejected:
		return rejected(RejectByApplication)
	case e.Type == EventUnreachable && e.Status == udNoQP:
		return rejected(RejectNoQP)
	case e.Type == EventRejected && e.Status > 0:
		return rejected(RejectReason(e.Status))
	case e.Type == EventRejected && len(e.PrivateData) == 0 && errors.Is(cause, e.ID.closedPortErrno()):
		return e.ID.connectFailure(explain(cause.Error(), cause, syscall.ECONNREFUSED))
	case e.Type == EventRejected && detailed:
		return explain(fmt.Sprintf("%v: %v", ErrRejected, cause), rejected(RejectByApplication))
	case e.Type == EventRejected:
		return rejected(RejectByApplication)
	case cause == nil:
		return explain(fmt.Sprintf("%v (status %d)", ErrUnreachable, e.Status), ErrUnreachable)
	case e.Type == EventUnreachable:
		err := e.ID.connectFailure(cause)
		return explain(err.Error(), err, ErrUnreachable)
	case e.Type == EventConnectError && !detailed && isAny(cause, syscall.EINVAL, syscall.EPROTO):
		return fmt.Errorf("the handshake failed: %w; is the peer an RDMA program of the same transport?", cause)
	default:
		return e.ID.connectFailure(cause)
	}
}

// closedPortErrno is the status by which an iWARP device rejects a dial to a
// closed port. NICs say ECONNRESET for that, and ECONNREFUSED for an
// application's refusal. Devices built on the host's TCP have it the other way round.
func (id *ID) closedPortErrno() syscall.Errno {
	if device := id.inner.Route().Device; device != nil {
		if info := device.Info(); !info.Quirks().Has(provider.QuirkHostTCP) {
			return syscall.ECONNRESET
		}
	}
	return syscall.ECONNREFUSED
}

// connectFailure words an errno of the handshake, from an event or from the call itself.
func (id *ID) connectFailure(cause error) error {
	switch {
	case errors.Is(cause, syscall.ECONNREFUSED):
		return explain(ErrNoListener.Error()+"; is the server running, on that address and port?", ErrNoListener, cause)
	case errors.Is(cause, syscall.ETIMEDOUT):
		return explain("timed out: no answer"+id.via()+"; is the peer up, and does a firewall let RDMA through?", ErrUnreachable, cause)
	case isAny(cause, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.EHOSTDOWN, syscall.ENETDOWN):
		return explain(fmt.Sprintf("%v%s: %v; is the peer up, and the link?", ErrUnreachable, id.via(), cause), ErrUnreachable, cause)
	default:
		return cause
	}
}

func (id *ID) via() string {
	if device := id.Device(); device != nil {
		return " on " + device.String()
	}
	return ""
}

func (id *ID) addrNotResolved(cause error) error {
	text := cause.Error()
	switch {
	case isAny(cause, syscall.ETIMEDOUT, syscall.EHOSTUNREACH):
		return explain("timed out: no answer"+id.via()+"; is the peer up and on this subnet?",
			ErrAddrNotResolved, ErrUnreachable, syscall.ETIMEDOUT, cause)
	case isAny(cause, syscall.ENODEV, syscall.EADDRNOTAVAIL):
		text = "the route to it leaves by an interface with no active RDMA device; compare `ip route get` with `rdma link`"
	case isAny(cause, syscall.ENETUNREACH, syscall.ENETDOWN):
		text = "this host has no route to it; check the address, `ip route`, and that the link is up"
	}
	return explain(text, ErrAddrNotResolved, cause)
}

func routeNotResolved(cause error) error {
	return explain(cause.Error()+"; is the link up and, on InfiniBand, a subnet manager running?", ErrRouteNotResolved, cause)
}

// errKernelUnsupported is the kernel's own ENOTSUPP, which has no name in user space.
const errKernelUnsupported = syscall.Errno(524)

func joinFailure(group netip.Addr, cause error) error {
	switch {
	case cause == nil:
		return explain("the membership was lost; leave the group and join it again", syscall.ENETRESET)
	case errors.Is(cause, errKernelUnsupported) && group.Is6():
		return explain("RoCEv2 has no IPv6 groups; use an IPv4 group", errors.ErrUnsupported, cause)
	default:
		return cause
	}
}
