package cmevents

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// These are the statuses with which the lookup of a datagram listener can fail.
const (
	udNoListener = 1
	udRejected   = 2
	udNoQP       = 3
)

// failure returns the error that the event reports, or nil. detail is the provider's own account of
// the failure, or nil. The method runs inside Next, so it must not query the system.
func (e *Event) failure(detail error) error {
	cause := e.cause(detail)
	id := e.ID
	switch e.Type {
	case EventAddrError:
		return id.failed(opResolveAddr, id.addrNotResolved(cmp.Or(cause, ErrAddrNotResolved)))
	case EventRouteError:
		return id.failed(opResolveRoute, routeNotResolved(cmp.Or(cause, ErrRouteNotResolved)))
	case EventConnectError, EventUnreachable, EventRejected:
		return id.failed(id.handshakeOp(), e.handshakeFailure(cause, detail != nil))
	case EventDisconnected:
		if cause == nil {
			return nil
		}
		return id.failed(opDisconnect, id.connectFailure(cause))
	case EventDeviceRemoval:
		text := ErrDeviceRemoved.Error() + "; close all that was made on it"
		return id.failed("use CM id", explain(text, ErrDeviceRemoved, syscall.ENODEV))
	case EventMulticastError:
		return &Error{Op: opJoin, Addr: netip.AddrPortFrom(e.Group, 0), Err: joinFailure(e.Group, cause)}
	default:
		return nil
	}
}

// cause combines the provider's detail with the errno in the event's status. It is nil if there is
// neither.
func (e *Event) cause(detail error) error {
	if e.Status >= 0 {
		return detail
	}
	errno := syscall.Errno(-e.Status)
	if detail == nil {
		return errno
	}
	return explain(detail.Error(), detail, errno)
}

// handshakeFailure decodes an event that ends a handshake. detailed says that cause has the
// provider's own words.
func (e *Event) handshakeFailure(cause error, detailed bool) error {
	if e.Type == EventRejected {
		return e.rejectedFailure(cause, detailed)
	}
	if e.Type == EventUnreachable {
		switch e.Status {
		case udNoListener:
			return e.ID.connectFailure(syscall.ECONNREFUSED)
		case udRejected:
			return e.rejection(RejectByApplication, cause)
		case udNoQP:
			return e.rejection(RejectNoQP, cause)
		}
	}
	switch {
	case cause == nil:
		return errs.Worded(ErrUnreachable, "%v (status %d)", ErrUnreachable, e.Status)
	case e.Type == EventUnreachable:
		err := e.ID.connectFailure(cause)
		return explain(err.Error(), err, ErrUnreachable)
	case !detailed && isAny(cause, syscall.EINVAL, syscall.EPROTO):
		return e.ID.malformedReply(cause)
	default:
		return e.ID.connectFailure(cause)
	}
}

// malformedReply explains a handshake that the device could not make sense of.
func (id *ID) malformedReply(cause error) error {
	err := fmt.Errorf("the handshake failed: %w; is the peer an RDMA program of the same transport?", cause)
	if !id.deviceHas(provider.QuirkSendsNoRTR) {
		return err
	}
	// Without that message, the server cannot know when the dialler is ready for its first one.
	return fmt.Errorf("%w If so, it sent before this driver had read its acceptance; "+
		"dial again, or use the embedded provider", err)
}

// rejectedFailure decodes EventRejected. Its status is a reject reason on InfiniBand and RoCE, and
// a negated errno on iWARP.
func (e *Event) rejectedFailure(cause error, detailed bool) error {
	switch {
	case e.Status == int32(rejectNoListener):
		return e.ID.connectFailure(syscall.ECONNREFUSED)
	case e.Status > 0:
		return e.rejection(RejectReason(e.Status), cause)
	case len(e.PrivateData) == 0 && errors.Is(cause, e.ID.closedPortErrno()):
		return e.ID.connectFailure(explain(cause.Error(), cause, syscall.ECONNREFUSED))
	case detailed:
		return explain(fmt.Sprintf("%v: %v", ErrRejected, cause), e.rejection(RejectByApplication, cause))
	default:
		return e.rejection(RejectByApplication, cause)
	}
}

// rejection returns an error that holds a *RejectError with the event's private data, and matches
// cause.
func (e *Event) rejection(reason RejectReason, cause error) error {
	err := &RejectError{Reason: reason, PrivateData: e.PrivateData}
	text := err.Error()
	if err.Unexplained() {
		text += ", or by its kernel, as no reason came with it; " +
			"is the server's port bound to another of its addresses, or its backlog full?"
	}
	return explain(text, err, cause)
}

// closedPortErrno returns the errno with which the id's iWARP device reports a dial to a closed
// port. NICs give ECONNRESET for a closed port, and ECONNREFUSED for an application's refusal.
// Devices that use the host's TCP have it the other way round.
func (id *ID) closedPortErrno() syscall.Errno {
	if id.inner.Route().Device == nil || id.deviceHas(provider.QuirkHostTCP) {
		return syscall.ECONNREFUSED
	}
	return syscall.ECONNRESET
}

// deviceHas reports whether the id has a device, and that device has the quirk.
func (id *ID) deviceHas(quirk provider.Quirks) bool {
	device := id.inner.Route().Device
	if device == nil {
		return false
	}
	info := device.Info()
	return info.Quirks().Has(quirk)
}

// connectFailure explains an errno of the handshake, whether an event or the call itself reported
// it.
func (id *ID) connectFailure(cause error) error {
	switch {
	case errors.Is(cause, syscall.ECONNREFUSED):
		text := ErrNoListener.Error() + "; is the server running, on that address and port?"
		return explain(text, ErrNoListener, cause)
	case errors.Is(cause, syscall.ETIMEDOUT):
		text := "timed out: no answer" + id.onDevice() + "; is the peer up, and does a firewall let RDMA through?"
		return explain(text, ErrUnreachable, cause)
	case isAny(cause, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.EHOSTDOWN, syscall.ENETDOWN):
		text := fmt.Sprintf("%v%s: %v; is the peer up, and the link?", ErrUnreachable, id.onDevice(), cause)
		return explain(text, ErrUnreachable, cause)
	default:
		return cause
	}
}

// onDevice returns a phrase such as " on rxe0" for an error, or "" if the id has no device.
func (id *ID) onDevice() string {
	if device := id.Device(); device != nil {
		return " on " + device.String()
	}
	return ""
}

func (id *ID) addrNotResolved(cause error) error {
	text := cause.Error()
	switch {
	case isAny(cause, syscall.ETIMEDOUT, syscall.EHOSTUNREACH):
		return explain("timed out: no answer"+id.onDevice()+"; is the peer up and on this subnet?",
			ErrAddrNotResolved, ErrUnreachable, syscall.ETIMEDOUT, cause)
	case isAny(cause, syscall.ENODEV, syscall.EADDRNOTAVAIL):
		text = "the route to it leaves by an interface with no active RDMA device; " +
			"compare `ip route get` with `rdma link`"
	case isAny(cause, syscall.ENETUNREACH, syscall.ENETDOWN):
		text = "this host has no route to it; check the address, `ip route`, and that the link is up"
	}
	return explain(text, ErrAddrNotResolved, cause)
}

func routeNotResolved(cause error) error {
	text := cause.Error() + "; is the link up and, on InfiniBand, a subnet manager running?"
	return explain(text, ErrRouteNotResolved, cause)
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
