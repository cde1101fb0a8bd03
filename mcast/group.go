package mcast

import (
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Group is one endpoint's membership of a group, from a join until it is left.
type Group struct {
	endpoint   *Endpoint
	addr       netip.Addr
	membership multicast.Membership
}

// Join joins a group, given by its IP address, and waits until the endpoint is a member or ctx
// ends. Datagrams can reach OnDatagram before Join returns. A callback may call Join, unless its
// loop has loop.Config.Inline set. RoCEv2 has only IPv4 groups.
func (e *Endpoint) Join(ctx context.Context, group string, config JoinConfig) (*Group, error) {
	g, err := e.newGroup(group, config)
	if err != nil {
		return nil, err
	}
	if err := g.membership.Join(ctx); err != nil {
		return nil, groupError(opJoin, g.addr, err)
	}
	return g, nil
}

// JoinFunc starts to join a group, given by its IP address, and returns at once. If it returns nil,
// done gets the result exactly once, as one of the endpoint's callbacks. To give up a join that is
// still pending, call [Endpoint.Leave].
func (e *Endpoint) JoinFunc(group string, config JoinConfig, done func(*Group, error)) error {
	g, err := e.newGroup(group, config)
	if err != nil {
		return err
	}
	err = g.membership.JoinFunc(func(err error) {
		if done == nil {
			return
		}
		if err != nil {
			done(nil, groupError(opJoin, g.addr, err))
			return
		}
		done(g, nil)
	})
	return g.explain(opJoin, err)
}

// newGroup returns a group that has not been joined yet, with the callbacks that concern it.
func (e *Endpoint) newGroup(group string, config JoinConfig) (*Group, error) {
	addr, err := parseGroup(opJoin, group)
	if err != nil {
		return nil, err
	}
	g := &Group{endpoint: e, addr: addr}
	spec := multicast.Spec[qpactor.Datagram]{Group: addr, SendOnly: config.SendOnly, Backoff: e.config.backoff()}
	h := &e.handler
	if h.OnDatagram != nil {
		spec.OnDatagram = func(d qpactor.Datagram) { h.OnDatagram(e, Datagram{Datagram: d, Group: g}) }
	}
	if h.OnGroupError != nil {
		spec.OnLost = func(cause error) { h.OnGroupError(e, g, groupError(opStay, addr, cause)) }
	}
	if h.OnRejoin != nil {
		spec.OnRejoin = func() { h.OnRejoin(e, g) }
	}
	g.membership = e.groups.NewMembership(spec)
	return g, nil
}

// explain names the group in err, unless err is nil or concerns the endpoint as a whole.
func (g *Group) explain(op string, err error) error {
	if err == nil || errors.Is(err, ErrWouldBlock) || errors.Is(err, net.ErrClosed) {
		return err
	}
	return groupError(op, g.addr, err)
}

// Leave leaves a group, given by its IP address, with the same promises as [Group.Leave]. It also
// ends a join that is still pending, which then fails with [ErrNotJoined]. Leave itself returns
// ErrNotJoined if the endpoint is neither in the group nor joining it.
func (e *Endpoint) Leave(group string) error {
	addr, err := parseGroup(opLeave, group)
	if err != nil {
		return err
	}
	membership := e.groups.Find(addr)
	if membership == nil {
		return groupError(opLeave, addr, ErrNotJoined)
	}
	membership.Leave()
	return nil
}

// Leave ends the membership. No callback for the group starts afterwards, and datagrams that have
// been published are still sent. The group can be joined again at once.
//
// If another goroutine is in a callback for the group, Leave waits up to 250 ms for that callback
// to return. After that it returns anyway, and the callback may still be running. Leave never waits
// otherwise, and a second Leave does nothing.
func (g *Group) Leave() { g.membership.Leave() }

// Addr returns the group's address.
func (g *Group) Addr() netip.Addr { return g.addr }

// String returns the group's address.
func (g *Group) String() string { return g.addr.String() }

// Endpoint returns the endpoint that is the member.
func (g *Group) Endpoint() *Endpoint { return g.endpoint }

// Publish queues a copy of data as one datagram to the group, and never waits. It can fail with
// [ErrTooLarge], [ErrWouldBlock] or [ErrNotJoined], and with [net.ErrClosed] once the endpoint is
// ending.
func (g *Group) Publish(data []byte) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.Send(qpactor.Peer(*to), data)
}

// PublishImmediate queues a copy of data as one datagram to the group, with 32 bits of immediate
// data. It never waits, and has the errors of [Group.Publish].
func (g *Group) PublishImmediate(data []byte, immediate uint32) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.SendImmediate(qpactor.Peer(*to), data, immediate)
}

// PublishBuffer queues b as one datagram to the group, without copying registered memory. It never
// waits, and has the errors of [Group.Publish].
//
// If it succeeds it takes over a pooled buffer, and releases the buffer when the device is done.
// After an error the caller still owns the buffer. [qpactor.Buffer] has the rules for other memory.
func (g *Group) PublishBuffer(b qpactor.Buffer) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.SendBuffer(qpactor.Peer(*to), b)
}

// PublishContext queues a copy of data as one datagram to the group. It waits while the send queue
// is full or the group is being joined again. If ctx ends first, nothing is sent.
func (g *Group) PublishContext(ctx context.Context, data []byte) error {
	to, err := g.membership.AwaitDestination(ctx)
	if err != nil {
		return g.explain(opPublish, err)
	}
	return g.endpoint.ud.SendContext(ctx, qpactor.Peer(*to), data)
}

// PublishImmediateContext queues a copy of data as one datagram to the group, with 32 bits of
// immediate data. It waits in the same cases as [Group.PublishContext].
func (g *Group) PublishImmediateContext(ctx context.Context, data []byte, immediate uint32) error {
	to, err := g.membership.AwaitDestination(ctx)
	if err != nil {
		return g.explain(opPublish, err)
	}
	return g.endpoint.ud.SendImmediateContext(ctx, qpactor.Peer(*to), data, immediate)
}

// PublishBufferContext queues b as one datagram to the group, and takes over a pooled buffer if it
// succeeds. It waits in the same cases as [Group.PublishContext].
func (g *Group) PublishBufferContext(ctx context.Context, b qpactor.Buffer) error {
	to, err := g.membership.AwaitDestination(ctx)
	if err != nil {
		return g.explain(opPublish, err)
	}
	return g.endpoint.ud.SendPartsContext(ctx, qpactor.Peer(*to), b)
}

func (g *Group) destination() (*cmevents.UDInfo, error) {
	to, err := g.membership.Destination()
	return to, g.explain(opPublish, err)
}
