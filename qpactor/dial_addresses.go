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
	"github.com/rdmaloop/rdmaloop/internal/errs"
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
	if s.limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, s.limit, handshakeLimitError(s.limit))
		defer cancel()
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
			return addrs[0], errs.Worded(errors.Join(failures, ctx.Err()), "%v", failures)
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

// settlesDial reports whether a failure leaves no reason to try another address: a
// server that has room has said no, or the loop has ended.
func settlesDial(err error) bool {
	return isRefusal(err) && !errors.Is(err, ErrOverloaded) || errors.Is(err, net.ErrClosed)
}

// Refused reports whether a dial reached a server, which said no. That is not certain of a
// rejection that carries no data, since a kernel or a server that hangs up gives the same.
func (e *Error) Refused() bool { return isRefusal(e.Err) }

func isRefusal(err error) bool {
	if errors.Is(err, ErrOverloaded) || errors.Is(err, ErrNotManaged) || errors.Is(err, ErrProtocol) {
		return true
	}
	if _, fromCM := errors.AsType[*cmevents.Error](err); !fromCM {
		// It is dialError's reading of a managed listener's own words, if it is a rejection at all.
		return errors.Is(err, cmevents.ErrRejected)
	}
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	return rejected && slices.ContainsFunc(rejection.PrivateData, func(b byte) bool { return b != 0 })
}
