package qpactor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
)

// leastShare is the least time that one of a name's addresses gets, as in package net.
const leastShare = 2 * time.Second

// search finds which of a name's addresses answers. It tries one at a time,
// because a request is more than a TCP handshake: the server's OnRequest sees each.
type search struct {
	family cmevents.Family
	// from is the address to dial from, if one was given.
	from netip.Addr
	// limit is Config.HandshakeTimeout.
	limit time.Duration
}

// run calls try for each address until one gets an answer. It returns the address that its result is about.
func (s search) run(ctx context.Context, l *loop.Loop, address string, try func(context.Context, netip.AddrPort) error) (netip.AddrPort, error) {
	if err := reactorOf(l).MayWait(); err != nil {
		return netip.AddrPort{}, err
	}
	addrs, err := cmevents.ResolveAll(ctx, s.family, address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	// If none suits the source, the attempt says so.
	unsuited := func(to netip.AddrPort) bool { return s.from.IsValid() && s.from.Unmap().Is4() != to.Addr().Is4() }
	if suited := slices.DeleteFunc(slices.Clone(addrs), unsuited); len(suited) > 0 {
		addrs = suited
	}
	if s.limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, s.limit, handshakeLimit(s.limit))
		defer cancel()
	}
	if len(addrs) == 1 {
		return addrs[0], try(ctx, addrs[0])
	}
	var failures error
	for i, addr := range addrs {
		share, cancel := shareOf(ctx, len(addrs)-i)
		err := try(share, addr)
		cancel()
		switch {
		case err == nil || settlesDial(err):
			return addr, err
		case failures == nil:
			failures = err
		default:
			failures = fmt.Errorf("%w (then tried %v: %w)", failures, addr, err)
		}
		if ctx.Err() != nil {
			// The end may have come just after the attempt's own failure.
			return addrs[0], &kindError{failures.Error(), errors.Join(failures, ctx.Err())}
		}
	}
	return addrs[0], failures
}

// shareOf divides the time that ctx has left among the addresses that are.
func shareOf(ctx context.Context, addresses int) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok || addresses == 1 {
		return context.WithCancel(ctx)
	}
	share := max(time.Until(deadline)/time.Duration(addresses), leastShare)
	return context.WithTimeoutCause(ctx, share, fmt.Errorf("this address's share of the time is %v", share.Round(time.Millisecond)))
}

// settlesDial reports whether a failure leaves no reason to try another address: the server has answered, or the loop has ended.
func settlesDial(err error) bool {
	if rejection, ok := errors.AsType[*cmevents.RejectError](err); ok && rejection.Unexplained() {
		return false
	}
	return slices.ContainsFunc([]error{cmevents.ErrRejected, ErrNotManaged, ErrProtocol, net.ErrClosed},
		func(answer error) bool { return errors.Is(err, answer) })
}
