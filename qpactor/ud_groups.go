package qpactor

import (
	"cmp"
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
	// path is that of joined's datagrams, once the CM has given it. Its address handle is pinned.
	path *verbs.AHAttr

	// ownID has joined in place of the endpoint's id, if that is bound to an interface that the address has left.
	// attached is set once the QP has been attached for it.
	ownID    *cmevents.ID
	attached bool
}

// endpointGroups is an Endpoint as package mcast sees it.
type endpointGroups Endpoint

func (v *endpointGroups) Filter(ignoreOwn bool) {
	v.actor.Lock()
	defer v.actor.Unlock()
	v.groups = groups{filtered: true, ignoreOwn: ignoreOwn, seats: map[netip.Addr]*groupSeat{}, heard: map[verbs.GID]*membership{}}
}

func (v *endpointGroups) NewMembership(spec multicast.Spec[Datagram]) multicast.Membership {
	return &membership{e: (*Endpoint)(v), spec: spec}
}

func (v *endpointGroups) Find(group netip.Addr) multicast.Membership {
	v.actor.Lock()
	defer v.actor.Unlock()
	if seat := v.groups.seats[group]; seat != nil && seat.wanted != nil {
		return seat.wanted
	}
	return nil
}

// wantsLocked decides whether a datagram enters the inbox.
func (e *Endpoint) wantsLocked(a *arrival) bool {
	header := a.parseHeader()
	if !header.Destination.IsMulticast() {
		return e.settings.OnDatagram != nil
	}
	own := e.groups.ignoreOwn && a.source.qp == e.link.QP.Number() && (header.Source == e.local.Addr().As16() ||
		slices.ContainsFunc(e.port.table.Load().GIDs, func(entry verbs.GIDEntry) bool { return entry.GID == header.Source }))
	return !own && e.groups.heard[header.Destination] != nil
}

// reviewSeatLocked has the reactor take the seat's next step.
func (e *Endpoint) reviewSeatLocked(seat *groupSeat) {
	if !seat.reconciling && e.stage < stageStopping {
		seat.reconciling = true
		e.reactor.Post(func() { e.reconcile(seat) })
	}
}

func (e *Endpoint) reconcile(seat *groupSeat) {
	e.actor.Lock()
	defer e.actor.Unlock()
	switch m := seat.wanted; {
	case e.stage >= stageStopping:
	case seat.joined != nil && (seat.joined != m || seat.broken):
		seat.broken = true
		e.outbox.afterSends(func() { e.reactor.Post(func() { e.vacate(seat) }) })
	case seat.joined == nil && m != nil && !m.backingOff:
		seat.joined, seat.broken = m, false
		e.runOnLane(e.reactor.Lanes.Setup, func() error { return e.joinGroup(seat, m.spec.SendOnly) }, func(err error) {
			if err != nil {
				e.actor.Lock()
				e.lostLocked(seat, err)
				seat.joined = nil
				e.actor.Unlock()
			}
			e.reconcile(seat)
		})
	default:
		if seat.reconciling = false; seat.joined == nil && m == nil {
			delete(e.groups.seats, seat.group)
		}
	}
}

// joinGroup may block. If it fails, there is nothing to leave.
func (e *Endpoint) joinGroup(seat *groupSeat, sendOnly bool) error {
	// The group's path is read against the port as it is now.
	if _, err := e.currentPort(); err != nil {
		return err
	}
	config := cmevents.JoinConfig{SendOnly: sendOnly}
	if !e.port.relinked.Load() {
		return e.id.Join(seat.group, config)
	}
	id, err := e.reactor.NewID(e.settings.Space)
	if err != nil {
		return err
	}
	e.setOwnID(seat, id)
	e.reactor.Route(id, (*endpointEvents)(e))
	if err = e.bindID(id, e.local.Addr()); err == nil {
		err = id.Join(seat.group, config)
	}
	if err != nil {
		e.reactor.CloseID(id)
		e.setOwnID(seat, nil)
	}
	return err
}

func (e *Endpoint) setOwnID(seat *groupSeat, id *cmevents.ID) {
	e.actor.Lock()
	defer e.actor.Unlock()
	seat.ownID = id
}

