// Package rdmatest helps you test your own handlers. [Pair] gives a connected
// pair in one call, and [Break] fails a connection. A [Fabric] can also lose its
// device, drop datagrams, and reorder events as real hardware may.
//
// On a machine with no RDMA device it runs on the embedded provider, over
// loopback. Its faults are simulated inside the process: they need no root, and
// never disturb a real device or another Fabric. Any goroutine may call anything.
package rdmatest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	maxDelay = 2 * time.Millisecond
	// farewell is how long Close lets connections end by themselves.
	farewell = time.Second
)

// Config describes a [Fabric]. The zero value works.
type Config struct {
	// Loop configures the fabric's loop. Its Provider is the stack that the fabric runs on.
	Loop loop.Config
	// ReorderSeed, unless 0, delays events and completions at random by up to
	// 2 ms, in every order that a device may give: data before its connection is
	// established, a reply before the completion of its request, and so on. One
	// seed makes the same choices, though goroutines still interleave freely.
	ReorderSeed uint64
}

// Fabric is an RDMA stack that fails on demand, with one loop running on it.
type Fabric struct {
	stack      *faulty.Provider
	name       verbs.ProviderName
	unregister func()
	loop       *loop.Loop
	host       netip.Addr
}

// New starts a fabric, which the caller must close.
func New(config Config) (*Fabric, error) {
	below, err := verbs.Open(config.Loop.Provider)
	if err != nil {
		return nil, fmt.Errorf("start test fabric: %w", err)
	}
	f := &Fabric{}
	if f.host, err = usableAddr(below); err != nil {
		return nil, fmt.Errorf("start test fabric: %w", err)
	}
	faults := faulty.Config{Seed: config.ReorderSeed}
	if config.ReorderSeed != 0 {
		faults.MaxDelay = maxDelay
	}
	f.stack = faulty.Wrap(below, faults)
	f.name, f.unregister = f.stack.Register()
	config.Loop.Provider = f.name
	if f.loop, err = loop.New(config.Loop); err != nil {
		f.unregister()
		return nil, fmt.Errorf("start test fabric: %w", err)
	}
	return f, nil
}

func usableAddr(p *verbs.Provider) (netip.Addr, error) {
	devices, err := p.Devices()
	if err != nil {
		return netip.Addr{}, err
	}
	for _, device := range devices {
		if device.Info().Capabilities.Has(verbs.CapLoopbackAddress) {
			return netip.AddrFrom4([4]byte{127, 0, 0, 1}), nil
		}
		for number := range uint8(device.Info().Ports) {
			if port, err := device.Port(number + 1); err == nil && port.State == verbs.PortActive && len(port.Addrs) > 0 {
				return port.Addrs[0], nil
			}
		}
	}
	return netip.Addr{}, errors.New("no RDMA device has an active port with an IP address; give one an address, or set RDMALOOP_PROVIDER=soft")
}

// Loop returns the fabric's loop, which the fabric closes.
func (f *Fabric) Loop() *loop.Loop { return f.loop }

// ProviderName names the fabric in loop.Config and verbs.Open, for code that starts
// loops of its own. Close those before the fabric.
func (f *Fabric) ProviderName() verbs.ProviderName { return f.name }

// ListenAddr returns an address of the fabric's device with port 0, as "host:port".
func (f *Fabric) ListenAddr() string { return netip.AddrPortFrom(f.host, 0).String() }

// Pair connects two handlers on the fabric's loop, and returns both ends once
// they are open. Callbacks can begin before it returns.
func (f *Fabric) Pair(ctx context.Context, config qpactor.Config, client, server qpactor.Handler) (dialled, accepted *qpactor.Conn, err error) {
	type outcome struct {
		conn *qpactor.Conn
		err  error
	}
	first := make(chan outcome, 1)
	tell := func(o outcome) {
		select {
		case first <- o:
		default:
		}
	}
	watched := server
	watched.OnOpen = func(c *qpactor.Conn) {
		if tell(outcome{conn: c}); server.OnOpen != nil {
			server.OnOpen(c)
		}
	}
	watched.OnClose = func(c *qpactor.Conn, err error) {
		if tell(outcome{err: err}); server.OnClose != nil {
			server.OnClose(c, err)
		}
	}

	ln, err := qpactor.Listen(f.loop, f.ListenAddr(), config, watched)
	if err != nil {
		return nil, nil, err
	}
	defer ln.Close()
	if dialled, err = qpactor.Dial(ctx, f.loop, ln.Addr().String(), config, client); err != nil {
		return nil, nil, err
	}
	select {
	case o := <-first:
		if o.conn != nil {
			return dialled, o.conn, nil
		}
		err = o.err
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	err = fmt.Errorf("the accepting end did not open: %w", err)
	dialled.Abort(err)
	return nil, nil, err
}

// RemoveDevice takes the device away, as unplugging it would. Listeners bound
// to it stop, and its connections and endpoints end with cmevents.ErrDeviceRemoved,
// or as reset if they hear first from a peer on the same fabric. New ones fail
// until [Fabric.RestoreDevice].
func (f *Fabric) RemoveDevice() { f.stack.RemoveDevices() }

// RestoreDevice adds the device again, as a new one. Listeners with an empty host serve on it at once.
func (f *Fabric) RestoreDevice() { f.stack.RestoreDevices() }

// DropDatagrams loses the datagrams for which drop returns true, multicast ones
// too. Their senders see success, as on a real network. drop gets the number of
// each datagram that is sent on the fabric from now on, counting from 1. It can run
// on any goroutine, and must not block or use the fabric. Nil ends the losses.
func (f *Fabric) DropDatagrams(drop func(n int) bool) {
	if drop == nil {
		f.stack.DropDatagrams(nil)
		return
	}
	var sent atomic.Int64
	f.stack.DropDatagrams(func() bool { return drop(int(sent.Add(1))) })
}

// Close shuts the loop down, aborting the connections that have not ended after
// a second. It fails if a callback is stuck, or if anything else made on the fabric is still open.
func (f *Fabric) Close() error {
	defer f.unregister()
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	err := f.loop.Shutdown(ctx)
	select {
	case <-f.loop.Done():
	default:
		return fmt.Errorf("close test fabric: %w", err)
	}
	if left := f.stack.Open(); len(left) > 0 {
		return fmt.Errorf("close test fabric: still open: %v; close your own loops and verbs objects first", left)
	}
	return nil
}

// Pair is [Fabric.Pair] on a fabric of its own, which is closed when the test ends. An error fails the test.
func Pair(t testing.TB, config qpactor.Config, client, server qpactor.Handler) (dialled, accepted *qpactor.Conn) {
	t.Helper()
	f, err := New(Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := f.Close(); err != nil {
			t.Error(err)
		}
	})
	if dialled, accepted, err = f.Pair(t.Context(), config, client, server); err != nil {
		t.Fatal(err)
	}
	return dialled, accepted
}

// Break fails a connection as a fault of its device would, and returns at once.
// Its OnClose gets an error, as does a managed peer's, and messages under way
// may be lost. Breaking one that has ended does nothing. It fails unless c is on a [Fabric].
func Break(c *qpactor.Conn) error {
	qp := c.QP()
	if qp == nil {
		return fmt.Errorf("break %v: it has no QP yet; wait for OnOpen", c)
	}
	if !faulty.BreakQP(handle.Get[provider.QP](qp)) {
		return fmt.Errorf("break %v: its loop is not on a test fabric; put Fabric.ProviderName in its loop.Config", c)
	}
	return nil
}
