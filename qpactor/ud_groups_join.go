package qpactor

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file carries out the joins and leaves that a multicast.Reconciler asks for, and reports
// their results and the CM's events back to it.

// groupState is an endpoint's state for one group address. It outlives the user's membership until
// the CM has left the group. The endpoint's lock guards it.
type groupState struct {
	addr       netip.Addr
	reconciler multicast.Reconciler
	// member is the user's membership, or nil if the user has none.
	member *membership
	// path is the route to the group, once the CM has confirmed a join. Its address handle is
	// pinned.
	path *verbs.AHAttr

	// ownID is a CM id that was made for this group alone. It joins in place of the endpoint's id,
	// if the endpoint's id is bound to an interface which no longer has the endpoint's address.
	// attached is set once the endpoint's QP has been attached to the group that ownID joined.
	ownID    *cmevents.ID
	attached bool
}

// scheduleReconcileLocked has the reactor take the group's next action.
func (e *Endpoint) scheduleReconcileLocked(g *groupState) {
	if e.isActiveGroupLocked(g) {
		e.reactor.Post(func() { e.reconcile(g) })
	}
}

// isActiveGroupLocked reports false once g has been forgotten, or the endpoint is stopping. The
// teardown then leaves whatever is still joined.
func (e *Endpoint) isActiveGroupLocked(g *groupState) bool {
	return !e.life.HasStopped() && e.groups.states[g.addr] == g
}

// reconcile takes the group's next action. It runs on the reactor.
func (e *Endpoint) reconcile(g *groupState) {
	e.actor.Lock()
	defer e.actor.Unlock()
	if !e.isActiveGroupLocked(g) {
		return
	}
	switch g.reconciler.Next(time.Now()) {
	case multicast.Join:
		e.startJoin(g, g.member.spec.SendOnly)
	case multicast.Leave:
		// What has been published to the group goes out first.
		e.outbox.afterSends(func() {
			e.reactor.Post(func() { e.startLeave(g) })
		})
	case multicast.Wait:
		time.AfterFunc(time.Until(g.reconciler.RetryAt()), func() {
			e.actor.Lock()
			defer e.actor.Unlock()
			e.scheduleReconcileLocked(g)
		})
	case multicast.Forget:
		delete(e.groups.states, g.addr)
	}
}

// startJoin joins the group on a lane. It runs on the reactor.
func (e *Endpoint) startJoin(g *groupState, sendOnly bool) {
	join := func() error { return e.joinGroup(g, cmevents.JoinConfig{SendOnly: sendOnly}) }
	e.runOnLane(e.reactor.Lanes.Setup, join, func(err error) {
		e.actor.Lock()
		if err == nil {
			g.reconciler.JoinRequested()
		} else {
			e.handleLossLocked(g, g.reconciler.JoinFailed(time.Now()), err)
		}
		e.actor.Unlock()
		e.reconcile(g)
	})
}

// joinGroup asks the CM to join the group, and may block. If it fails, there is nothing to leave.
func (e *Endpoint) joinGroup(g *groupState, config cmevents.JoinConfig) error {
	// The path in the CM's answer refers to the port's GID table, so the endpoint's copy of that
	// table must be fresh.
	if _, err := e.currentPort(); err != nil {
		return err
	}
	if !e.port.interfaceReplaced.Load() {
		return e.id.Join(g.addr, config)
	}

	id, err := e.reactor.NewID(e.settings.Space)
	if err != nil {
		return err
	}
	e.setOwnID(g, id)
	e.reactor.RouteCM(id, (*endpointEvents)(e))
	err = e.bindID(id, e.local.Addr())
	if err == nil {
		err = id.Join(g.addr, config)
	}
	if err != nil {
		e.reactor.CloseID(id)
		e.setOwnID(g, nil)
	}
	return err
}

func (e *Endpoint) setOwnID(g *groupState, id *cmevents.ID) {
	e.actor.Lock()
	defer e.actor.Unlock()
	g.ownID = id
}

