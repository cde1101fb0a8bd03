package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/internal/iwarpprobe"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// provenDelayFactor multiplies Fallback.Delay for an address where RDMA has lately worked.
const provenDelayFactor = 5

// dial picks the transports to try:
//
//   - If RDMA cannot work, it dials only TCP.
//   - If TCP has lately won for this address, it dials TCP, and tries both transports if that
//     fails.
//   - Otherwise it tries both.
func (f *Fallback) dial(ctx context.Context, target dialTarget) (net.Conn, error) {
	p, err := target.provider()
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	last := f.recall(target.address)
	hostHasNoDevice := p.Fallback()
	onlyTCP := hostHasNoDevice || isUnservedLoopback(p, target.address)
	if onlyTCP || last == transportTCP {
		c, err := f.dialTCP(ctx, target)
		if err == nil {
			f.count(c)
			return c, nil
		}
		if onlyTCP || ctx.Err() != nil {
			return nil, err
		}
		f.remember(target.address, transportUnknown)
	}
	c, err := f.dialBoth(ctx, p, target, last)
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	f.count(c)
	return c, nil
}

// isUnservedLoopback reports whether address is a loopback address, and no device serves loopback
// addresses.
func isUnservedLoopback(p *verbs.Provider, address string) bool {
	devices, _ := p.Devices()
	for _, device := range devices {
		if device.Info().Capabilities.Has(verbs.CapLoopbackAddress) {
			return false
		}
	}
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || host == "localhost"
}

func (f *Fallback) dialTCP(ctx context.Context, target dialTarget) (net.Conn, error) {
	dialer := target.settings.tcpDialer()
	return dialer.DialContext(ctx, target.settings.tcpNetwork(), f.tcpAddress(target.address))
}

// dialBoth tries RDMA and then TCP, and races them if that is safe.
func (f *Fallback) dialBoth(
	ctx context.Context, p *verbs.Provider, target dialTarget, last transport,
) (net.Conn, error) {
	l, releaseLoop, err := useLoop(target.userLoop)
	if err != nil {
		return nil, err
	}
	defer releaseLoop()
	// The dials may run on other goroutines, and there qpactor cannot tell that the caller is a
	// callback of an Inline loop, which must not wait. So that is checked here.
	if err := l.MayWait(); err != nil {
		return nil, err
	}
	someIWARP, onlyIWARP := fallback.HasIWARP(p)
	samePort := f.tcpAddress(target.address) == target.address
	if someIWARP && samePort {
		return f.dialInSequence(ctx, target, onlyIWARP)
	}
	delay := cmp.Or(f.Delay, defaultDelay)
	if last == transportRDMA {
		delay *= provenDelayFactor
	}
	return f.race(ctx, target, delay)
}

// dialInSequence dials TCP only after RDMA has failed. It is for iWARP, which is itself TCP to the
// same port. A plain TCP dial succeeds even against a listener that speaks only iWARP, so winning a
// race would prove nothing.
func (f *Fallback) dialInSequence(ctx context.Context, target dialTarget, onlyIWARP bool) (net.Conn, error) {
	stream, rdmaErr := target.probeAndDialRDMA(ctx)
	if rdmaErr == nil {
		return stream, nil
	}
	tcpPortIsClosed := onlyIWARP && errors.Is(rdmaErr, cmevents.ErrNoListener)
	if fallback.IsRefusal(rdmaErr) || tcpPortIsClosed || ctx.Err() != nil {
		return nil, rdmaErr
	}
	c, err := f.dialTCP(ctx, target)
	if err != nil {
		return nil, joinDialErrors(rdmaErr, err)
	}
	// TCP is remembered only if the probe found that the server does not speak iWARP. Any other
	// failure can come from an iWARP listener that is in trouble for a moment.
	if errors.Is(rdmaErr, iwarpprobe.ErrNotIWARP) {
		f.remember(target.address, transportTCP)
	}
	return c, nil
}

// probeAndDialRDMA dials iWARP, unless a probe finds that the server speaks another protocol. The
// probe finds that out at once, whereas an iWARP dial might wait for its whole timeout.
func (t dialTarget) probeAndDialRDMA(ctx context.Context) (*Conn, error) {
	dialer := t.settings.tcpDialer()
	probeCtx := ctx
	if dialer.Timeout > 0 {
		errSilent := fmt.Errorf("%w: no iWARP reply within Config.HandshakeTimeout: %w",
			cmevents.ErrUnreachable, os.ErrDeadlineExceeded)
		var cancel context.CancelFunc
		probeCtx, cancel = context.WithTimeoutCause(ctx, dialer.Timeout, errSilent)
		defer cancel()
	}
	reached, err := iwarpprobe.Run(probeCtx, dialer, t.settings.tcpNetwork(), t.address)
	if err != nil {
		return nil, err
	}
	t.address = reached
	return t.dialRDMA(ctx)
}

// race dials RDMA, and starts TCP too when RDMA has failed or delay has passed. It returns the
// first connection to open.
func (f *Fallback) race(ctx context.Context, target dialTarget, delay time.Duration) (net.Conn, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	dialRDMA := func(ctx context.Context) (net.Conn, error) { return target.dialRDMA(ctx) }
	dialTCP := func(ctx context.Context) (net.Conn, error) { return f.dialTCP(ctx, target) }
	transports := [...]transport{transportRDMA, transportTCP}
	race := fallback.Start(ctx, discard,
		fallback.Candidate[net.Conn]{Dial: inNamespace(namespace, dialRDMA)},
		fallback.Candidate[net.Conn]{Dial: inNamespace(namespace, dialTCP), Delay: delay},
	)
	defer race.End()

	var rdmaErr, tcpErr error
	for {
		outcome, ok := race.Next()
		if !ok {
			return nil, joinDialErrors(rdmaErr, tcpErr)
		}
		used := transports[outcome.Index]
		switch {
		case outcome.Err == nil:
			f.remember(target.address, used)
			return outcome.Conn, nil
		case used == transportRDMA:
			rdmaErr = outcome.Err
		default:
			tcpErr = outcome.Err
		}
	}
}

type dialFunc = func(context.Context) (net.Conn, error)

// inNamespace returns a func that runs dial in the namespace, whichever goroutine calls it.
func inNamespace(namespace *netns.Namespace, dial dialFunc) dialFunc {
	return func(ctx context.Context) (c net.Conn, err error) {
		err = namespace.Do(func() error {
			c, err = dial(ctx)
			return err
		})
		return c, err
	}
}

// discard closes a connection that no user will get. Unlike Conn.Close, it does not wait.
func discard(c net.Conn) {
	if stream, ok := c.(*Conn); ok {
		stream.receiver.closeActor(stream.actor)
	} else {
		_ = c.Close()
	}
}

// joinDialErrors makes one error of the errors of both transports. tcpErr is nil if TCP was not
// tried.
func joinDialErrors(rdmaErr, tcpErr error) error {
	if tcpErr == nil {
		return rdmaErr
	}
	both := &qpactor.Error{Op: "dial", Err: fmt.Errorf("%w; and %w", causeOf(rdmaErr), tcpErr)}
	if failure, ok := errors.AsType[*qpactor.Error](rdmaErr); ok {
		both.Addr = failure.Addr
	}
	return both
}
