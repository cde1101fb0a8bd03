package qpactor

import (
	"context"
	"errors"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// OpenEndpoint opens an endpoint on config.LocalAddr. It finds peers with
// [Endpoint.Resolve] or [Endpoint.PeerAt], and is found after [Endpoint.Listen].
// Callbacks can begin before it returns. A callback may call it, unless the loop is inline.
//
// A device without UD, such as kernel iWARP, gives [errors.ErrUnsupported].
func OpenEndpoint(l *loop.Loop, config EndpointConfig, handler EndpointHandler) (*Endpoint, error) {
	e, err := openEndpoint(l, config, handler)
	if err != nil {
		return nil, &Error{Op: "open endpoint", Err: err}
	}
	return e, nil
}

func openEndpoint(l *loop.Loop, config EndpointConfig, handler EndpointHandler) (*Endpoint, error) {
	set, err := newEndpointSettings(config, handler)
	if err != nil {
		return nil, err
	}
	defer set.namespace.release()
	if err := reactorOf(l).MayWait(); err != nil {
		return nil, err
	}
	e, err := startEndpoint(l, set, set.LocalAddr, nil)
	if err != nil {
		return nil, err
	}
	return e, e.awaitOpen(context.Background(), nil)
}

// startEndpoint begins to open an endpoint on addr, or on the default address.
func startEndpoint(l *loop.Loop, set *endpointSettings, addr netip.Addr, listener *Listener) (*Endpoint, error) {
	id, err := reactorOf(l).NewID(set.Space)
	if err != nil {
		return nil, err
	}
	e := newEndpoint(l, set, id, listener)
	if err := e.join(); err != nil {
		return nil, errors.Join(err, id.Close())
	}
	e.reactor.Post(func() { e.runStep(e.reactor.Lanes.Setup, func() error { return e.bind(addr) }, e.build) })
	return e, nil
}

// bind gives the id its device. It may block.
func (e *Endpoint) bind(addr netip.Addr) (err error) {
	if !addr.IsValid() || addr.IsUnspecified() {
		if addr, err = defaultAddr(e.reactor.Provider, e.settings.Family); err != nil {
			return err
		}
	}
	return e.bindID(e.id, addr)
}

func (e *Endpoint) bindID(id *cmevents.ID, addr netip.Addr) error {
	if err := setTOS(id, e.settings.TOS); err != nil {
		return err
	}
	return id.Bind(netip.AddrPortFrom(addr, 0))
}

// DialEndpoint asks the listener at "host:port" for its QP, and opens an
// endpoint on the device that leads there. [Endpoint.Peer] is the answer. That
// is all the connection there is: neither side learns when the other has gone.
//
// It waits, and fails, as [Dial] does.
func DialEndpoint(ctx context.Context, l *loop.Loop, address string, config EndpointConfig, handler EndpointHandler) (*Endpoint, error) {
	set, err := newEndpointSettings(config, handler)
	if err != nil {
		return nil, dialFailed(l, netip.AddrPort{}, err)
	}
	defer set.namespace.release()
	return dial(ctx, l, address, search{set.Family, set.LocalAddr, set.HandshakeTimeout}, set.dialAddr)
}

func (s *endpointSettings) dialAddr(ctx context.Context, l *loop.Loop, remote netip.AddrPort) (*Endpoint, error) {
	q := &lookup{reactor: reactorOf(l), settings: s}
	defer q.end()
	answer, err := q.run(ctx, s.LocalAddr, remote, s.PrivateData)
	if err != nil {
		return nil, err
	}
	e := newEndpoint(l, s, q.id, nil)
	e.peer, e.peerData = Peer(answer.UD), answer.PrivateData
	e.showCMEvents(q.seen...)
	if err := e.join(); err != nil {
		return nil, err
	}
	q.id = nil
	e.reactor.Post(e.build)
	return e, e.awaitOpen(ctx, func() error { return context.Cause(ctx) })
}

// Resolve asks the listener at "host:port" for its QP, so that one endpoint can
// talk to many servers. It sends privateData, of up to 180 bytes, and returns
// that of the acceptance. It waits, and fails, as [Dial] does.
func (e *Endpoint) Resolve(ctx context.Context, address string, privateData []byte) (peer Peer, reply []byte, err error) {
	if err := e.refusal(); err != nil {
		return Peer{}, nil, err
	}
	var answer cmevents.Event
	from := e.local.Addr()
	remote, err := search{e.settings.Family, from, e.settings.HandshakeTimeout}.run(ctx, e.loop, address, func(ctx context.Context, to netip.AddrPort) (err error) {
		q := &lookup{reactor: e.reactor, settings: e.settings}
		defer q.end()
		answer, err = q.run(ctx, from, to, privateData)
		e.showCMEvents(q.seen...)
		return err
	})
	if err != nil {
		return Peer{}, nil, &Error{"resolve", remote, err}
	}
	return e.resolvedPeer(Peer(answer.UD)), answer.PrivateData, nil
}

// lookup is one question to a listener. Its slow calls run on the goroutine that waits for it.
type lookup struct {
	reactor  *reactor.Reactor
	settings *endpointSettings
	id       *cmevents.ID
	cancel   context.CancelCauseFunc
	events   chan cmevents.Event
	seen     []cmevents.Event
}

func (q *lookup) Shutdown()         { q.cancel(loop.ErrClosed) }
func (q *lookup) Abort(cause error) { q.cancel(cause) }

func (q *lookup) CMEvent(event cmevents.Event) {
	select {
	case q.events <- event:
	default:
	}
}

func (q *lookup) end() {
	if q.id != nil {
		q.reactor.CloseID(q.id)
	}
	q.reactor.Leave(q)
}

// run may be called once, and end must follow.
func (q *lookup) run(ctx context.Context, from netip.Addr, remote netip.AddrPort, privateData []byte) (answer cmevents.Event, err error) {
	ctx, q.cancel = context.WithCancelCause(ctx)
	defer q.cancel(nil)
	if err := q.reactor.Join(q); err != nil {
		return answer, err
	}
	if q.id, err = q.reactor.NewID(q.settings.Space); err != nil {
		return answer, err
	}
	if err := checkDataLength("the private data", privateData, q.id.PrivateDataLimits().Connect, "a datagram request"); err != nil {
		return answer, err
	}
	// Each step has one answer, and few events come unasked.
	q.events = make(chan cmevents.Event, 16)
	q.reactor.Route(q.id, q)
	for _, step := range []struct {
		name   string
		start  func() error
		answer cmevents.EventType
	}{
		{"resolve address", func() error { return q.resolveAddr(from, remote) }, cmevents.EventAddrResolved},
		{"resolve route", func() error { return q.id.ResolveRoute(0) }, cmevents.EventRouteResolved},
		{"connect", func() error { return q.id.Connect(cmevents.ConnParam{PrivateData: privateData}) }, cmevents.EventEstablished},
	} {
		if ctx.Err() != nil {
			return answer, gaveUp(ctx, step.name, q.id)
		}
		if err := step.start(); err != nil {
			return answer, err
		}
		if answer, err = q.await(ctx, step.name, step.answer); err != nil {
			return answer, err
		}
	}
	return answer, nil
}

// resolveAddr makes the id's socket, if it has one, in the endpoint's namespace.
func (q *lookup) resolveAddr(from netip.Addr, remote netip.AddrPort) error {
	return q.settings.namespace.Do(func() error { return resolveAddr(q.id, q.settings.TOS, from, remote) })
}

func (q *lookup) await(ctx context.Context, step string, want cmevents.EventType) (cmevents.Event, error) {
	for {
		select {
		case event := <-q.events:
			q.seen = append(q.seen, event)
			if event.Err != nil || event.Type == want {
				return event, event.Err
			}
		case <-ctx.Done():
			return cmevents.Event{}, gaveUp(ctx, step, q.id)
		}
	}
}