// startLeave leaves the group on a lane. It runs on the reactor.
func (e *Endpoint) startLeave(g *groupState) {
	leave := func() error {
		e.leaveGroup(g)
		return nil
	}
	e.runOnLane(e.reactor.Lanes.Teardown, leave, func(error) {
		e.actor.Lock()
		e.pinPathLocked(g, nil)
		g.ownID = nil
		g.attached = false
		g.reconciler.Left()
		e.actor.Unlock()
		e.reconcile(g)
	})
}

// leaveGroup asks the CM to leave the group, and may block. It reads g without the lock, which is
// safe because the events of a group that is being left are ignored.
func (e *Endpoint) leaveGroup(g *groupState) {
	var err error
	if g.ownID == nil {
		err = e.id.Leave(g.addr)
	} else {
		if g.attached {
			err = e.link.QP.DetachMulticast(g.path.DestGID, g.path.DestLID)
		}
		e.reactor.CloseID(g.ownID)
	}
	if err != nil {
		e.reactor.Log.Warn("could not leave a group", zap.Error(err))
	}
}

// handleGroupEvent handles the CM's answer to a join, or its report that a membership has failed.
func (e *Endpoint) handleGroupEvent(event cmevents.Event) {
	e.actor.Lock()
	defer e.actor.Unlock()
	g := e.groups.states[event.Group]
	if g == nil || !g.reconciler.HasCurrentJoin() {
		return
	}
	if joiner := cmp.Or(g.ownID, e.id); event.ID != joiner {
		return
	}
	err := event.Err
	if err == nil {
		err = e.attachLocked(g, &event.UD.Path)
	}
	if err != nil {
		e.handleLossLocked(g, g.reconciler.Lost(time.Now()), err)
		return
	}
	to := e.groupDestination(event.UD)
	e.pinPathLocked(g, &to.Path)
	restored := g.reconciler.Confirmed()
	g.member.joinedLocked(to, restored)
}

// attachLocked attaches the endpoint's QP to a group that was joined by an id of its own. When the
// CM reports a join, it attaches only the QP of the id that joined, and a group's own id has no QP.
func (e *Endpoint) attachLocked(g *groupState, path *verbs.AHAttr) error {
	if g.ownID == nil || g.attached || g.member.spec.SendOnly {
		return nil
	}
	if err := e.link.QP.AttachMulticast(path.DestGID, path.DestLID); err != nil {
		return err
	}
	g.attached = true
	return nil
}

// groupDestination turns the CM's answer to a join into the address to publish to.
func (e *Endpoint) groupDestination(to cmevents.UDInfo) *cmevents.UDInfo {
	if e.settings.TOS != 0 {
		to.Path.TrafficClass = e.settings.TOS
	}
	table := e.port.table.Load()
	to.Path.SourceGIDIndex = table.StableIndex(to.Path.SourceGIDIndex)
	// The CM may have chosen a source GID that is newer than this copy of the table, so a path over
	// IP is made to start at the endpoint's own address.
	if to.Path.DestGID.Addr().Is4() || isOverIP(&table.PortInfo, to.Path.SourceGIDIndex) {
		e.useOwnSourceGID(&table.PortInfo, &to.Path)
	}
	return &to
}

// pinPathLocked keeps the address handle for path in the cache, and lets the handle for the group's
// previous path expire. A nil path pins nothing.
func (e *Endpoint) pinPathLocked(g *groupState, path *verbs.AHAttr) {
	if path != nil {
		e.outbox.handles.Pin(*path)
	}
	if g.path != nil {
		e.outbox.handles.Unpin(*g.path)
		e.scheduleHandleExpiry()
		e.closeExpiredHandlesLocked()
	}
	g.path = path
}

// handleLossLocked does to the user's membership what the reconciler has decided about a failure.
func (e *Endpoint) handleLossLocked(g *groupState, loss multicast.Loss, cause error) {
	m := g.member
	switch loss {
	case multicast.FirstJoinFailed:
		m.endLocked(cause)
	case multicast.Ended:
		m.reportLossLocked(cause)
		m.endLocked(fmt.Errorf("%w: %w", multicast.ErrNotJoined, cause))
		m.stopReceivingLocked()
	case multicast.Rejoining:
		m.reportLossLocked(cause)
		m.suspendLocked()
		e.scheduleReconcileLocked(g)
	}
}
