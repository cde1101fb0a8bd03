// Package multicast is the part of a qpactor.Endpoint that only package mcast
// offers to users. Calls go one way, from mcast down. Any goroutine may make them.
package multicast

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// Package mcast exports and documents these.
var (
	ErrJoined    = errors.New("the endpoint has already joined that group")
	ErrNotJoined = errors.New("the endpoint is not in that group, or has left it")
)

// Endpoint is a qpactor.Endpoint's handle. Datagram is qpactor's, which imports this package.
type Endpoint[Datagram any] interface {
	// Filter sends each group's datagrams to its membership, and drops those of other groups.
	Filter(ignoreOwn bool)
	// NewMembership returns one that has yet to join.
	NewMembership(spec Spec[Datagram]) Membership
	// Find returns the membership that is in group or joining it, or nil.
	Find(group netip.Addr) Membership
}

// Spec describes a membership. Its funcs, which may be nil, run as callbacks of the endpoint.
type Spec[Datagram any] struct {
	Group    netip.Addr
	SendOnly bool
	// RejoinDelay is negative if a membership that is lost ends.
	RejoinDelay, MaxRejoinDelay time.Duration

	OnDatagram func(Datagram)
	OnLost     func(cause error)
	OnRejoin   func()
}

// Membership is an endpoint's place in one group, as mcast.Group describes it. Its errors do not name the group.
type Membership interface {
	Join(ctx context.Context) error
	JoinFunc(done func(error)) error
	Leave()
	// Destination returns the address to publish to. During a rejoin it gives ErrWouldBlock, and OnWritable follows.
	Destination() (*cmevents.UDInfo, error)
	// AwaitDestination waits for the rejoin instead.
	AwaitDestination(ctx context.Context) (*cmevents.UDInfo, error)
}
