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

// Join joins a group, given by its IP address, and waits until that is done or
// ctx ends. Datagrams can reach OnDatagram before it returns. A callback may
// call it, unless the loop is inline. RoCEv2 has only IPv4 groups.
func (e *Endpoint) Join(ctx context.Context, group string, config JoinConfig) (*Group, error) {
	g, err := e.newGroup(group, config)
	if err != nil {
		return nil, err
	}
	if err := g.membership.Join(ctx); err != nil {
		return nil, failed("join group", g.addr, err)
	}
	return g, nil
}

// JoinFunc is [Endpoint.Join] that returns at once. Unless it gives an error, done gets
// the result exactly once, in line with the endpoint's callbacks. [Endpoint.Leave] gives it up.
func (e *Endpoint) JoinFunc(group string, config JoinConfig, done func(*Group, error)) error {
	g, err := e.newGroup(group, config)
	if err != nil {
		return err
	}
	return g.explain("join group", g.membership.JoinFunc(func(err error) {
		if done != nil && err != nil {
			done(nil, failed("join group", g.addr, err))
		} else if done != nil {
			done(g, nil)
		}
	}))
}

func (e *Endpoint) newGroup(group string, config JoinConfig) (*Group, error) {
	addr, err := parseGroup("join group", group)
	if err != nil {
		return nil, err
	}
	g, h := &Group{endpoint: e, addr: addr}, &e.handler
	spec := multicast.Spec[qpactor.Datagram]{
		Group: addr, SendOnly: config.SendOnly, RejoinDelay: e.config.RejoinDelay, MaxRejoinDelay: e.config.MaxRejoinDelay,
	}
	if h.OnDatagram != nil {
		spec.OnDatagram = func(d qpactor.Datagram) { h.OnDatagram(e, Datagram{d, g}) }
	}
	if h.OnGroupError != nil {
		spec.OnLost = func(cause error) { h.OnGroupError(e, g, failed("stay in group", addr, cause)) }
	}
	if h.OnRejoin != nil {
		spec.OnRejoin = func() { h.OnRejoin(e, g) }
	}
	g.membership = e.groups.NewMembership(spec)
	return g, nil
}

// explain names the group in an error, unless that is about the endpoint as a whole.
func (g *Group) explain(op string, err error) error {
	if err == nil || errors.Is(err, ErrWouldBlock) || errors.Is(err, net.ErrClosed) {
		return err
	}
	return failed(op, g.addr, err)
}

// Leave is [Group.Leave] by address, and also ends a join that is pending,
// which then fails with [ErrNotJoined]. So does Leave, if there is neither.
func (e *Endpoint) Leave(group string) error {
	addr, err := parseGroup("leave group", group)
	if err != nil {
		return err
	}
	membership := e.groups.Find(addr)
	if membership == nil {
		return failed("leave group", addr, ErrNotJoined)
	}
	membership.Leave()
	return nil
}

// Leave ends the membership. No callback for the group starts after it, and
// what has been published still leaves. The group can be joined again at once.
//
// If another goroutine is in a callback for the group, Leave waits up to 250 ms
// for that to return. It never waits otherwise, and a second Leave does nothing.
func (g *Group) Leave() { g.membership.Leave() }

// Addr returns the group's address.
func (g *Group) Addr() netip.Addr { return g.addr }

// String returns the group's address.
func (g *Group) String() string { return g.addr.String() }

// Endpoint returns the endpoint that is the member.
func (g *Group) Endpoint() *Endpoint { return g.endpoint }

// Publish queues a copy of data as one datagram to the group, and never waits.
// It gives [ErrTooLarge], [ErrWouldBlock], [ErrNotJoined], or [net.ErrClosed] once the endpoint is ending.
func (g *Group) Publish(data []byte) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.Send(qpactor.Peer(*to), data)
}

// PublishImmediate is [Group.Publish] with 32 bits of immediate data.
func (g *Group) PublishImmediate(data []byte, immediate uint32) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.SendImmediate(qpactor.Peer(*to), data, immediate)
}

// PublishBuffer is [Group.Publish] without the copy. It takes the buffer as [qpactor.Conn.SendBuffer] does.
func (g *Group) PublishBuffer(b qpactor.Buffer) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.SendBuffer(qpactor.Peer(*to), b)
}

// PublishContext is [Group.Publish] that waits instead of giving
// [ErrWouldBlock]. If ctx ends first, nothing has been sent.
func (g *Group) PublishContext(ctx context.Context, data []byte) error {
	to, err := g.membership.AwaitDestination(ctx)
	if err != nil {
		return g.explain("publish to group", err)
	}
	return g.endpoint.ud.SendContext(ctx, qpactor.Peer(*to), data)
}

// PublishImmediateContext is [Group.PublishImmediate] that waits as [Group.PublishContext] does.
func (g *Group) PublishImmediateContext(ctx context.Context, data []byte, immediate uint32) error {
	to, err := g.membership.AwaitDestination(ctx)
	if err != nil {
		return g.explain("publish to group", err)
	}
	return g.endpoint.ud.SendImmediateContext(ctx, qpactor.Peer(*to), data, immediate)
}

// PublishBufferContext is [Group.PublishBuffer] that waits as [Group.PublishContext] does.
func (g *Group) PublishBufferContext(ctx context.Context, b qpactor.Buffer) error {
	to, err := g.membership.AwaitDestination(ctx)
	if err != nil {
		return g.explain("publish to group", err)
	}
	return g.endpoint.ud.SendPartsContext(ctx, qpactor.Peer(*to), b)
}

func (g *Group) destination() (*cmevents.UDInfo, error) {
	to, err := g.membership.Destination()
	return to, g.explain("publish to group", err)
}
