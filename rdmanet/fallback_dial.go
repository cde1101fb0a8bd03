package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// patience multiplies the delay for an address where RDMA has lately worked.
const patience = 5

func (f *Fallback) dial(ctx context.Context, to route) (net.Conn, error) {
	p, err := to.provider()
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	last := f.recall(to.address)
	var c net.Conn
	if onlyTCP := p.Fallback() || isOutOfReach(p, to.address); onlyTCP || last == overTCP {
		if c, err = f.dialTCP(ctx, to); err == nil {
			return f.counted(c), nil
		} else if onlyTCP || ctx.Err() != nil {
			return nil, err
		}
		f.remember(to.address, unknown)
	}
	var onlyIWARP bool
	if to.probes, onlyIWARP = iWARPShare(p); to.probes && f.tcpAddress(to.address) == to.address {
		c, err = f.dialInTurn(ctx, to, onlyIWARP)
	} else if delay := cmp.Or(f.Delay, defaultDelay); last == overRDMA {
		c, err = f.race(ctx, to, patience*delay)
	} else {
		c, err = f.race(ctx, to, delay)
	}
	if err != nil {
		return nil, setupFailed("dial", err)
	}
	return f.counted(c), nil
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
	to.address = f.tcpAddress(to.address)
	return to.dialTCP(ctx)
}

func (r route) dialTCP(ctx context.Context) (net.Conn, error) {
	const handshakeTimeout = 30 * time.Second
	dialer := net.Dialer{Timeout: max(0, cmp.Or(r.set.config.HandshakeTimeout, handshakeTimeout))}
	if local := r.set.config.LocalAddr; local.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	return dialer.DialContext(ctx, tcpNetwork(r.set.config.Family), r.address)
}

// dialInTurn is for RDMA that is TCP to the same port. There TCP opens against a
// listener that speaks only iWARP too, so it proves nothing until RDMA has failed.
func (f *Fallback) dialInTurn(ctx context.Context, to route, onlyIWARP bool) (net.Conn, error) {
	stream, rdmaErr := to.dialRDMA(ctx)
	switch {
	case rdmaErr == nil:
		return stream, nil
	case isRefusal(rdmaErr) || onlyIWARP && errors.Is(rdmaErr, cmevents.ErrNoListener) || ctx.Err() != nil:
		return nil, rdmaErr
	}
	c, err := f.dialTCP(ctx, to)
	if err != nil {
		return nil, bothFailed(rdmaErr, err)
	}
	// Any other failure can come from an iWARP listener that is in trouble for a moment.
	if errors.Is(rdmaErr, errNotIWARP) {
		f.remember(to.address, overTCP)
	}
	return c, nil
}

// attempt is the result of dialling one way.
type attempt struct {
	way  way
	conn net.Conn
	err  error
}

// race starts TCP when RDMA has failed or has had its delay, and takes the first to open.
func (f *Fallback) race(ctx context.Context, to route, delay time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	attempts, rdmaFailed := make(chan attempt), make(chan struct{})
	go func() {
		c, err := to.dialRDMA(ctx)
		attempts <- attempt{overRDMA, c, err}
	}()
	go func() {
		select {
		case <-time.After(delay):
		case <-rdmaFailed:
		case <-ctx.Done():
		}
		c, err := f.dialTCP(ctx, to)
		attempts <- attempt{overTCP, c, err}
	}()

	first := <-attempts
	if first.err == nil || isRefusal(first.err) {
		cancel()
		discard(<-attempts)
		return f.settle(to, first)
	}
	if first.way == overRDMA {
		close(rdmaFailed)
	}
	switch second := <-attempts; {
	case second.err == nil:
		return f.settle(to, second)
	case first.way == overRDMA:
		return nil, bothFailed(first.err, second.err)
	default:
		return nil, bothFailed(second.err, first.err)
	}
}

func (f *Fallback) settle(to route, a attempt) (net.Conn, error) {
	if a.err != nil {
		return nil, a.err
	}
	f.remember(to.address, a.way)
	return a.conn, nil
}

// discard ends a connection that opened too late, and does not wait for its peer.
func discard(a attempt) {
	switch {
	case a.err != nil:
	case a.way == overRDMA:
		a.conn.(*Conn).shut()
		_ = a.conn.(*Conn).actor.Close()
	default:
		_ = a.conn.Close()
	}
}

// isRefusal reports whether an RDMA listener has answered, and said no. TCP must not be a way round that.
func isRefusal(err error) bool {
	// What comes straight from the connection manager is not a managed listener's word.
	_, fromBelow := errors.AsType[*cmevents.Error](err)
	return errors.Is(err, cmevents.ErrRejected) && !fromBelow ||
		errors.Is(err, qpactor.ErrOverloaded) || errors.Is(err, qpactor.ErrNotManaged) || errors.Is(err, qpactor.ErrProtocol)
}

func bothFailed(rdma, tcp error) error {
	both := &qpactor.Error{Op: "dial", Err: fmt.Errorf("%w; and %w", causeOf(rdma), tcp)}
	if below, ok := errors.AsType[*qpactor.Error](rdma); ok {
		both.Addr = below.Addr
	}
	return both
}
