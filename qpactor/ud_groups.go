package qpactor

import (
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has an endpoint's table of multicast groups, and what concerns all of them at once.
// ud_groups_join.go joins and leaves one group, and ud_membership.go serves that group's user.

// groups is an endpoint's multicast state. The endpoint's lock guards it.
type groups struct {
	// filtered is set on an endpoint of package mcast, which gets only the datagrams of its own
	// groups. ignoreOwn also drops those that the endpoint itself has sent.
	filtered, ignoreOwn bool
	// states has every group that the user wants, or that the CM has yet to leave.
	states map[netip.Addr]*groupState
	// heard has the memberships that receive datagrams, by the destination GID of their datagrams.
	heard map[verbs.GID]*membership
	// calling is the membership whose callback is running. If a Leave waits for that callback,
	// returned is the channel that is closed when it returns.
	calling  *membership
	returned chan struct{}
}

// endpointGroups is an Endpoint as package mcast sees it. It implements [multicast.Endpoint].
type endpointGroups Endpoint

func (v *endpointGroups) Filter(ignoreOwn bool) {
	v.actor.Lock()
	defer v.actor.Unlock()
	v.groups = groups{
		filtered:  true,
		ignoreOwn: ignoreOwn,
		states:    map[netip.Addr]*groupState{},
		heard:     map[verbs.GID]*membership{},
	}
}

func (v *endpointGroups) NewMembership(spec multicast.Spec[Datagram]) multicast.Membership {
	return &membership{endpoint: (*Endpoint)(v), spec: spec}
}

func (v *endpointGroups) Find(group netip.Addr) multicast.Membership {
	v.actor.Lock()
	defer v.actor.Unlock()
	g := v.groups.states[group]
	if g == nil || g.member == nil {
		return nil
	}
	return g.member
}

// wantsLocked reports whether a filtered endpoint has a receiver for a datagram.
func (e *Endpoint) wantsLocked(a *arrival) bool {
	header := a.parseHeader()
	if !header.Destination.IsMulticast() {
		return e.settings.OnDatagram != nil
	}
	if e.groups.ignoreOwn && a.source.qpNumber == e.link.QP.Number() && e.isOwnGID(header.Source) {
		return false
	}
	return e.groups.heard[header.Destination] != nil
}

// isOwnGID reports whether gid is the endpoint's address, or any other GID of its port.
func (e *Endpoint) isOwnGID(gid verbs.GID) bool {
	if gid == e.local.Addr().As16() {
		return true
	}
	return slices.ContainsFunc(e.port.table.Load().GIDs, func(entry verbs.GIDEntry) bool { return entry.GID == gid })
}

// loseGroups treats every membership as lost, for a cause that the CM does not report. It runs on
// the reactor.
func (e *Endpoint) loseGroups(cause error) {
	e.actor.Lock()
	defer e.actor.Unlock()
	now := time.Now()
	for _, g := range e.groups.states {
		e.handleLossLocked(g, g.reconciler.Lost(now), cause)
	}
}

// rejoinNow joins the lost groups again without further delay, since their network is back.
func (e *Endpoint) rejoinNow() {
	e.actor.Lock()
	defer e.actor.Unlock()
	for _, g := range e.groups.states {
		if g.reconciler.NetworkRestored() {
			e.scheduleReconcileLocked(g)
		}
	}
}

// endGroupsLocked ends every membership of an endpoint that is closing, and returns the groups that
// the caller must leave. The memberships stay in heard, so that what has arrived is still
// delivered.
func (e *Endpoint) endGroupsLocked() (joined []*groupState) {
	for _, g := range e.groups.states {
		if g.reconciler.NeedsLeave() {
			joined = append(joined, g)
		}
		if g.member != nil {
			g.member.endLocked(e.room.Refusal())
		}
	}
	clear(e.groups.states)
	return joined
}
