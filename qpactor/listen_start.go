package qpactor

import (
	"context"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file starts a listener, for connections or for datagrams. All of it may block.

// lookupTimeout bounds the look-up of a host name to listen on.
const lookupTimeout = 30 * time.Second

// listen looks up an address, and returns a listener that takes requests there.
func listen(l *loop.Loop, address string, spec listenerSpec) (*Listener, error) {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	addr, err := cmevents.ResolveLocal(ctx, spec.family, address)
	if err != nil {
		return nil, &Error{Op: "listen", Err: err}
	}
	ln := &Listener{
		reactor:         reactorOf(l),
		listenerSpec:    spec,
		sharedEndpoints: map[netip.Addr]*Endpoint{},
		done:            make(chan struct{}),
	}
	if err := ln.start(addr); err != nil {
		ln.end(err)
		return nil, &Error{Op: "listen", Addr: addr, Err: err}
	}
	ln.followInterface()
	ln.warnIfUnreachable()
	return ln, nil
}

// start makes the listener a member of its loop, and listens. If the CM was left to pick the port
// and picks one that is taken, it tries again.
func (ln *Listener) start(addr netip.AddrPort) error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if err := ln.reactor.Join((*listenerMember)(ln)); err != nil {
		return err
	}
	for try := 1; ; try++ {
		err := ln.listenLocked(addr)
		tryAgain := addr.Port() == 0 && pickedPortIsTaken(err, try)
		if !tryAgain {
			return err
		}
	}
}

// listenLocked listens at addr with a new id, in place of any earlier one. The caller holds mu.
func (ln *Listener) listenLocked(addr netip.AddrPort) error {
	id, err := ln.reactor.NewID(ln.space)
	if err != nil {
		return err
	}
	if old := ln.id.Swap(id); old != nil {
		ln.reactor.CloseID(old)
	}
	if ln.family == cmevents.IPv6 {
		// Without this option, a listener on :: takes IPv4 too.
		if err := id.SetIPv6Only(true); err != nil {
			return err
		}
	}
	if err := id.Bind(addr); err != nil {
		return err
	}
	// The user reads ln.addr without the lock. So a rebind, which passes that same address, must
	// not write it.
	if addr != ln.addr {
		ln.addr = id.LocalAddr()
	}
	if err := ln.prepare(id); err != nil {
		return err
	}
	ln.reactor.RouteCM(id, (*listenerMember)(ln))
	const largestBacklog = 0
	return id.Listen(largestBacklog)
}

// checkSomeDeviceFits fails if a listener's config fits none of the devices from which its id can
// get requests. fit says why the config does not fit a device, and its last error is returned.
func checkSomeDeviceFits(l *loop.Loop, id *cmevents.ID, fit func(*queues.Traits) error) error {
	devices, err := l.Provider().Devices()
	for _, device := range devices {
		if !listensOn(id, device) {
			continue
		}
		err = fit(reactorOf(l).Queues.Traits(device))
		if err == nil {
			return nil
		}
	}
	return err
}

// listensOn reports whether a listener's id can get requests from a device. An id that is bound to
// no device gets them from all.
func listensOn(id *cmevents.ID, device *verbs.Device) bool {
	bound := id.Device()
	return bound == nil || bound == device
}

// warnIfUnreachable logs a warning if no port could bring a wildcard listener a request. The kernel
// lets such a listener start without complaint.
func (ln *Listener) warnIfUnreachable() {
	if !ln.isWildcard() || !ln.reactor.Log.Core().Enabled(zap.WarnLevel) {
		return
	}
	for _, port := range activePorts(ln.reactor.Provider) {
		if len(port.Addrs) > 0 {
			return
		}
	}
	ln.reactor.Log.Warn("listening, but no RDMA port is up and has an IP address, so nobody can connect yet; "+
		"run `rdmaloop doctor`, or set RDMALOOP_PROVIDER=soft to run without one", zap.Stringer("address", ln.addr))
}
