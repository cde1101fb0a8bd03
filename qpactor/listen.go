package qpactor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// lookupTimeout bounds the look-up of a host name to listen on.
const lookupTimeout = 30 * time.Second

// Listener takes connect requests.
type Listener struct {
	reactor *reactor.Reactor
	space   cmevents.PortSpace
	family  cmevents.Family
	// prepare sets up a bound id.
	prepare func(*cmevents.ID) error
	// admit runs on the reactor, and owns the request's id.
	admit func(ln *Listener, request cmevents.Event)

	// actors counts the connections or endpoints that it has made, and halfOpen the requests that are not yet served.
	actors, halfOpen atomic.Int64
	// demand has QPs made ahead for its connections.
	demand queues.Demand
	// shared has the endpoint that serves each local address. It belongs to the reactor.
	shared map[netip.Addr]*Endpoint

	// mu keeps a change of id apart from the end.
	mu   sync.Mutex
	id   atomic.Pointer[cmevents.ID]
	addr netip.AddrPort
	done chan struct{}
	err  error
}

type listenerMember Listener

// Listen accepts connections at "host:port", until the listener or the loop is
// closed. An empty host or :: means every device, also those added later, in both IP
// families; 0.0.0.0 is for IPv4 alone. Port 0 picks one. It listens in the calling thread's network namespace.
// Callbacks can begin before Listen returns.
func Listen(l *loop.Loop, address string, config Config, handler Handler) (*Listener, error) {
	return listenRC(l, func() *loop.Loop { return l }, address, config, handler)
}

// ListenGroup is [Listen] with the connections dealt in turn to the group's loops.
func ListenGroup(g *loop.Group, address string, config Config, handler Handler) (*Listener, error) {
	return listenRC(g.Loops()[0], g.Next, address, config, handler)
}

func listenRC(home *loop.Loop, next func() *loop.Loop, address string, config Config, handler Handler) (*Listener, error) {
	set, err := newSettings(config, handler)
	if err != nil {
		return nil, &Error{Op: "listen", Err: err}
	}
	prepare := func(id *cmevents.ID) error {
		err := checkDataLength("Config.RefusalData", set.RefusalData, id.PrivateDataLimits().Reject, "this transport")
		if err := cmp.Or(err, setTOS(id, set.TOS)); err != nil {
			return err
		}
		return checkListener(home, id, set.PrivateData, "this transport", func(d *queues.Traits) error {
			_, _, err := set.fitTo(d)
			return err
		})
	}
	processLedger() // The reactor must not be the first to ask for it.
	ln, err := listen(home, cmevents.SpaceTCP, set.Family, address, prepare, func(ln *Listener, request cmevents.Event) {
		ln.admitConn(next(), set, request)
	})
	if err != nil {
		return nil, err
	}
	if sockets := ln.fragileSockets(); len(sockets) > 0 {
		go ln.watchSockets(sockets)
	}
	return ln, nil
}

// checkListener fails a listener whose config would fail every request: by its
// private data, which carrier must take, or because it fits none of the devices.
func checkListener(l *loop.Loop, id *cmevents.ID, privateData []byte, carrier string, fits func(*queues.Traits) error) error {
	if err := checkDataLength("Config.PrivateData", privateData, id.PrivateDataLimits().Accept, carrier); err != nil {
		return err
	}
	devices, err := l.Provider().Devices()
	for _, dev := range devices {
		if bound := id.Device(); bound == nil || bound == dev {
			if err = fits(reactorOf(l).Queues.Traits(dev)); err == nil {
				break
			}
		}
	}
	return err
}

// listen binds an id, lets prepare see it, and listens.
func listen(l *loop.Loop, space cmevents.PortSpace, family cmevents.Family, address string,
	prepare func(*cmevents.ID) error, admit func(*Listener, cmevents.Event),
) (*Listener, error) {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	addr, err := cmevents.ResolveLocal(ctx, family, address)
	if err != nil {
		return nil, &Error{Op: "listen", Err: err}
	}
	ln := &Listener{
		reactor: reactorOf(l), space: space, family: family, prepare: prepare, admit: admit,
		shared: map[netip.Addr]*Endpoint{}, done: make(chan struct{}),
	}
	if err := ln.start(addr); err != nil {
		ln.end(err)
		return nil, &Error{"listen", addr, err}
	}
	ln.followInterface()
	ln.warnIfUnreachable()
	return ln, nil
}

