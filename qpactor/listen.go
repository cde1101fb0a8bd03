package qpactor

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// Listener takes the requests that peers send to one address. It comes from [Listen] or
// [ListenGroup] for connections, and from [ListenEndpoints] or [Endpoint.Listen] for datagrams. Any
// goroutine may call its methods.
type Listener struct {
	reactor *reactor.Reactor
	listenerSpec

	// actors counts the listener's connections or endpoints that have not ended.
	actors atomic.Int64
	// halfOpen counts its connections that have not opened, or its datagram requests that wait for
	// an answer.
	halfOpen atomic.Int64
	// demand lets the device make QPs ahead of time for the listener's next connections.
	demand queues.Demand
	// sharedEndpoints has the endpoint that serves each local address. It belongs to the reactor.
	sharedEndpoints map[netip.Addr]*Endpoint

	// mu is held while the id is replaced and while the listener ends, so that the two never
	// overlap.
	mu sync.Mutex
	id atomic.Pointer[cmevents.ID]
	// addr does not change once the user has the listener. err is set before done is closed.
	addr netip.AddrPort
	done chan struct{}
	err  error
}

// listenerSpec is what differs between a listener for connections and one for datagrams.
type listenerSpec struct {
	space  cmevents.PortSpace
	family cmevents.Family
	// prepare checks and sets up an id that has been bound, before it listens.
	prepare func(*cmevents.ID) error
	// admit takes a request, and owns the request's id. It runs on the reactor.
	admit func(ln *Listener, request cmevents.Event)
}

// Listen accepts connections at "host:port", until the listener or the loop is closed. It listens
// in the calling thread's network namespace. Callbacks can begin before Listen returns.
//
// An empty host or :: means every device, including those that are added later, in both IP
// families. 0.0.0.0 means the same for IPv4 alone. Port 0 picks a port, which [Listener.Addr]
// returns.
func Listen(l *loop.Loop, address string, config Config, handler Handler) (*Listener, error) {
	return listenForConns(l, func() *loop.Loop { return l }, address, config, handler)
}

// ListenGroup accepts connections at "host:port", and gives them to the group's loops in turn. The
// listener itself runs on the first loop. [Listen] describes the forms that the address can take.
func ListenGroup(g *loop.Group, address string, config Config, handler Handler) (*Listener, error) {
	return listenForConns(g.Loops()[0], g.Next, address, config, handler)
}

// listenForConns starts a listener on l. nextLoop picks the loop for each of its connections.
func listenForConns(
	l *loop.Loop, nextLoop func() *loop.Loop, address string, config Config, handler Handler,
) (*Listener, error) {
	s, err := newSettings(config, handler)
	if err != nil {
		return nil, &Error{Op: "listen", Err: err}
	}
	// The first call is slow, so it must not be left to the reactor.
	processLedger()
	ln, err := listen(l, address, listenerSpec{
		space:   cmevents.SpaceTCP,
		family:  s.Family,
		prepare: func(id *cmevents.ID) error { return s.prepareListener(l, id) },
		admit:   func(ln *Listener, request cmevents.Event) { ln.admitConn(nextLoop(), s, request) },
	})
	if err != nil {
		return nil, err
	}
	if sockets := ln.socketsToWatch(); len(sockets) > 0 {
		go ln.watchSockets(sockets)
	}
	return ln, nil
}

// prepareListener sets the options of a listener's id. It fails if the settings would fail every
// request.
func (s *settings) prepareListener(l *loop.Loop, id *cmevents.ID) error {
	limits := id.PrivateDataLimits()
	err := checkDataLength("the length of Config.RefusalData", s.RefusalData, limits.Reject, "this transport")
	if err != nil {
		return err
	}
	if err := setTOS(id, s.TOS); err != nil {
		return err
	}
	err = checkDataLength("the length of Config.PrivateData", s.PrivateData, limits.Accept, "this transport")
	if err != nil {
		return err
	}
	return checkSomeDeviceFits(l, id, func(device *queues.Traits) error {
		_, _, err := s.fitTo(device)
		return err
	})
}

// Addr returns the address that the listener is bound to, with the port that was picked.
func (ln *Listener) Addr() netip.AddrPort { return ln.addr }

// ID returns the listener's CM id, which the listener closes. A listener on a single address
// replaces its id when a bond fails over, or when the address moves to another device.
func (ln *Listener) ID() *cmevents.ID { return ln.id.Load() }

// Close stops listening. The connections and endpoints that the listener has accepted carry on.
func (ln *Listener) Close() error {
	ln.end(net.ErrClosed)
	return nil
}

// Done returns a channel that is closed when the listener has stopped.
func (ln *Listener) Done() <-chan struct{} { return ln.done }

// Err returns nil until the listener has stopped. It then returns an [*Error] that says why:
//
//   - The listener, its loop or its endpoint was closed ([net.ErrClosed]).
//   - The device that it was bound to has gone ([cmevents.ErrDeviceRemoved]).
//   - Its address could not be bound again after a fail-over.
//   - The siw driver has closed its socket.
func (ln *Listener) Err() error {
	select {
	case <-ln.done:
		return ln.err
	default:
		return nil
	}
}

// end stops the listener, and keeps the first cause. It may block.
func (ln *Listener) end(cause error) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.err != nil {
		return
	}
	ln.err = &Error{Op: "listen", Addr: ln.addr, Err: cause}
	id := ln.ID()
	if errors.Is(cause, errDriverClosedListener) {
		// The id is left open, since destroying it would make the driver use memory that it has
		// freed.
		ln.reactor.UnrouteCM(id)
	} else if id != nil {
		ln.reactor.CloseID(id)
	}
	ln.demand.End()
	close(ln.done)
	ln.reactor.Leave((*listenerMember)(ln))
}

// listenerMember is a Listener as the reactor sees it: a member of its loop, and the owner of an
// id.
type listenerMember Listener

// CMEvent takes one of the connection manager's events for the listener's id.
func (m *listenerMember) CMEvent(event cmevents.Event) {
	ln := (*Listener)(m)
	switch event.Type {
	case cmevents.EventConnectRequest:
		ln.admit(ln, event)
	case cmevents.EventDeviceRemoval:
		ln.reactor.Log.Warn("a listener has lost its device", zap.Stringer("address", ln.addr))
		m.Abort(cmevents.ErrDeviceRemoved)
	case cmevents.EventAddrChange:
		if !ln.isWildcard() {
			ln.reactor.Lanes.Blocking.Go(ln.rebind)
		}
	default:
	}
}

// Shutdown ends the listener when its loop begins to shut down.
func (m *listenerMember) Shutdown() { m.Abort(loop.ErrClosed) }

// Abort ends the listener on a lane, so that the caller need not wait.
func (m *listenerMember) Abort(cause error) {
	ln := (*Listener)(m)
	ln.reactor.Lanes.Blocking.Go(func() { ln.end(cause) })
}

func (ln *Listener) isWildcard() bool { return ln.addr.Addr().IsUnspecified() }
