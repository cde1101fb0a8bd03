package qpactor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// leaveWait limits how long Leave waits for a running callback, because that callback may in turn
// be waiting for Leave's caller.
const leaveWait = 250 * time.Millisecond

// membership is the user's side of a group: the callbacks, the address to publish to, and the
// goroutines that wait for a join. It implements [multicast.Membership] for one mcast.Group.
type membership struct {
	endpoint *Endpoint
	spec     multicast.Spec[Datagram]
	// target is the address to publish to. It is nil whenever the endpoint is not in the group.
	target atomic.Pointer[cmevents.UDInfo]

	// The endpoint's lock guards the remaining fields.

	// gid is the membership's key in groups.heard.
	gid verbs.GID
	// onFirstJoin is called with the result of the first join, under the lock. It is nil
	// afterwards.
	onFirstJoin func(error)
	// cause is why the membership has ended. left is set once the user has called Leave.
	cause error
	left  bool
	// rejoined is non-nil from a loss until the group is joined again or the membership ends, and
	// is closed then. blocked means that a publisher has found the group lost, so OnWritable is
	// due.
	rejoined chan struct{}
	blocked  bool
}

func (m *membership) Join(ctx context.Context) error {
	e := m.endpoint
	if err := errors.Join(context.Cause(ctx), e.reactor.MayWait()); err != nil {
		return err
	}
	result := make(chan error, 1)
	e.actor.Lock()
	err := m.beginLocked(func(err error) { result <- err })
	e.actor.Unlock()
	if err != nil {
		return err
	}
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		m.Leave()
		return context.Cause(ctx)
	}
}

func (m *membership) JoinFunc(done func(error)) error {
	e := m.endpoint
	e.actor.Lock()
	defer e.actor.Unlock()
	if err := e.reserveResultLocked(); err != nil {
		return err
	}
	err := m.beginLocked(func(err error) {
		e.postResultLocked(func() { done(err) })
	})
	if err != nil {
		// No result will come, so the place that was reserved for it is given back.
		e.tasks.results--
	}
	return err
}

// beginLocked starts the first join. If it returns nil, onResult is called exactly once.
func (m *membership) beginLocked(onResult func(error)) error {
	e := m.endpoint
	if err := e.room.Refusal(); err != nil {
		return err
	}
	g := e.groups.states[m.spec.Group]
	if g == nil {
		g = &groupState{addr: m.spec.Group}
		e.groups.states[g.addr] = g
	}
	if err := g.reconciler.Want(m.spec.Backoff); err != nil {
		return err
	}
	g.member = m
	m.onFirstJoin = onResult
	e.scheduleReconcileLocked(g)
	return nil
}

// joinedLocked starts receiving and publishing, once the CM has confirmed a join. restored says
// that the membership had been lost.
func (m *membership) joinedLocked(to *cmevents.UDInfo, restored bool) {
	e := m.endpoint
	m.stopReceivingLocked()
	m.gid = to.Path.DestGID
	if !m.spec.SendOnly {
		if other := e.groups.heard[m.gid]; other != nil && other.cause == nil {
			// InfiniBand maps several IP groups to one GID, and their datagrams cannot be told
			// apart.
			m.endLocked(fmt.Errorf("%w under the address %s", multicast.ErrJoined, other.spec.Group))
			return
		}
		e.groups.heard[m.gid] = m
	}
	m.target.Store(to)
	if restored && m.spec.OnRejoin != nil {
		m.queueCallbackLocked(m.spec.OnRejoin)
	}
	if m.blocked && e.settings.OnWritable != nil {
		m.queueCallbackLocked(e.onWritable)
	}
	m.blocked = false
	m.wakeWaitersLocked(nil)
}

// reportLossLocked tells the log and the user that the membership was lost, or that a rejoin
// failed.
func (m *membership) reportLossLocked(cause error) {
	m.endpoint.reactor.Log.Warn("lost a multicast membership", zap.Stringer("group", m.spec.Group), zap.Error(cause))
	if m.spec.OnLost != nil {
		m.queueCallbackLocked(func() { m.spec.OnLost(cause) })
	}
}

