package faulty

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const eventHeldOneIn = 3

type channel struct {
	object
	inner  provider.EventChannel
	events *mixer[provider.Event]
	// refusals destroys requests that nobody will see, which is too slow for Next.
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
	c := &channel{inner: inner, refusals: lane.New(1)}
	if c.events, err = newMixer[provider.Event](inner); err != nil {
		return nil, err
	}
	c.init(p, nil, "CM channel")
	return c, nil
}

func (c *channel) FD() int { return c.events.FD() }

func (c *channel) NewID(space provider.PortSpace) (provider.ID, error) {
	if err := c.p.fault(NewID); err != nil {
		return nil, err
	}
	inner, err := c.inner.NewID(space)
	if err != nil {
		return nil, err
	}
	return c.adopt(inner), nil
}

func (c *channel) adopt(inner provider.ID) *id {
	i := &id{inner: inner, channel: c}
	i.init(c.p, nil, "id")
	remember(c.p, c.p.ids, inner, i)
	return i
}

func (c *channel) Next() (provider.Event, bool, error) {
	if err := c.p.fault(NextEvent); err != nil {
		return provider.Event{}, false, err
	}
	c.p.routing.Lock()
	defer c.p.routing.Unlock()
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
		} else if i := recall(c.p, c.p.ids, e.ID); i != nil {
			i.take(e)
		}
	}
}

func (c *channel) takeRequest(e provider.Event) {
	listener, i := recall(c.p, c.p.ids, e.Listener), c.adopt(e.ID)
	i.unaccepted.Store(true)
	if listener == nil || listener.tie().gone() || i.tie().gone() {
		c.refusals.Go(func() { _ = i.Close() })
		return
	}
	e.ID, e.Listener = i, listener
	listener.report(e)
}

func (c *channel) Close() error {
	c.refusals.Wait()
	return c.close(c.inner.Close, c.events.release)
}

var results = map[provider.EventType]struct {
	call    Call
	failure provider.EventType
}{
	provider.EventAddrResolved:  {AddrResult, provider.EventAddrError},
	provider.EventRouteResolved: {RouteResult, provider.EventRouteError},
	provider.EventMulticastJoin: {JoinResult, provider.EventMulticastError},
}

// take passes on one of the id's events, or the failure that stands in for it. The routing lock must be held.
func (i *id) take(e provider.Event) {
	e.ID = i
	var err error
	if result, ok := results[e.Type]; ok {
		if err = i.check(result.call); err != nil {
			errno, ok := errors.AsType[syscall.Errno](err)
			if !ok {
				errno = syscall.EIO
			}
			e = provider.Event{Type: result.failure, ID: i, Group: e.Group, Status: -int32(errno)}
		}
	}
	// Nothing follows a removal, but an id that came to the device afterwards must hear that it is not there.
	if !i.tie().gone() || e.Type == provider.EventAddrError {
		i.report(e)
	}
}

// report queues an event behind the id's earlier ones, now or after a delay. The routing lock must be held.
func (i *id) report(e provider.Event) {
	if i.closed.Load() {
		if e.Listener != nil {
			i.channel.refusals.Go(func() { _ = e.ID.Close() })
		}
		return
	}
	if i.held = append(i.held, e); len(i.held) > 1 {
		return
	}
	if delay := i.p.delay(eventHeldOneIn); delay > 0 {
		time.AfterFunc(delay, func() {
			i.p.routing.Lock()
			defer i.p.routing.Unlock()
			i.release()
		})
		return
	}
	i.release()
}

func (i *id) release() {
	for _, e := range i.held {
		i.channel.events.Push(e)
	}
	i.held = nil
}

// unfetched takes back the events that are charged to the id. The routing lock must be held.
func (i *id) unfetched() []provider.Event {
	events := slices.Concat(i.channel.events.Extract(func(e provider.Event) bool {
		return e.ID == provider.ID(i) || e.Listener == provider.ID(i)
	}), i.held)
	i.held = nil
	return events
}

// moveTo sends the id's events, fetched from the wrapped channel or not, to another. It returns the old one.
func (i *id) moveTo(to *channel) (from *channel) {
	i.p.routing.Lock()
	defer i.p.routing.Unlock()
	from = i.channel
	i.held, i.channel = i.unfetched(), to
	i.release()
	return from
}