func (e *Endpoint) vacate(seat *groupSeat) {
	e.runOnLane(e.reactor.Lanes.Teardown, func() error {
		e.leaveGroup(seat)
		return nil
	}, func(error) {
		e.actor.Lock()
		e.pinPathLocked(seat, nil)
		seat.joined, seat.ownID, seat.attached = nil, nil, false
		e.actor.Unlock()
		e.reconcile(seat)
	})
}

// leaveGroup may block. The seat is broken, or the endpoint is stopping, so no event changes it meanwhile.
func (e *Endpoint) leaveGroup(seat *groupSeat) {
	var err error
	switch {
	case seat.ownID == nil:
		err = e.id.Leave(seat.group)
	case seat.attached:
		err = e.link.QP.DetachMulticast(seat.path.DestGID, seat.path.DestLID)
	}
	if seat.ownID != nil {
		e.reactor.CloseID(seat.ownID)
	}
	if err != nil {
		e.reactor.Log.Warn("could not leave a group", zap.Error(err))
	}
}

// pinPathLocked keeps a group's address handle for as long as the membership, in place of any earlier one.
func (e *Endpoint) pinPathLocked(seat *groupSeat, path *verbs.AHAttr) {
	if path != nil {
		e.outbox.handles.Pin(*path)
	}
	if seat.path != nil {
		e.outbox.handles.Unpin(*seat.path)
		e.ageHandles()
		e.closeExpiredLocked()
	}
	seat.path = path
}

func (e *Endpoint) groupEvent(event cmevents.Event) {
	e.actor.Lock()
	defer e.actor.Unlock()
	seat := e.groups.seats[event.Group]
	if seat == nil || seat.joined == nil || seat.joined != seat.wanted || seat.broken || event.ID != cmp.Or(seat.ownID, e.id) {
		return
	}
	err := event.Err
	if err == nil && seat.ownID != nil && !seat.attached && !seat.joined.spec.SendOnly {
		// The CM attaches only an id's own QP, and does that at this point too.
		err = e.link.QP.AttachMulticast(event.UD.Path.DestGID, event.UD.Path.DestLID)
		seat.attached = err == nil
	}
	if err != nil {
		e.lostLocked(seat, err)
		return
	}
	to := e.groupDestination(event.UD)
	e.pinPathLocked(seat, &to.Path)
	seat.joined.joinedLocked(to)
}

// groupDestination turns the CM's answer to a join into the address to publish to.
func (e *Endpoint) groupDestination(to cmevents.UDInfo) *cmevents.UDInfo {
	if e.settings.TOS != 0 {
		to.Path.TrafficClass = e.settings.TOS
	}
	table := e.port.table.Load()
	to.Path.SourceGIDIndex = table.Lasting(to.Path.SourceGIDIndex)
	if to.Path.DestGID.Addr().Is4() || isOverIP(&table.PortInfo, to.Path.SourceGIDIndex) {
		e.leaveFromHome(&table.PortInfo, &to.Path) // The CM's row may be newer than the table.
	}
	return &to
}

// loseGroups takes the end of every membership, of which the CM will say nothing. Reactor only.
func (e *Endpoint) loseGroups(cause error) {
	e.actor.Lock()
	defer e.actor.Unlock()
	for _, seat := range e.groups.seats {
		if seat.joined != nil {
			e.lostLocked(seat, cause)
		}
	}
}

// rejoinNow cuts short the waits of lost memberships, since their network is back.
func (e *Endpoint) rejoinNow() {
	e.actor.Lock()
	defer e.actor.Unlock()
	for _, seat := range e.groups.seats {
		if m := seat.wanted; m != nil && m.rejoined != nil {
			m.backingOff, m.delay = false, 0
			e.reviewSeatLocked(seat)
		}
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
	e.reactor.Log.Warn("lost a multicast membership", zap.Stringer("group", seat.group), zap.Error(cause))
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
		e.actor.Lock()
		defer e.actor.Unlock()
		if m.backingOff = false; seat.wanted == m {
			e.reviewSeatLocked(seat)
		}
	})
	e.reviewSeatLocked(seat)
}

// endGroupsLocked ends every membership, and returns the seats whose groups
// must be left. They stay in heard, so that what has arrived is still delivered.
func (e *Endpoint) endGroupsLocked() (joined []*groupSeat) {
	for _, seat := range e.groups.seats {
		if seat.joined != nil {
			joined = append(joined, seat)
		}
		if seat.wanted != nil {
			seat.wanted.endLocked(e.room.refusal)
		}
	}
	clear(e.groups.seats)
	return joined
}
