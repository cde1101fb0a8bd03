package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/internal/iwarpprobe"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// provenDelayFactor multiplies the delay for an address where RDMA has lately worked.
const provenDelayFactor = 5

func (f *Fallback) dial(ctx context.Context, to route) (net.Conn, error) {
	p, err := to.provider()
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	last := f.recall(to.address)
	onlyTCP := p.Fallback() || isOutOfReach(p, to.address)
	if onlyTCP || last == overTCP {
		c, err := f.dialTCP(ctx, to)
		if err == nil {
			return f.counted(c), nil
		}
		if onlyTCP || ctx.Err() != nil {
			return nil, err
		}
		f.remember(to.address, unknown)
	}
	c, err := f.dialBothWays(ctx, p, to, last)
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	return f.counted(c), nil
}

func (f *Fallback) dialBothWays(ctx context.Context, p *verbs.Provider, to route, last way) (net.Conn, error) {
	// The dials may run on other goroutines, where nothing tells that this one is a callback.
	l, release, err := useLoop(to.own)
	if err != nil {
		return nil, err
	}
	defer release()
	if err := l.MayWait(); err != nil {
		return nil, err
	}
	someIWARP, onlyIWARP := fallback.IWARPShare(p)
	if someIWARP && f.tcpAddress(to.address) == to.address {
		return f.dialInTurn(ctx, to, onlyIWARP)
	}
	delay := cmp.Or(f.Delay, defaultDelay)
	if last == overRDMA {
		delay *= provenDelayFactor
	}
	return f.race(ctx, to, delay)
}

// isOutOfReach reports whether address is loopback, and no device serves that.
func isOutOfReach(p *verbs.Provider, address string) bool {
	devices, _ := p.Devices()
	if slices.ContainsFunc(devices, func(d *verbs.Device) bool { return d.Info().Capabilities.Has(verbs.CapLoopbackAddress) }) {
		return false
	}
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || host == "localhost"
}

func (f *Fallback) tcpAddress(address string) string {
	host, _, err := net.SplitHostPort(address)
	if f.Port == 0 || err != nil {
		return address
	}
	return net.JoinHostPort(host, strconv.Itoa(int(f.Port)))
}

func (f *Fallback) dialTCP(ctx context.Context, to route) (net.Conn, error) {
	dialer := to.set.tcpDialer()
	return dialer.DialContext(ctx, tcpNetwork(to.set.config.Family), f.tcpAddress(to.address))
}

// dialInTurn is for RDMA that is TCP to the same port. There TCP opens against a
// listener that speaks only iWARP too, so it proves nothing until RDMA has failed.
func (f *Fallback) dialInTurn(ctx context.Context, to route, onlyIWARP bool) (net.Conn, error) {
	stream, rdmaErr := to.probeAndDialRDMA(ctx)
	switch {
	case rdmaErr == nil:
		return stream, nil
	case fallback.IsRefusal(rdmaErr) || onlyIWARP && errors.Is(rdmaErr, cmevents.ErrNoListener) || ctx.Err() != nil:
		return nil, rdmaErr
	}
	c, err := f.dialTCP(ctx, to)
	if err != nil {
		return nil, bothFailed(rdmaErr, err)
	}
	// Any other failure can come from an iWARP listener that is in trouble for a moment.
	if errors.Is(rdmaErr, iwarpprobe.ErrNotIWARP) {
		f.remember(to.address, overTCP)
	}
	return c, nil
}

// probeAndDialRDMA finds a plain TCP server at once, where an iWARP request might wait out its time for an answer.
func (r route) probeAndDialRDMA(ctx context.Context) (*Conn, error) {
	dialer, probing := r.set.tcpDialer(), ctx
	if dialer.Timeout > 0 {
		var cancel context.CancelFunc
		silent := fmt.Errorf("%w: no iWARP reply within Config.HandshakeTimeout: %w", cmevents.ErrUnreachable, os.ErrDeadlineExceeded)
		probing, cancel = context.WithTimeoutCause(ctx, dialer.Timeout, silent)
		defer cancel()
	}
	var err error
	if r.address, err = iwarpprobe.Run(probing, dialer, tcpNetwork(r.set.config.Family), r.address); err != nil {
		return nil, err
	}
	return r.dialRDMA(ctx)
}

// race starts TCP when RDMA has failed or has had its delay, and takes the first to open.
func (f *Fallback) race(ctx context.Context, to route, delay time.Duration) (net.Conn, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	inNamespace := func(dial func(context.Context) (net.Conn, error)) fallback.Way[net.Conn] {
		return fallback.Way[net.Conn]{Delay: delay, Dial: func(ctx context.Context) (c net.Conn, err error) {
			err = namespace.Do(func() error {
				c, err = dial(ctx)
				return err
			})
			return c, err
		}}
	}
	ways := [...]way{overRDMA, overTCP}
	race := fallback.Start(ctx, discard,
		inNamespace(func(ctx context.Context) (net.Conn, error) { return to.dialRDMA(ctx) }),
		inNamespace(func(ctx context.Context) (net.Conn, error) { return f.dialTCP(ctx, to) }))
	defer race.End()

	var failures [len(ways)]error
	for outcome, ok := race.Next(nil); ok; outcome, ok = race.Next(nil) {
		if outcome.Err == nil {
			f.remember(to.address, ways[outcome.Way])
			return outcome.Conn, nil
		}
		failures[outcome.Way] = outcome.Err
	}
	return nil, bothFailed(failures[0], failures[1])
}

// discard ends a connection that nobody will get, and does not wait for its peer.
func discard(c net.Conn) {
	if stream, ok := c.(*Conn); ok {
		stream.in.close(stream.actor)
	} else {
		_ = c.Close()
	}
}

// bothFailed joins the errors of the two ways. tcp is nil if that way was not tried.
func bothFailed(rdma, tcp error) error {
	if tcp == nil {
		return rdma
	}
	both := &qpactor.Error{Op: "dial", Err: fmt.Errorf("%w; and %w", causeOf(rdma), tcp)}
	if below, ok := errors.AsType[*qpactor.Error](rdma); ok {
		both.Addr = below.Addr
	}
	return both
}
