package cmevents

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/fdwait"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// stack is the internal object that a [verbs.Provider] carries (see package handle). Besides the
// provider, it has the methods that turn the provider's objects into those of package verbs.
type stack interface {
	provider.Provider
	PublicDevice(provider.Device) *verbs.Device
	PublicQP(*verbs.PD, verbs.QPConfig, func(provider.PD, provider.QPConfig) (provider.QP, error)) (*verbs.QP, error)
	PublicQPAttr(provider.QPAttr) verbs.QPAttr
	PublicAHAttr(provider.AHAttr) verbs.AHAttr
}

// Channel carries the events of any number of ids.
type Channel struct {
	inner    provider.EventChannel
	provider *verbs.Provider
	stack    stack
	waiter   fdwait.Waiter
	// fetchMu is held from fetching an event until its ids have been looked up. It also guards the
	// fields below.
	fetchMu         sync.Mutex
	onAcceptFailure func(AcceptFailure)
	// zones caches the results of zoneOf.
	zones map[zoneKey]string
}

// openIDs maps each provider.ID to its *ID. All channels share the map, because ids can move
// between them.
var openIDs sync.Map

// openID returns the ID for a provider's id, or nil if it has been closed.
func openID(inner provider.ID) *ID {
	value, _ := openIDs.Load(inner)
	id, _ := value.(*ID)
	return id
}

// NewChannel opens a channel on a provider.
func NewChannel(p *verbs.Provider) (*Channel, error) {
	if p == nil {
		return nil, &Error{Op: "open CM channel", Err: errs.Invalid("the provider is nil; get one from verbs.Open")}
	}
	providerStack, _ := handle.Get[provider.Provider](p).(stack)
	inner, err := providerStack.NewEventChannel()
	if err != nil {
		return nil, &Error{Op: "open CM channel", Err: err}
	}
	return &Channel{inner: inner, provider: p, stack: providerStack}, nil
}

// NewID makes an id whose events come on this channel.
func (c *Channel) NewID(space PortSpace) (*ID, error) {
	if space != SpaceTCP && !space.isDatagram() {
		err := errs.Invalid("unknown port space %s; use SpaceTCP, SpaceUDP or SpaceIPoIB", space)
		return nil, &Error{Op: "create CM id", Err: err}
	}
	inner, err := c.inner.NewID(provider.PortSpace(space))
	if err != nil {
		return nil, &Error{Op: "create CM id", Err: err}
	}
	return c.register(&ID{inner: inner, space: space}), nil
}

// register completes a new ID, and lets events find it. The caller has set inner and space. For an
// id that came with a connect request, the caller has set request too, and holds c.fetchMu.
func (c *Channel) register(id *ID) *ID {
	id.dual = new(dualStack)
	if id.request != nil {
		id.zone = c.zoneOf(id.inner.Route())
	}
	switch id.inner.(type) {
	case provider.QPAdopter:
		id.idHandle = handle.To(idShortcuts{Adopter: (*adoptingID)(id)})
	case provider.QuickID:
		id.idHandle = handle.To(idShortcuts{Quick: (*quickID)(id)})
	}
	id.channel.Store(c)
	openIDs.Store(id.inner, id)
	return id
}

// FD returns a descriptor that is readable while [Channel.Next] may have an
// event, or -1 after Close. Watch it, but do not read or close it.
func (c *Channel) FD() int { return c.waiter.FD(c.inner) }

// Next returns the next event, or false if there is none now. It never blocks. Its error reports a
// failure of the channel itself. The failure of an id is in [Event.Err].
func (c *Channel) Next() (Event, bool, error) {
	c.fetchMu.Lock()
	defer c.fetchMu.Unlock()
	for {
		raw, ok, err := c.inner.Next()
		if err != nil {
			return Event{}, false, &Error{Op: "get CM event", Err: err}
		}
		if !ok {
			return Event{}, false, nil
		}
		if raw.Type == provider.EventAcceptFailure {
			c.reportAcceptFailure(&raw)
			continue
		}
		// An event has no ID if its id was closed in the meantime.
		if event := c.decode(&raw); event.ID != nil {
			return event, true, nil
		}
	}
}

// awaitFetch waits until a Next that is in progress has looked up its event's ids.
func (c *Channel) awaitFetch() {
	c.fetchMu.Lock()
	defer c.fetchMu.Unlock()
}

// Wait blocks until there is an event, and returns it. It fails when ctx ends or the channel is
// closed. It occupies no thread while it waits.
func (c *Channel) Wait(ctx context.Context) (Event, error) {
	return fdwait.Next(ctx, &c.waiter, c.inner, c.Next)
}

// Close releases the channel, and makes every Wait return. It closes no id. While any id is open,
// including one that came in a connect request, Close fails with [syscall.EBUSY] and the channel
// stays usable.
func (c *Channel) Close() error {
	err := c.waiter.Close(c.inner)
	if errors.Is(err, syscall.EBUSY) {
		err = explain("it still has ids; close or migrate them first", err)
	}
	if err != nil {
		return &Error{Op: "close CM channel", Err: err}
	}
	return nil
}
