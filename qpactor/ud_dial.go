package qpactor

import (
	"context"
	"errors"
	"fmt"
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
	set, err := newEndpointSettings(config, handler)
	if err == nil {
		err = reactorOf(l).MayWait()
	}
	var e *Endpoint
	if err == nil {
		e, err = startEndpoint(l, set, set.LocalAddr, nil)
	}
	if err == nil {
		err = e.awaitOpen(context.Background(), nil)
	}
	if err != nil {
		return nil, &Error{Op: "open endpoint", Err: err}
	}
	return e, nil
}

// startEndpoint begins to open an endpoint on addr, or on the default address.
func startEndpoint(l *loop.Loop, set *endpointSettings, addr netip.Addr, server *endpointServer) (*Endpoint, error) {
	id, err := reactorOf(l).NewID(set.Space)
	if err != nil {
		return nil, err
	}
	e, err := newEndpoint(l, set, id, func(e *Endpoint) { e.server = server })
	if err != nil {
		return nil, errors.Join(err, id.Close())
	}
	bind := func() (err error) {
		if !addr.IsValid() || addr.IsUnspecified() {
			if addr, err = defaultAddr(l.Provider(), set.Family); err != nil {
				return err
			}
		}
		if err := setTOS(id, set.TOS); err != nil {
			return err
		}
		return id.Bind(netip.AddrPortFrom(addr, 0))
	}
	e.r.Post(func() { e.build(bind) })
	return e, nil
}

// DialEndpoint asks the listener at "host:port" for its QP, and opens an
// endpoint on the device that leads there. [Endpoint.Peer] is the answer. That
// is all the connection there is: neither side learns when the other has gone.
//
// It waits, and fails, as [Dial] does.
func DialEndpoint(ctx context.Context, l *loop.Loop, address string, config EndpointConfig, handler EndpointHandler) (*Endpoint, error) {
	set, err := newEndpointSettings(config, handler)
	var e *Endpoint
	var remote netip.AddrPort
	if err == nil {
		err = reactorOf(l).MayWait()
	}
	if err == nil {
		remote, err = search{set.Family, set.LocalAddr, set.HandshakeTimeout}.run(ctx, address, func(ctx context.Context, to netip.AddrPort) (err error) {
			e, err = dialEndpoint(ctx, l, to, set)
			return err
		})
	}
	if err != nil {
		reactorOf(l).Counters.FailedDials.Add(1)
		return nil, &Error{"dial", remote, err}
	}
	return e, nil
}

func dialEndpoint(ctx context.Context, l *loop.Loop, remote netip.AddrPort, set *endpointSettings) (*Endpoint, error) {
	q, err := newLookup(ctx, reactorOf(l), set)
	if err != nil {
		return nil, err
	}
	defer q.end()
	answer, err := q.run(set.LocalAddr, remote, set.PrivateData)
	if err != nil {
		return nil, err
	}
	e, err := newEndpoint(l, set, q.id, func(e *Endpoint) {
		e.peer, e.peerData = Peer(answer.UD), answer.PrivateData
		for _, event := range q.seen {
			e.showCMEvent(event)
		}
	})
	if err != nil {
		return nil, err
	}
	q.id = nil
	e.r.Post(func() { e.build(nil) })
	return e, e.awaitOpen(ctx, func() error { return context.Cause(ctx) })
}

// Resolve asks the listener at "host:port" for its QP, so that one endpoint can
// talk to many servers. It sends privateData, of up to 180 bytes, and returns
// that of the acceptance. It waits, and fails, as [Dial] does.
func (e *Endpoint) Resolve(ctx context.Context, address string, privateData []byte) (peer Peer, reply []byte, err error) {
	if err := e.refusal(); err != nil {
		return Peer{}, nil, err
	}
	if err := e.r.MayWait(); err != nil {
		return Peer{}, nil, &Error{Op: "resolve", Err: err}
	}
	var answer cmevents.Event
	from := e.local.Addr()
	remote, err := search{e.set.Family, from, e.set.HandshakeTimeout}.run(ctx, address, func(ctx context.Context, to netip.AddrPort) error {
		q, err := newLookup(ctx, e.r, e.set)
		if err != nil {
			return err
		}
		defer q.end()
		answer, err = q.run(from, to, privateData)
		for _, event := range q.seen {
			e.showCMEvent(event)
		}
		return err
	})
	if err != nil {
		return Peer{}, nil, &Error{"resolve", remote, err}
	}
	return e.resolvedPeer(Peer(answer.UD)), answer.PrivateData, nil
}

// lookup is one question to a listener. Its slow calls run on the goroutine that waits for it.
type lookup struct {
	r      *reactor.Reactor
	set    *endpointSettings
	id     *cmevents.ID
	ctx    context.Context
	cancel context.CancelCauseFunc
	events chan cmevents.Event
	seen   []cmevents.Event
}

func newLookup(ctx context.Context, r *reactor.Reactor, set *endpointSettings) (*lookup, error) {
	// Each step has one answer, and few events come unasked.
	q := &lookup{r: r, set: set, events: make(chan cmevents.Event, 16)}
	q.ctx, q.cancel = context.WithCancelCause(ctx)
	err := r.Join(q)
	if err == nil {
		q.id, err = r.NewID(set.Space)
	}
	if err != nil {
		q.end()
		return nil, err
	}
	r.Route(q.id, q)
	return q, nil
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
	q.cancel(nil)
	if q.id != nil {
		q.r.CloseID(q.id)
	}
	q.r.Leave(q)
}

func (q *lookup) run(from netip.Addr, remote netip.AddrPort, privateData []byte) (answer cmevents.Event, err error) {
	ctx := q.ctx
	if limit := q.set.HandshakeTimeout; limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("Config.HandshakeTimeout is %v", limit))
		defer cancel()
	}
	var source netip.AddrPort
	if from.IsValid() {
		source = netip.AddrPortFrom(from, 0)
	}
	if err := errors.Join(checkDataLength("the private data", privateData, q.id.PrivateDataLimits().Connect, "a datagram request"),
		setTOS(q.id, q.set.TOS)); err != nil {
		return answer, err
	}
	for _, step := range []struct {
		name   string
		start  func() error
		answer cmevents.EventType
	}{
		{"resolve address", func() error { return q.id.ResolveAddr(source, remote, 0) }, cmevents.EventAddrResolved},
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
