package qpactor

import (
	"cmp"
	"context"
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
	r    *reactor.Reactor
	id   atomic.Pointer[cmevents.ID]
	addr netip.AddrPort
	// prepare sets up a bound id.
	prepare func(*cmevents.ID) error
	// admit runs on the reactor, and owns the request's id.
	admit func(ln *Listener, request cmevents.Event)

	conns, halfOpen atomic.Int64

	// replacing keeps a change of id apart from the end.
	replacing sync.Mutex
	closing   sync.Once
	done      chan struct{}
	err       error
}

type listenerMember Listener

// Listen accepts connections at "host:port", until the listener or the loop is
// closed. An empty host or :: means every device, also those added later, in both IP
// families; 0.0.0.0 is for IPv4 alone. Port 0 picks one.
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
	return listen(home, cmevents.SpaceTCP, set.Family, address, prepare, func(ln *Listener, request cmevents.Event) {
		ln.admitConn(next(), set, request)
	})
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
	for try := 1; ; try++ {
		if ln, err := listenAt(l, space, family, addr, prepare, admit); addr.Port() != 0 || !pickedPortIsTaken(err, try) {
			return ln, err
		}
	}
}

func listenAt(l *loop.Loop, space cmevents.PortSpace, family cmevents.Family, addr netip.AddrPort,
	prepare func(*cmevents.ID) error, admit func(*Listener, cmevents.Event),
) (*Listener, error) {
	ln := &Listener{r: reactorOf(l), prepare: prepare, admit: admit, done: make(chan struct{})}
	id, err := ln.r.NewID(space)
	if err != nil {
		return nil, &Error{"listen", addr, err}
	}
	ln.id.Store(id)
	if err = bindIn(family, id, addr); err == nil {
		ln.addr = id.LocalAddr()
		err = prepare(id)
	}
	if err == nil {
		err = ln.r.Join((*listenerMember)(ln))
	}
	if err != nil {
		ln.r.CloseID(id)
		return nil, &Error{"listen", addr, err}
	}
	ln.r.Route(id, (*listenerMember)(ln))
	if err := id.Listen(0); err != nil {
		ln.end(err)
		return nil, &Error{"listen", addr, err}
	}
	ln.warnIfUnreachable()
	return ln, nil
}

// Addr returns the address listened on, with the port that was picked.
func (ln *Listener) Addr() netip.AddrPort { return ln.addr }

// ID returns the CM id below the listener, which the listener closes. A listener on
// one address replaces it when a bond fails over.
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
// gone, or the failure to bind its address again after a fail-over.
func (ln *Listener) Err() error {
	select {
	case <-ln.done:
		return ln.err
	default:
		return nil
	}
}

func (ln *Listener) end(cause error) {
	ln.closing.Do(func() {
		ln.replacing.Lock()
		defer ln.replacing.Unlock()
		ln.err = &Error{"listen", ln.addr, cause}
		ln.r.CloseID(ln.ID())
		close(ln.done)
		ln.r.Leave((*listenerMember)(ln))
	})
}

func (m *listenerMember) CMEvent(e cmevents.Event) {
	switch e.Type {
	case cmevents.EventConnectRequest:
		m.admit((*Listener)(m), e)
	case cmevents.EventDeviceRemoval:
		m.r.Log.Warn("a listener has lost its device", zap.Stringer("address", m.addr))
		m.Abort(cmevents.ErrDeviceRemoved)
	case cmevents.EventAddrChange:
		if !m.addr.Addr().IsUnspecified() {
			m.r.Lanes.Blocking.Go((*Listener)(m).rebind)
		}
	default:
	}
}

func (m *listenerMember) Shutdown() { m.Abort(loop.ErrClosed) }

func (m *listenerMember) Abort(cause error) {
	m.r.Lanes.Blocking.Go(func() { (*Listener)(m).end(cause) })
}

// refuse turns away a request for which no actor was made.
func (ln *Listener) refuse(logged string, request cmevents.Event, why error, privateData []byte) {
	ln.r.Counters.Refused.Add(1)
	ln.r.Log.Info(logged, zap.Stringer("peer", request.ID.RemoteAddr()), zap.Error(why))
	ln.r.Refuse(request.ID, privateData)
}

// overLimit returns the admission limit that one more connection would pass. Only the reactor adds connections.
func (ln *Listener) overLimit(maxConns, maxHalfOpen int) error {
	if maxConns > 0 && ln.conns.Load() >= int64(maxConns) {
		return fmt.Errorf("at its limit of %d connections (Config.MaxConns)", maxConns)
	}
	if maxHalfOpen > 0 && ln.halfOpen.Load() >= int64(maxHalfOpen) {
		return fmt.Errorf("at its limit of %d connections being opened (Config.MaxHalfOpen)", maxHalfOpen)
	}
	return nil
}
