package qpactor

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// groups is an endpoint's multicast state.
type groups struct {
	filtered, ignoreOwn bool
	seats               map[netip.Addr]*groupSeat
	// heard is the memberships that receive, by the address in their datagrams.
	heard map[verbs.GID]*membership
	// calling is the membership whose callback is running. Someone may wait for returned.
	calling  *membership
	returned chan struct{}
}

// groupSeat brings the id's standing in one group in line with what the user wants, by one slow call at a time.
type groupSeat struct {
	group netip.Addr
	// wanted is the user's membership, and joined the one for which the id has asked to join.
	wanted, joined *membership
	// broken means that joined must be left even if it is wanted.
	broken bool
	// reconciling is set while a join, a leave or a call of reconcile is pending. Each ends by calling reconcile.
	reconciling bool
}

// endpointGroups is an Endpoint as package mcast sees it.
type endpointGroups Endpoint

func (v *endpointGroups) Filter(ignoreOwn bool) {
	v.box.Lock()
	defer v.box.Unlock()
	v.groups = groups{filtered: true, ignoreOwn: ignoreOwn, seats: map[netip.Addr]*groupSeat{}, heard: map[verbs.GID]*membership{}}
}

func (v *endpointGroups) NewMembership(spec multicast.Spec[Datagram]) multicast.Membership {
	return &membership{e: (*Endpoint)(v), spec: spec}
}

func (v *endpointGroups) Find(group netip.Addr) multicast.Membership {
	v.box.Lock()
	defer v.box.Unlock()
	if seat := v.groups.seats[group]; seat != nil && seat.wanted != nil {
		return seat.wanted
	}
	return nil
}

// wantsLocked decides whether a datagram enters the inbox.
func (e *Endpoint) wantsLocked(a *arrival) bool {
	header := a.parseHeader()
	if !header.Destination.IsMulticast() {
		return e.set.OnDatagram != nil
	}
	own := e.groups.ignoreOwn && a.source.qp == e.link.QP.Number() && (header.Source == e.local.Addr().As16() ||
		slices.ContainsFunc(e.port.table.Load().GIDs, func(entry verbs.GIDEntry) bool { return entry.GID == header.Source }))
	return !own && e.groups.heard[header.Destination] != nil
}

// reviewSeatLocked has the reactor take the seat's next step.
func (e *Endpoint) reviewSeatLocked(seat *groupSeat) {
	if !seat.reconciling && e.stage < stageStopping {
		seat.reconciling = true
		e.r.Post(func() { e.reconcile(seat) })
	}
}

func (e *Endpoint) reconcile(seat *groupSeat) {
	e.box.Lock()
	defer e.box.Unlock()
	switch m := seat.wanted; {
	case e.stage >= stageStopping:
	case seat.joined != nil && (seat.joined != m || seat.broken):
		seat.broken = true
		e.out.afterSends(func() { e.r.Post(func() { e.vacate(seat) }) })
	case seat.joined == nil && m != nil && !m.backingOff:
		seat.joined, seat.broken = m, false
		e.runOnLane(e.r.Lanes.Setup, func() error {
			return e.id.Join(seat.group, cmevents.JoinConfig{SendOnly: m.spec.SendOnly})
		}, func(err error) {
			if err != nil {
				e.box.Lock()
				e.lostLocked(seat, err)
				seat.joined = nil
				e.box.Unlock()
			}
			e.reconcile(seat)
		})
	default:
		if seat.reconciling = false; seat.joined == nil && m == nil {
			delete(e.groups.seats, seat.group)
		}
	}
}

func (e *Endpoint) vacate(seat *groupSeat) {
	e.runOnLane(e.r.Lanes.Teardown, func() error {
		e.leaveGroup(seat.group)
		return nil
	}, func(error) {
		e.box.Lock()
		seat.joined = nil
		e.box.Unlock()
		e.reconcile(seat)
	})
}

// leaveGroup may block.
func (e *Endpoint) leaveGroup(group netip.Addr) {
	if err := e.id.Leave(group); err != nil {
		e.r.Log.Warn("could not leave a group", zap.Error(err))
	}
}

func (e *Endpoint) groupEvent(event cmevents.Event) {
	e.box.Lock()
	defer e.box.Unlock()
	switch seat := e.groups.seats[event.Group]; {
	case seat == nil || seat.joined == nil || seat.joined != seat.wanted || seat.broken:
	case event.Err != nil:
		e.lostLocked(seat, event.Err)
	default:
		seat.joined.joinedLocked(event.UD)
	}
}

// lostLocked takes the failure of seat.joined's join or membership.
func (e *Endpoint) lostLocked(seat *groupSeat, cause error) {
	m := seat.joined
	if m != seat.wanted || seat.broken {
		return
	}
	seat.broken = true
	if m.answer != nil {
		m.endLocked(cause)
		return
	}
	e.r.Log.Warn("lost a multicast membership", zap.Stringer("group", seat.group), zap.Error(cause))
	if m.spec.OnLost != nil {
		m.tellLocked(func() { m.spec.OnLost(cause) })
	}
	if m.spec.RejoinDelay < 0 {
		m.endLocked(fmt.Errorf("%w: %w", multicast.ErrNotJoined, cause))
		m.unhearLocked()
		return
	}
	m.to.Store(nil)
	if m.rejoined == nil {
		m.rejoined = make(chan struct{})
	}
	m.delay = min(max(2*m.delay, m.spec.RejoinDelay), m.spec.MaxRejoinDelay)
	m.backingOff = true
	time.AfterFunc(m.delay, func() {
		e.box.Lock()
		defer e.box.Unlock()
		if m.backingOff = false; seat.wanted == m {
			e.reviewSeatLocked(seat)
		}
	})
	e.reviewSeatLocked(seat)
}

// endGroupsLocked ends every membership, and returns the groups that the id
// must leave. They stay in heard, so that what has arrived is still delivered.
func (e *Endpoint) endGroupsLocked() (joined []netip.Addr) {
	for _, seat := range e.groups.seats {
		if seat.joined != nil {
			joined = append(joined, seat.group)
		}
		if seat.wanted != nil {
			seat.wanted.endLocked(e.room.refusal)
		}
	}
	clear(e.groups.seats)
	return joined
}