func (ln *Listener) start(addr netip.AddrPort) error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if err := ln.reactor.Join((*listenerMember)(ln)); err != nil {
		return err
	}
	for try := 1; ; try++ {
		if err := ln.listenLocked(addr); addr.Port() != 0 || !pickedPortIsTaken(err, try) {
			return err
		}
	}
}

// listenLocked listens at addr with a new id, in place of any earlier one.
func (ln *Listener) listenLocked(addr netip.AddrPort) error {
	id, err := ln.reactor.NewID(ln.space)
	if err != nil {
		return err
	}
	if old := ln.id.Swap(id); old != nil {
		ln.reactor.CloseID(old)
	}
	// Otherwise :: takes IPv4 too.
	if ln.family == cmevents.IPv6 {
		if err := id.SetIPv6Only(true); err != nil {
			return err
		}
	}
	if err := id.Bind(addr); err != nil {
		return err
	}
	// The user reads the address without the lock, and a rebind leaves it as it is.
	if addr != ln.addr {
		ln.addr = id.LocalAddr()
	}
	if err := ln.prepare(id); err != nil {
		return err
	}
	ln.reactor.Route(id, (*listenerMember)(ln))
	return id.Listen(0)
}

// Addr returns the address listened on, with the port that was picked.
func (ln *Listener) Addr() netip.AddrPort { return ln.addr }

// ID returns the CM id below the listener, which the listener closes. A listener on
// one address replaces it when a bond fails over, or its address passes to another device.
func (ln *Listener) ID() *cmevents.ID { return ln.id.Load() }

// Close stops listening. Connections that it has accepted carry on.
func (ln *Listener) Close() error {
	ln.end(net.ErrClosed)
	return nil
}

// Done returns a channel that is closed when the listener has stopped.
func (ln *Listener) Done() <-chan struct{} { return ln.done }

// Err returns nil until the listener has stopped, and then why:
// [net.ErrClosed], [cmevents.ErrDeviceRemoved] if it was bound to a device that has
// gone, the failure to bind its address again after a fail-over, or that the driver siw has dropped it.
func (ln *Listener) Err() error {
	select {
	case <-ln.done:
		return ln.err
	default:
		return nil
	}
}

func (ln *Listener) end(cause error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.err != nil {
		return
	}
	ln.err = &Error{"listen", ln.addr, cause}
	id := ln.ID()
	if errors.Is(cause, errDriverClosedListener) {
		// Destroying the id would have the driver use memory that it has freed.
		ln.reactor.Unroute(id)
	} else if id != nil {
		ln.reactor.CloseID(id)
	}
	ln.demand.End()
	close(ln.done)
	ln.reactor.Leave((*listenerMember)(ln))
}

func (m *listenerMember) CMEvent(e cmevents.Event) {
	switch e.Type {
	case cmevents.EventConnectRequest:
		m.admit((*Listener)(m), e)
	case cmevents.EventDeviceRemoval:
		m.reactor.Log.Warn("a listener has lost its device", zap.Stringer("address", m.addr))
		m.Abort(cmevents.ErrDeviceRemoved)
	case cmevents.EventAddrChange:
		if !m.addr.Addr().IsUnspecified() {
			m.reactor.Lanes.Blocking.Go((*Listener)(m).rebind)
		}
	default:
	}
}

func (m *listenerMember) Shutdown() { m.Abort(loop.ErrClosed) }

func (m *listenerMember) Abort(cause error) {
	m.reactor.Lanes.Blocking.Go(func() { (*Listener)(m).end(cause) })
}

// refuse turns away a request for which no actor was made.
func (ln *Listener) refuse(logged string, request cmevents.Event, why error, privateData []byte) {
	ln.reactor.Counters.Refused.Add(1)
	ln.reactor.Log.Info(logged, zap.Stringer("peer", request.ID.RemoteAddr()), zap.Error(why))
	ln.reactor.Refuse(request.ID, privateData)
}

// atLimit says so if count, which only the reactor raises, has no room for one more. A limit of 0 or less is none.
func atLimit(count *atomic.Int64, limit int, of string) error {
	if limit > 0 && count.Load() >= int64(limit) {
		return fmt.Errorf("at its limit of %d %s", limit, of)
	}
	return nil
}
