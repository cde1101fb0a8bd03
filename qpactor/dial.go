package qpactor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// Connections and endpoints dial in one way. The dialling goroutine tries each of a name's
// addresses (dial_addresses.go). For each it makes an attempt, which finds the device and the route
// and then hands its id to the new actor. They differ only in the order of the QP and the request:
// a connection needs its QP before it can send its request, and an endpoint asks first.

// mostPendingEvents bounds the events that wait for the dialling goroutine. Each step has one
// answer, and few events come unasked.
const mostPendingEvents = 8

// defaultResolveTimeout leaves the time limit of ResolveAddr and ResolveRoute to package cmevents.
const defaultResolveTimeout = 0

// dialer is the settings that a dial needs, from a Config or an EndpointConfig.
type dialer struct {
	loop   *loop.Loop
	space  cmevents.PortSpace
	family cmevents.Family
	// from is the address to dial from. The zero value lets the route decide.
	from       netip.Addr
	tos        uint8
	ackTimeout time.Duration
	// timeout is HandshakeTimeout.
	timeout time.Duration
	// namespace is where to dial. If it is nil, that is the calling thread's network namespace.
	namespace *netns.Namespace
	// lane runs the calls to the CM that may block.
	lane *lane.Lane
}

// dial returns the actor that try makes at the first of a name's addresses that answers.
func dial[Actor any](
	ctx context.Context, d *dialer, address string, try func(context.Context, netip.AddrPort) (*Actor, error),
) (*Actor, error) {
	var dialled *Actor
	remote, err := d.tryAddresses(ctx, address, func(ctx context.Context, to netip.AddrPort) (err error) {
		dialled, err = try(ctx, to)
		return err
	})
	if err != nil {
		return nil, dialFailed(d.loop, remote, err)
	}
	return dialled, nil
}

// dialFailed counts a failed dial, and returns its error.
func dialFailed(l *loop.Loop, remote netip.AddrPort, cause error) error {
	reactorOf(l).Counters.FailedDials.Add(1)
	return &Error{Op: "dial", Addr: remote, Err: cause}
}

// attempt is one try at one address, for as long as no actor owns its id. The dialling goroutine
// starts each call to the CM, and the reactor passes it the answers.
type attempt struct {
	*dialer
	reactor *reactor.Reactor
	// id is nil once an actor has taken it over.
	id *cmevents.ID
	// cancel lets the loop's shutdown end the attempt.
	cancel context.CancelCauseFunc
	// pending holds the events that the goroutine has yet to read, and seen those that it has read.
	pending chan *cmevents.Event
	seen    []cmevents.Event
	// failed has room for the error of a call on a lane. A call that fails gets no answer, so the
	// attempt ends there, and there is at most one such error.
	failed chan error
}

// attempt makes an id and runs steps with it. It then destroys the id, unless steps has handed it
// over to an actor. The context that steps gets also ends if the loop shuts down.
func (d *dialer) attempt(ctx context.Context, steps func(context.Context, *attempt) error) error {
	a := &attempt{
		dialer:  d,
		reactor: reactorOf(d.loop),
		pending: make(chan *cmevents.Event, mostPendingEvents),
		failed:  make(chan error, 1),
	}
	ctx, a.cancel = context.WithCancelCause(ctx)
	defer a.cancel(nil)
	if err := a.reactor.Join(a); err != nil {
		return err
	}
	defer a.end()

	id, err := a.reactor.NewID(d.space)
	if err != nil {
		return err
	}
	a.id = id
	a.reactor.RouteCM(id, a)
	return steps(ctx, a)
}

// end destroys the id, unless an actor has taken it over. The dial does not wait for that, because
// a call that it has given up on may still hold the id.
func (a *attempt) end() {
	if a.id == nil {
		a.reactor.Leave(a)
		return
	}
	a.reactor.Lanes.Blocking.Go(func() {
		a.reactor.CloseID(a.id)
		a.reactor.Leave(a)
	})
}

