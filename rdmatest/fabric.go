package rdmatest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// maxReorderDelay is the longest that Config.ReorderSeed delays an event or a completion.
	maxReorderDelay = 2 * time.Millisecond
	// closeGrace is how long Close lets connections end by themselves.
	closeGrace = time.Second
)

// Config describes a [Fabric]. The zero value works.
type Config struct {
	// Loop configures the fabric's loop. Its Provider is the stack that the fabric runs on.
	Loop loop.Config
	// ReorderSeed, unless it is 0, delays events and completions at random by up to 2 ms. They then
	// come in every order that a device may give: data before its connection is established, a
	// reply before the completion of its request, and so on. The same seed makes the same choices,
	// though goroutines still interleave freely.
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
	underlying, err := verbs.Open(config.Loop.Provider)
	if err != nil {
		return nil, fmt.Errorf("start test fabric: %w", err)
	}
	host, err := usableAddr(underlying)
	if err != nil {
		return nil, fmt.Errorf("start test fabric: %w", err)
	}
	faults := faulty.Config{Seed: config.ReorderSeed}
	if config.ReorderSeed != 0 {
		faults.MaxDelay = maxReorderDelay
	}
	f := &Fabric{stack: faulty.Wrap(underlying, faults), host: host}
	f.name, f.unregister = f.stack.Register()
	config.Loop.Provider = f.name
	f.loop, err = loop.New(config.Loop)
	if err != nil {
		f.unregister()
		return nil, fmt.Errorf("start test fabric: %w", err)
	}
	return f, nil
}

// usableAddr returns an IP address at which one of p's devices can listen and be dialled.
func usableAddr(p *verbs.Provider) (netip.Addr, error) {
	devices, err := p.Devices()
	if err != nil {
		return netip.Addr{}, err
	}
	for _, device := range devices {
		if device.Info().Capabilities.Has(verbs.CapLoopbackAddress) {
			return netip.AddrFrom4([4]byte{127, 0, 0, 1}), nil
		}
		for index := range uint8(device.Info().Ports) {
			port, err := device.Port(index + 1) // Ports are numbered from 1.
			if err == nil && port.State == verbs.PortActive && len(port.Addrs) > 0 {
				return port.Addrs[0], nil
			}
		}
	}
	return netip.Addr{}, errors.New("no RDMA device has an active port with an IP address; " +
		"give one an address, or set RDMALOOP_PROVIDER=soft")
}

// Loop returns the fabric's loop, which the fabric closes.
func (f *Fabric) Loop() *loop.Loop { return f.loop }

// ProviderName returns the name that selects this fabric in loop.Config and verbs.Open. It is for
// code that starts loops of its own. Close those loops before the fabric.
func (f *Fabric) ProviderName() verbs.ProviderName { return f.name }

// ListenAddr returns an address of the fabric's device with port 0, as "host:port".
func (f *Fabric) ListenAddr() string { return netip.AddrPortFrom(f.host, 0).String() }

// RemoveDevice takes the device away, as unplugging it would. Listeners that are bound to it stop.
// Its connections and endpoints end with cmevents.ErrDeviceRemoved, though a connection ends with a
// reset if it hears first from a peer on the same fabric. New listeners, dials and endpoints fail
// until [Fabric.RestoreDevice].
func (f *Fabric) RemoveDevice() { f.stack.RemoveDevices() }

// RestoreDevice adds the device again, as a new one. Listeners with an empty host serve on it at
// once.
func (f *Fabric) RestoreDevice() { f.stack.RestoreDevices() }

// DropDatagrams loses the datagrams for which drop returns true, multicast ones included. Their
// senders see success, as on a real network. drop gets the number of each datagram that is sent on
// the fabric from now on, counting from 1. It can run on any goroutine, and must not block or use
// the fabric. A nil drop ends the losses.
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
	ctx, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	err := f.loop.Shutdown(ctx)
	select {
	case <-f.loop.Done():
		// The loop has ended, so err is dropped. Aborted connections are no failure here, and
		// anything that is still open is reported below.
	default:
		return fmt.Errorf("close test fabric: %w", err)
	}
	if left := f.stack.Open(); len(left) > 0 {
		return fmt.Errorf("close test fabric: still open: %v; close your own loops and verbs objects first", left)
	}
	return nil
}

// Break fails a connection as a fault of its device would, and returns at once. The connection's
// OnClose gets an error, and so does the peer's OnClose unless the connection is raw. Messages
// under way may be lost. Breaking a connection that has ended does nothing. Break returns an error
// unless c is on a [Fabric].
func Break(c *qpactor.Conn) error {
	qp := c.QP()
	if qp == nil {
		return fmt.Errorf("break %v: it has no QP yet; wait for OnOpen", c)
	}
	onFabric := faulty.BreakQP(handle.Get[provider.QP](qp))
	if !onFabric {
		return fmt.Errorf("break %v: its loop is not on a test fabric; put Fabric.ProviderName in its loop.Config", c)
	}
	return nil
}
