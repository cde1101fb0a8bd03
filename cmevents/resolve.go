package cmevents

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const defaultResolveTimeout = 2 * time.Second

// ResolveAddr starts the search for the device that leads to dst. [EventAddrResolved] or
// [EventAddrError] follows. The destination may be a multicast group, or a wildcard, which stands
// for this host. A zero src means any source, and a zero timeout means 2 s.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	src, dst = unmap(src), unmap(dst)
	if dst.Addr().IsUnspecified() {
		dst = netip.AddrPortFrom(id.thisHost(dst.Addr(), src.Addr()), dst.Port())
	}
	if err := id.checkResolveAddr(src, dst); err != nil {
		return &Error{Op: opResolveAddr, Addr: dst, Err: err}
	}
	// The event names the target and can be fetched before the call returns, so store it first.
	previous := id.target.Swap(&dst)
	if err := id.inner.ResolveAddr(src, dst, resolveTimeout(timeout)); err != nil {
		id.target.Store(previous)
		return &Error{Op: opResolveAddr, Addr: dst, Err: id.resolveFailure(src, err)}
	}
	return nil
}

func (id *ID) checkResolveAddr(src, dst netip.AddrPort) error {
	err := id.checkAddr(dst.Addr())
	switch {
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return explain(err.Error(), ErrAddrNotResolved, err)
	case err != nil:
		return err
	case lacksZone(dst.Addr()) && !src.IsValid() && !id.LocalAddr().IsValid():
		return explain(errNoZone.Error(), ErrAddrNotResolved, errNoZone)
	case src.IsValid() && src.Addr().Is4() != dst.Addr().Is4():
		return errs.Invalid("the source %s is of another IP family", src.Addr())
	}
	return nil
}

// thisHost returns the address that a dial to a wildcard goes to. If the devices serve the loopback
// address, it is the result, as in package net. Otherwise the result is the first of these that has
// the wildcard's IP family: the dial's source, the id's bound address, and the addresses of the
// active ports. If none has, the result is the loopback address, which checkAddr then refuses.
func (id *ID) thisHost(wildcard, source netip.Addr) netip.Addr {
	c := id.channel.Load()
	if !c.usesSockets() {
		candidates := []netip.Addr{source, id.LocalAddr().Addr()}
		for _, port := range c.ports() {
			if port.State == verbs.PortActive {
				candidates = append(candidates, port.Addrs...)
			}
		}
		for _, addr := range candidates {
			if addr.IsValid() && !addr.IsUnspecified() && addr.Is4() == wildcard.Is4() {
				return addr
			}
		}
	}
	if wildcard.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}

// resolveFailure explains an error that the provider's ResolveAddr returned at once.
func (id *ID) resolveFailure(src netip.AddrPort, err error) error {
	switch {
	case src.IsValid() && isAny(err, syscall.EADDRINUSE, syscall.EADDRNOTAVAIL, syscall.ENODEV, syscall.EACCES):
		return fmt.Errorf("from %s: %w", src, id.localAddrFailure(src, err))
	case isAny(err, syscall.ENODEV, syscall.EADDRNOTAVAIL, syscall.ENETUNREACH, syscall.ENETDOWN, syscall.EHOSTUNREACH):
		return fmt.Errorf("%w; %s", id.addrNotResolved(err), usableAddrs(id.channel.Load().ports()))
	default:
		return withOrderHint(err, "only a new or bound id can resolve an address")
	}
}

func resolveTimeout(timeout time.Duration) time.Duration {
	return max(cmp.Or(timeout, defaultResolveTimeout), time.Millisecond)
}

// ResolveRoute starts the search for a path to the resolved address. [EventRouteResolved] or
// [EventRouteError] follows. A zero timeout means 2 s.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	err := id.inner.ResolveRoute(resolveTimeout(timeout))
	if isAny(err, syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.ENETDOWN, syscall.ENODEV) {
		err = id.routeFailure(err)
	}
	return id.failed(opResolveRoute, withOrderHint(err, "call it once, after EventAddrResolved"))
}

// routeFailure explains an error of ResolveRoute. If the id's port is not active, it says so.
func (id *ID) routeFailure(err error) error {
	ports := id.channel.Load().ports()
	for _, port := range ports {
		if port.device == id.Device() && port.Number == id.Port() && port.State != verbs.PortActive {
			return port.notActive(ports, routeNotResolved(err))
		}
	}
	return routeNotResolved(err)
}