// findRoute gives the id its device, and a route to the peer.
func (a *attempt) findRoute(ctx context.Context, remote netip.AddrPort) error {
	if ctx.Err() != nil {
		return gaveUp(ctx, "resolve address", a.id)
	}
	if err := setTOS(a.id, a.tos); err != nil {
		return err
	}
	// This call makes the id's socket, on a provider that has one. It stays on this goroutine,
	// whose thread may be in a network namespace of its own.
	err := a.call(func(id *cmevents.ID) error {
		return a.namespace.Do(func() error {
			return id.ResolveAddr(netip.AddrPortFrom(a.from, 0), remote, defaultResolveTimeout)
		})
	})
	if err != nil {
		return err
	}
	if _, err := a.await(ctx, "resolve address", cmevents.EventAddrResolved); err != nil {
		return err
	}

	resolveRoute := func(id *cmevents.ID) error {
		// The ACK timeout travels with the request only if it is set before the route is resolved.
		if err := setACKTimeout(id, a.ackTimeout); err != nil {
			return err
		}
		return id.ResolveRoute(defaultResolveTimeout)
	}
	if queues.AsQuick(a.id) == nil {
		a.startCall(resolveRoute)
	} else if err := a.call(resolveRoute); err != nil {
		return err
	}
	_, err = a.await(ctx, "resolve route", cmevents.EventRouteResolved)
	return err
}

// call makes a call to the CM on the dialling goroutine.
func (a *attempt) call(call func(*cmevents.ID) error) error {
	if queues.AsQuick(a.id) == nil {
		return call(a.id)
	}
	return callQuickly(a.reactor, a.id, a, func() error { return call(a.id) })
}

// startCall makes a call to the CM on a lane, so that the dial can be given up while the call
// blocks. If the call fails, await returns its error.
func (a *attempt) startCall(call func(*cmevents.ID) error) {
	id := a.id
	a.lane.Go(func() {
		if err := call(id); err != nil {
			a.failed <- err
		}
	})
}

// await waits for the event that answers the latest call. step names that call in errors.
func (a *attempt) await(ctx context.Context, step string, answer cmevents.EventType) (cmevents.Event, error) {
	for ctx.Err() == nil {
		select {
		case event := <-a.pending:
			a.seen = append(a.seen, *event)
			if event.Err != nil || event.Type == answer {
				return *event, event.Err
			}
		case err := <-a.failed:
			return cmevents.Event{}, err
		case <-ctx.Done():
		}
	}
	return cmevents.Event{}, gaveUp(ctx, step, a.id)
}

// dialledActor is a new Conn or Endpoint, made for an attempt's id.
type dialledActor interface {
	// join makes the actor a member of its loop, and the owner of the id.
	join() error
	// observeCMEvents shows events to the handler's OnCMEvent.
	observeCMEvents(events ...cmevents.Event)
	// finishDial begins the actor's own steps, on the reactor.
	finishDial()
	// awaitDial waits until those steps have opened the actor, or returns the reason why they will
	// not.
	awaitDial(ctx context.Context) error
}

// handOver gives the id to the actor, whose CM events go to handler. It waits until the actor has
// opened, or returns the reason why it never will.
func (a *attempt) handOver(ctx context.Context, actor dialledActor, handler reactor.CMHandler) error {
	actor.observeCMEvents(a.seen...)
	if err := actor.join(); err != nil {
		return err
	}
	a.id = nil
	a.reactor.RunOrPost(func() {
		// An event such as the device's removal may have come since the last step.
		for len(a.pending) > 0 {
			handler.CMEvent(*<-a.pending)
		}
		actor.finishDial()
	})
	return actor.awaitDial(ctx)
}

// CMEvent passes an event to the dialling goroutine.
func (a *attempt) CMEvent(event cmevents.Event) {
	select {
	case a.pending <- &event:
	default:
	}
}

// Shutdown ends the attempt when its loop begins to shut down.
func (a *attempt) Shutdown() { a.cancel(loop.ErrClosed) }

// Abort ends the attempt when the shutdown's deadline has passed.
func (a *attempt) Abort(cause error) { a.cancel(cause) }

// gaveUp explains a dial whose context has ended during the named step.
func gaveUp(ctx context.Context, step string, id *cmevents.ID) error {
	cause := context.Cause(ctx)
	if !errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("%s: %w", step, cause)
	}
	where := ""
	if device := id.Device(); device != nil {
		where = " on " + device.String()
	}
	kinds := errors.Join(cmevents.ErrUnreachable, os.ErrDeadlineExceeded, cause)
	return errs.Worded(kinds, "%s: timed out: no answer%s (%v); "+
		"is the peer up, and on an RDMA network that this host reaches?", step, where, cause)
}

// handshakeLimitError is the cause of a handshake that has had all of its HandshakeTimeout.
// Every dial makes one, so the text is left until somebody asks for it.
type handshakeLimitError time.Duration

func (e handshakeLimitError) Error() string {
	return fmt.Sprintf("Config.HandshakeTimeout is %v", time.Duration(e))
}

func (handshakeLimitError) Unwrap() error { return os.ErrDeadlineExceeded }