// suspendLocked makes publishers wait until the group has been joined again.
func (m *membership) suspendLocked() {
	m.target.Store(nil)
	if m.rejoined == nil {
		m.rejoined = make(chan struct{})
	}
}

// wakeWaitersLocked gives the first join its result, and wakes the publishers that wait for a
// rejoin.
func (m *membership) wakeWaitersLocked(err error) {
	if m.onFirstJoin != nil {
		m.onFirstJoin(err)
		m.onFirstJoin = nil
	}
	if m.rejoined != nil {
		close(m.rejoined)
		m.rejoined = nil
	}
}

// endLocked ends publishing, and has the group left. Only the first cause is kept. Datagrams are
// still delivered until stopReceivingLocked.
func (m *membership) endLocked(cause error) {
	if m.cause != nil {
		return
	}
	m.cause = cause
	m.target.Store(nil)
	m.wakeWaitersLocked(cause)
	e := m.endpoint
	if g := e.groups.states[m.spec.Group]; g != nil && g.member == m {
		g.member = nil
		g.reconciler.Unwant()
		e.scheduleReconcileLocked(g)
	}
}

// stopReceivingLocked drops the membership's datagrams from here on, even those in the inbox.
func (m *membership) stopReceivingLocked() {
	heard := m.endpoint.groups.heard
	if heard[m.gid] == m {
		delete(heard, m.gid)
	}
}

func (m *membership) Leave() {
	e := m.endpoint
	e.actor.Lock()
	m.left = true
	m.endLocked(multicast.ErrNotJoined)
	m.stopReceivingLocked()
	if e.groups.calling != m || e.actor.InOwnCallback() {
		e.actor.Unlock()
		return
	}

	// Another goroutine is in a callback of this membership.
	if e.groups.returned == nil {
		e.groups.returned = make(chan struct{})
	}
	returned := e.groups.returned
	e.actor.Unlock()
	select {
	case <-returned:
	case <-time.After(leaveWait):
	}
}

// callLocked runs a callback of the membership, in such a way that Leave can wait for it. The lock
// is released while the callback runs.
func (m *membership) callLocked(callback func()) {
	e := m.endpoint
	e.groups.calling = m
	e.actor.BeginCallback()
	defer func() {
		e.actor.EndCallback()
		e.groups.calling = nil
		if e.groups.returned != nil {
			close(e.groups.returned)
			e.groups.returned = nil
		}
	}()
	callback()
}

// queueCallbackLocked queues a callback, which is skipped if the user leaves the group first.
func (m *membership) queueCallbackLocked(callback func()) {
	e := m.endpoint
	e.observeLocked(func() {
		// A task is called without the lock, but callLocked needs it. EndCallback takes the lock,
		// and BeginCallback releases it again, so here the two come in reverse order.
		e.actor.EndCallback()
		defer e.actor.BeginCallback()
		if !m.left {
			m.callLocked(callback)
		}
	})
}

func (m *membership) Destination() (*cmevents.UDInfo, error) {
	to, rejoined, err := m.destination()
	if rejoined != nil {
		return nil, ErrWouldBlock
	}
	return to, err
}

func (m *membership) AwaitDestination(ctx context.Context) (*cmevents.UDInfo, error) {
	for {
		to, rejoined, err := m.destination()
		if rejoined == nil {
			return to, err
		}
		if err := m.endpoint.reactor.MayWait(); err != nil {
			return nil, err
		}
		select {
		case <-rejoined:
		case <-ctx.Done():
			return nil, fmt.Errorf("waiting to be a member again: %w", context.Cause(ctx))
		}
	}
}

// destination returns one of three things: the address to publish to, a channel that is closed when
// a rejoin is over, or the reason why the membership has ended.
func (m *membership) destination() (to *cmevents.UDInfo, rejoined chan struct{}, err error) {
	if to := m.target.Load(); to != nil {
		return to, nil, nil
	}
	e := m.endpoint
	e.actor.Lock()
	defer e.actor.Unlock()
	if err := cmp.Or(e.room.Refusal(), m.cause); err != nil {
		return nil, nil, err
	}
	m.blocked = m.rejoined != nil
	return m.target.Load(), m.rejoined, nil
}
