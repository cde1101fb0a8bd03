// Package multicast has the rules of multicast membership, and the interfaces through which package
// mcast reaches the memberships of a qpactor.Endpoint.
//
// [Reconciler] decides when an endpoint joins a group, leaves it and joins it again. [Endpoint] and
// [Membership] are implemented in package qpactor and called by package mcast, from any goroutine.
package multicast

import (
	"context"
	"errors"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// Package mcast exports and documents these errors.
var (
	ErrJoined    = errors.New("the endpoint has already joined that group")
	ErrNotJoined = errors.New("the endpoint is not in that group, or has left it")
)

// Endpoint is the multicast side of a qpactor.Endpoint. The type parameter is always
// qpactor.Datagram, which cannot be named here because qpactor imports this package.
type Endpoint[Datagram any] interface {
	// Filter makes the endpoint deliver each group's datagrams to that group's membership, and drop
	// those of all other groups. With ignoreOwn it also drops the datagrams that it sent itself.
	// Filter must be called once, before the other methods.
	Filter(ignoreOwn bool)
	// NewMembership returns a membership that has not joined its group yet.
	NewMembership(spec Spec[Datagram]) Membership
	// Find returns the membership that is in group or is joining it, or nil if there is none.
	Find(group netip.Addr) Membership
}

// Spec describes a membership. Its funcs run as callbacks of the endpoint, and any may be nil.
type Spec[Datagram any] struct {
	Group    netip.Addr
	SendOnly bool
	Backoff  Backoff

	OnDatagram func(Datagram)
	OnLost     func(cause error)
	OnRejoin   func()
}

// Membership is an endpoint's membership of one group. The methods of mcast.Group document its
// behaviour, and add the group's address to its errors.
type Membership interface {
	// Join joins the group, and waits for the result or for the end of ctx.
	Join(ctx context.Context) error
	// JoinFunc starts to join the group. If it returns nil, done gets the result exactly once.
	JoinFunc(done func(error)) error
	// Leave ends the membership, or a join that is still pending.
	Leave()
	// Destination returns the address to publish to. While a lost group is being joined again it
	// returns qpactor.ErrWouldBlock, and the endpoint's OnWritable runs after the rejoin.
	Destination() (*cmevents.UDInfo, error)
	// AwaitDestination returns the address to publish to, and waits for a rejoin if it has to.
	AwaitDestination(ctx context.Context) (*cmevents.UDInfo, error)
}
