package mcast

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// leaveWait bounds Leave's wait for a callback, which may in turn be waiting for Leave's caller.
const leaveWait = 250 * time.Millisecond

// Group is one endpoint's membership of a group, from a join until it is left.
type Group struct {
	endpoint *Endpoint
	addr     netip.Addr
	config   JoinConfig
	// to is set while the group can be published to.
	to atomic.Pointer[qpactor.Peer]

	// The endpoint's lock guards these.
	gid verbs.GID
	// answer takes the result of the first join, and is nil from then on.
	answer func(error)
	// cause is why the membership has ended, and left is set if the user ended it.
	cause error
	left  bool
	// delay is the latest wait before a rejoin, and back is closed when the rejoining is over.
	delay   time.Duration
	back    chan struct{}
	blocked bool
}

// Join joins a group, given by its IP address, and waits until that is done or
// ctx ends. Datagrams can reach OnDatagram before it returns. A callback may
// call it, unless the loop is inline. RoCEv2 has only IPv4 groups.
func (e *Endpoint) Join(ctx context.Context, group string, config JoinConfig) (*Group, error) {
	g, err := e.newGroup(group, config)
	if err != nil {
		return nil, err
	}
	result := make(chan error, 1)
	if err = errors.Join(context.Cause(ctx), e.r.MayWait()); err == nil {
		err = e.begin(g, func(err error) { result <- err })
	}
	if err == nil {
		select {
		case err = <-result:
		case <-ctx.Done():
			err = context.Cause(ctx)
			g.Leave()
		}
	}
	if err != nil {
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
	if err := e.host.Reserve(); err != nil {
		return err
	}
	err = e.begin(g, func(err error) {
		e.host.Answer(func() {
			if done != nil && err != nil {
				done(nil, failed("join group", g.addr, err))
			} else if done != nil {
				done(g, nil)
			}
		})
	})
	if err != nil {
		e.host.Answer(func() {})
		return failed("join group", g.addr, err)
	}
	return nil
}

func (e *Endpoint) newGroup(group string, config JoinConfig) (*Group, error) {
	addr, err := parseGroup("join group", group)
	return &Group{endpoint: e, addr: addr, config: config}, err
}

// Leave is [Group.Leave] by address, and also ends a join that is pending,
// which then fails with [ErrNotJoined]. So does Leave, if there is neither.
func (e *Endpoint) Leave(group string) error {
	addr, err := parseGroup("leave group", group)
	if err != nil {
		return err
	}
	var g *Group
	e.mu.Lock()
	if m := e.members[addr]; m != nil {
		g = m.wanted
	}
	e.mu.Unlock()
	if g == nil {
		return failed("leave group", addr, ErrNotJoined)
	}
	g.Leave()
	return nil
}

// Leave ends the membership. No callback for the group starts after it, and
// what has been published still leaves. The group can be joined again at once.
//
// If another goroutine is in a callback for the group, Leave waits up to 250 ms
// for that to return. It never waits otherwise, and a second Leave does nothing.
func (g *Group) Leave() {
	e := g.endpoint
	e.mu.Lock()
	g.left = true
	e.end(g, ErrNotJoined)
	e.unhear(g)
	if e.calling != g || e.caller == goroutine.Current() {
		e.mu.Unlock()
		return
	}
	if e.returned == nil {
		e.returned = make(chan struct{})
	}
	returned := e.returned
	e.mu.Unlock()
	select {
	case <-returned:
	case <-time.After(leaveWait):
	}
}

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
	return g.endpoint.ud.Send(*to, data)
}

// PublishImmediate is [Group.Publish] with 32 bits of immediate data.
func (g *Group) PublishImmediate(data []byte, immediate uint32) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.SendImmediate(*to, data, immediate)
}

// PublishBuffer is [Group.Publish] without the copy. It takes the buffer as [qpactor.Conn.SendBuffer] does.
func (g *Group) PublishBuffer(b qpactor.Buffer) error {
	to, err := g.destination()
	if err != nil {
		return err
	}
	return g.endpoint.ud.SendBuffer(*to, b)
}

// PublishContext is [Group.Publish] that waits instead of giving
// [ErrWouldBlock]. If ctx ends first, nothing has been sent.
func (g *Group) PublishContext(ctx context.Context, data []byte) error {
	for e := g.endpoint; ; {
		to, err := g.destination()
		if err == nil {
			return e.ud.SendContext(ctx, *to, data)
		}
		if !errors.Is(err, ErrWouldBlock) {
			return err
		}
		if err := e.r.MayWait(); err != nil {
			return failed("publish to group", g.addr, err)
		}
		e.mu.Lock()
		back := g.back
		e.mu.Unlock()
		if back == nil {
			continue
		}
		select {
		case <-back:
		case <-ctx.Done():
			return failed("publish to group", g.addr, fmt.Errorf("waiting to be a member again: %w", context.Cause(ctx)))
		}
	}
}

func (g *Group) destination() (*qpactor.Peer, error) {
	if to := g.to.Load(); to != nil {
		return to, nil
	}
	e := g.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.host.Refusal(); err != nil {
		return nil, err
	}
	if g.cause != nil {
		return nil, failed("publish to group", g.addr, g.cause)
	}
	if to := g.to.Load(); to != nil {
		return to, nil
	}
	g.blocked = true
	return nil, ErrWouldBlock
}
