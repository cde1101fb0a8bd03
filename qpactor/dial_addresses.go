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
)

// leastShare is the least time that one of a name's addresses gets, as in package net.
const leastShare = 2 * time.Second

// tryFunc dials one address.
type tryFunc func(ctx context.Context, remote netip.AddrPort) error

// tryAddresses looks up "host:port", and calls try for its addresses until one gives an answer. It
// returns the address that its result is about.
func (d *dialer) tryAddresses(ctx context.Context, address string, try tryFunc) (netip.AddrPort, error) {
	if err := reactorOf(d.loop).MayWait(); err != nil {
		return netip.AddrPort{}, err
	}
	if d.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, d.timeout, handshakeLimitError(d.timeout))
		defer cancel()
	}
	addrs, err := cmevents.ResolveAll(ctx, d.family, address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	addrs = d.inSourceFamily(addrs)
	if len(addrs) == 1 {
		return addrs[0], try(ctx, addrs[0])
	}
	return tryInTurn(ctx, addrs, try)
}

// inSourceFamily returns the addresses that are in the same IP family as the one to dial from. If
// there are none it returns them all, so that the attempt fails with an error that says why.
func (d *dialer) inSourceFamily(addrs []netip.AddrPort) []netip.AddrPort {
	if !d.from.IsValid() {
		return addrs
	}
	differs := func(to netip.AddrPort) bool { return d.from.Unmap().Is4() != to.Addr().Is4() }
	suited := slices.DeleteFunc(slices.Clone(addrs), differs)
	if len(suited) == 0 {
		return addrs
	}
	return suited
}

// tryInTurn tries one address at a time. It does not race them as package net does, because a
// request is more than a TCP handshake: the server's OnRequest sees each one.
func tryInTurn(ctx context.Context, addrs []netip.AddrPort, try tryFunc) (netip.AddrPort, error) {
	var failures error
	for i, addr := range addrs {
		share, cancel := shareOf(ctx, len(addrs)-i)
		err := try(share, addr)
		cancel()
		if err == nil || settlesDial(err) {
			return addr, err
		}
		if failures == nil {
			failures = err
		} else {
			failures = fmt.Errorf("%w (then tried %v: %w)", failures, addr, err)
		}
		if ctx.Err() != nil {
			// The context may have ended just after the attempt failed for a reason of its own.
			return addrs[0], errs.Worded(errors.Join(failures, ctx.Err()), "%v", failures)
		}
	}
	return addrs[0], failures
}

// shareOf returns a context with an equal share of the time that ctx has left for so many
// addresses.
func shareOf(ctx context.Context, addresses int) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok || addresses == 1 {
		return context.WithCancel(ctx)
	}
	share := max(time.Until(deadline)/time.Duration(addresses), leastShare)
	cause := fmt.Errorf("this address's share of the time is %v", share.Round(time.Millisecond))
	return context.WithTimeoutCause(ctx, share, cause)
}

// settlesDial reports whether a failure leaves no reason to try another address. That is so if the
// loop has ended, or if a server has said no for any reason except being full or shutting down.
func settlesDial(err error) bool {
	return errors.Is(err, net.ErrClosed) || (isRefusal(err) && !errors.Is(err, ErrOverloaded))
}

// Refused reports whether a dial reached a server, and that server said no. That includes a server
// that is full. Refused is false for a raw rejection that carries no data, since a kernel, or a
// server that hangs up, rejects in the same way.
func (e *Error) Refused() bool { return isRefusal(e.Err) }

func isRefusal(err error) bool {
	if errors.Is(err, ErrOverloaded) || errors.Is(err, ErrNotManaged) || errors.Is(err, ErrProtocol) {
		return true
	}
	if _, fromCM := errors.AsType[*cmevents.Error](err); !fromCM {
		// A rejection that is not the CM's own error comes from explainRejection, which has found
		// a managed listener's reason in it.
		return errors.Is(err, cmevents.ErrRejected)
	}
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	return rejected && slices.ContainsFunc(rejection.PrivateData, func(b byte) bool { return b != 0 })
}
