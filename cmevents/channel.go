package cmevents

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/fdwait"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// stack is the handle of a [verbs.Provider]: the provider, and the ways to make its objects public.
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
	// fetching spans an event's fetch and the lookup of its ids, and guards the fields below.
	fetching        sync.Mutex
	onAcceptFailure func(AcceptFailure)
	zones           map[arrival]string
}

// openIDs maps a provider.ID to its *ID. Ids move between channels, so there is one for all.
var openIDs sync.Map

func lookup(inner provider.ID) *ID {
	value, _ := openIDs.Load(inner)
	id, _ := value.(*ID)
	return id
}

// NewChannel opens a channel on a provider.
func NewChannel(p *verbs.Provider) (*Channel, error) {
	if p == nil {
		return nil, &Error{Op: "open CM channel", Err: invalid("the provider is nil; get one from verbs.Open")}
	}
	c := &Channel{provider: p}
	c.stack, _ = handle.Get[provider.Provider](p).(stack)
	var err error
	if c.inner, err = c.stack.NewEventChannel(); err != nil {
		return nil, &Error{Op: "open CM channel", Err: err}
	}
	return c, nil
}

// NewID makes an id whose events come on this channel.
func (c *Channel) NewID(space PortSpace) (*ID, error) {
	if space != SpaceTCP && !space.datagram() {
		return nil, &Error{Op: "create CM id", Err: invalid("unknown port space %s; use SpaceTCP, SpaceUDP or SpaceIPoIB", space)}
	}
	inner, err := c.inner.NewID(provider.PortSpace(space))
	if err != nil {
		return nil, &Error{Op: "create CM id", Err: err}
	}
	return c.adopt(inner, space, nil), nil
}

func (c *Channel) adopt(inner provider.ID, space PortSpace, request *depths) *ID {
	id := &ID{inner: inner, both: new(bothFamilies), space: space, request: request}
	if request != nil {
		id.zone = c.zoneOf(inner.Route())
	}
	if _, adopts := inner.(provider.QPAdopter); adopts {
		id.idHandle = handle.To[qpAdopter]((*adoptingID)(id))
	}
	id.channel.Store(c)
	openIDs.Store(inner, id)
	return id
}

// FD returns a descriptor that is readable while [Channel.Next] may have an
// event, or -1 after Close. Watch it, but do not read or close it.
func (c *Channel) FD() int { return c.waiter.FD(c.inner) }

// Next returns the next event, or false if there is none now. It never blocks.
// The error is the channel's own; an id's failure is in [Event.Err].
func (c *Channel) Next() (Event, bool, error) {
	c.fetching.Lock()
	defer c.fetching.Unlock()
	for {
		raw, ok, err := c.inner.Next()
		if err != nil {
			return Event{}, false, &Error{Op: "get CM event", Err: err}
		}
		if !ok {
			return Event{}, false, nil
		}
		if raw.Type == provider.EventAcceptFailure {
			c.acceptFailed(&raw)
		} else if event := c.decode(&raw); event.ID != nil {
			return event, true, nil
		}
	}
}

// settle returns once no event that was fetched earlier still has to look up its ids.
func (c *Channel) settle() {
	c.fetching.Lock()
	defer c.fetching.Unlock()
}

// Wait returns the next event. It holds no thread while it waits, and ends with ctx or Close.
func (c *Channel) Wait(ctx context.Context) (Event, error) {
	return fdwait.Next(ctx, &c.waiter, c.inner, c.Next)
}

// Close releases the channel and ends every Wait. It closes no id: while any is
// open, including one that came in a connect request, it fails with
// [syscall.EBUSY] and the channel stays usable.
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

// PortSpace is a set of port numbers, and decides an id's QP type.
type PortSpace uint16

const (
	// SpaceTCP is for RC connections. Only on iWARP are its ports those of real TCP.
	SpaceTCP PortSpace = 0x0106
	// SpaceUDP is for datagrams and multicast, with DefaultQKey.
	SpaceUDP PortSpace = 0x0111
	// SpaceIPoIB is for datagrams and multicast that share IP over InfiniBand's groups and qkey.
	SpaceIPoIB PortSpace = 0x0002
)

// DefaultQKey is the qkey of QPs and groups in [SpaceUDP]: 0x01234567.
const DefaultQKey uint32 = provider.DefaultQKey

func (s PortSpace) datagram() bool { return s == SpaceUDP || s == SpaceIPoIB }

// String names the port space.
func (s PortSpace) String() string {
	switch s {
	case SpaceTCP:
		return "TCP"
	case SpaceUDP:
		return "UDP"
	case SpaceIPoIB:
		return "IPoIB"
	default:
		return fmt.Sprintf("PortSpace(%#x)", uint16(s))
	}
}
