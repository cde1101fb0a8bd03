package faulty

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// If Config.MaxDelay is set, a CM event is delayed with a chance of 1 in eventHeldOneIn.
const eventHeldOneIn = 3

// channel wraps a CM channel. Each of the inner channel's events passes through its id, which may
// delay it or replace it, and then waits in events to be fetched.
type channel struct {
	object
	inner  provider.EventChannel
	events *mergedQueue[provider.Event]
	// refusals closes the ids of requests that nobody will see. Closing is too slow to do in Next.
	refusals *lane.Lane
}

// NewEventChannel opens a connection-manager channel.
func (p *Provider) NewEventChannel() (provider.EventChannel, error) {
	if err := p.fault(NewEventChannel); err != nil {
		return nil, err
	}
	inner, err := p.inner.NewEventChannel()
	if err != nil {
		return nil, err
	}
	events, err := newMergedQueue[provider.Event](inner)
	if err != nil {
		return nil, err
	}
	c := &channel{inner: inner, events: events, refusals: lane.New(1)}
	c.init(p, nil, "CM channel")
	return c, nil
}

func (c *channel) FD() int { return c.events.FD() }

func (c *channel) NewID(space provider.PortSpace) (provider.ID, error) {
	if err := c.provider.fault(NewID); err != nil {
		return nil, err
	}
	inner, err := c.inner.NewID(space)
	if err != nil {
		return nil, err
	}
	return c.wrapID(inner), nil
}

func (c *channel) wrapID(inner provider.ID) *id {
	i := &id{inner: inner, channel: c}
	i.init(c.provider, nil, "id")
	store(c.provider, c.provider.ids, inner, i)
	return i
}

func (c *channel) Next() (provider.Event, bool, error) {
	if err := c.provider.fault(NextEvent); err != nil {
		return provider.Event{}, false, err
	}
	c.provider.routing.Lock()
	defer c.provider.routing.Unlock()
	for {
		if e, ok, err := c.events.Next(); ok || err != nil {
			return e, ok, err
		}
		e, ok, err := c.inner.Next()
		if !ok {
			return provider.Event{}, false, err
		}
		if e.Type == provider.EventConnectRequest {
			c.takeRequest(e)
		} else if i := lookup(c.provider, c.provider.ids, e.ID); i != nil {
			i.take(e)
		}
	}
}

// takeRequest wraps the id of a connection request, and reports the request to its listener.
// Provider.routing must be held.
func (c *channel) takeRequest(e provider.Event) {
	listener := lookup(c.provider, c.provider.ids, e.Listener)
	request := c.wrapID(e.ID)
	request.unaccepted.Store(true)
	if listener == nil || listener.boundDevice().gone() || request.boundDevice().gone() {
		c.refusals.Go(func() { _ = request.Close() })
		return
	}
	e.ID = request
	e.Listener = listener
	listener.report(e)
}

func (c *channel) Close() error {
	c.refusals.Wait()
	return c.close(c.inner.Close, c.events.release)
}

// results has an entry for each event that ends an asynchronous call. It gives the Call by which a
// hook knows the event, and the event that reports a failure instead.
var results = map[provider.EventType]struct {
	call    Call
	failure provider.EventType
}{
	provider.EventAddrResolved:  {call: AddrResult, failure: provider.EventAddrError},
	provider.EventRouteResolved: {call: RouteResult, failure: provider.EventRouteError},
	provider.EventMulticastJoin: {call: JoinResult, failure: provider.EventMulticastError},
}

// take passes on one of the id's events, or an injected failure in its place. Provider.routing must
// be held.
func (i *id) take(e provider.Event) {
	e.ID = i
	if result, ok := results[e.Type]; ok {
		if err := i.check(result.call); err != nil {
			e = provider.Event{Type: result.failure, ID: i, Group: e.Group, Status: statusOf(err)}
		}
	}
	// An id gets no events after the removal of its device. But one that resolves its address to a
	// device that is gone already must still learn that it has failed.
	if !i.boundDevice().gone() || e.Type == provider.EventAddrError {
		i.report(e)
	}
}

// statusOf returns the status of an event that reports err, which is a negative errno.
func statusOf(err error) int32 {
	errno, ok := errors.AsType[syscall.Errno](err)
	if !ok {
		errno = syscall.EIO
	}
	return -int32(errno)
}

// report queues an event behind the id's earlier ones, now or after a delay. Provider.routing must
// be held.
func (i *id) report(e provider.Event) {
	if i.closed.Load() {
		if e.Listener != nil {
			// This is a request to a closed listener, so nobody else will close its id.
			i.channel.refusals.Go(func() { _ = e.ID.Close() })
		}
		return
	}
	i.held = append(i.held, e)
	if len(i.held) > 1 {
		// An earlier event is being delayed, and its timer will release this one too.
		return
	}
	if delay := i.provider.delay(eventHeldOneIn); delay > 0 {
		time.AfterFunc(delay, func() {
			i.provider.routing.Lock()
			defer i.provider.routing.Unlock()
			i.release()
		})
		return
	}
	i.release()
}

// release hands the id's held events to its channel. Provider.routing must be held.
func (i *id) release() {
	for _, e := range i.held {
		i.channel.events.Push(e)
	}
	i.held = nil
}

// takeUnfetched removes and returns, in order, the id's events that the user has yet to fetch. For
// a listener these include its connection requests. Provider.routing must be held.
func (i *id) takeUnfetched() []provider.Event {
	queued := i.channel.events.Extract(func(e provider.Event) bool {
		return e.ID == provider.ID(i) || e.Listener == provider.ID(i)
	})
	events := slices.Concat(queued, i.held)
	i.held = nil
	return events
}

// moveTo sends the id's unfetched and future events to another channel, and returns the old
// channel.
func (i *id) moveTo(to *channel) (from *channel) {
	i.provider.routing.Lock()
	defer i.provider.routing.Unlock()
	from = i.channel
	i.held = i.takeUnfetched()
	i.channel = to
	i.release()
	return from
}
