package qpactor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// leaveWait bounds Leave's wait for a callback, which may in turn be waiting for Leave's caller.
const leaveWait = 250 * time.Millisecond

// membership is what stands behind an mcast.Group.
type membership struct {
	e    *Endpoint
	spec multicast.Spec[Datagram]
	// to is set while the group can be published to.
	to atomic.Pointer[cmevents.UDInfo]

	// The endpoint's lock guards the rest.
	gid verbs.GID
	// answer takes the result of the first join, under the lock, and is nil from then on.
	answer func(error)
	// cause is why the membership has ended, and left is set if the user ended it.
	cause error
	left  bool
	// delay is the latest wait before a rejoin, during which backingOff is set. rejoined is
	// closed when the rejoining is over. blocked is set if a publisher was refused meanwhile.
	delay               time.Duration
	rejoined            chan struct{}
	backingOff, blocked bool
}

func (m *membership) Join(ctx context.Context) error {
	if err := errors.Join(context.Cause(ctx), m.e.reactor.MayWait()); err != nil {
		return err
	}
	result := make(chan error, 1)
	m.e.actor.Lock()
	err := m.beginLocked(func(err error) { result <- err })
	m.e.actor.Unlock()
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
	e := m.e
	e.actor.Lock()
	defer e.actor.Unlock()
	if err := e.promiseLocked(); err != nil {
		return err
	}
	err := m.beginLocked(func(err error) { e.fulfilLocked(func() { done(err) }) })
	if err != nil {
		e.life.promised--
	}
	return err
}

func (m *membership) beginLocked(answer func(error)) error {
	e, group := m.e, m.spec.Group
	if e.room.refusal != nil {
		return e.room.refusal
	}
	seat := e.groups.seats[group]
	if seat == nil {
		seat = &groupSeat{group: group}
		e.groups.seats[group] = seat
	}
	if seat.wanted != nil {
		return multicast.ErrJoined
	}
	seat.wanted, m.answer = m, answer
	e.reviewSeatLocked(seat)
	return nil
}

// joinedLocked takes the CM's news that the id is a member.
func (m *membership) joinedLocked(to *cmevents.UDInfo) {
	e := m.e
	m.unhearLocked()
	if m.gid = to.Path.DestGID; !m.spec.SendOnly {
		if other := e.groups.heard[m.gid]; other != nil && other.cause == nil {
			// InfiniBand maps several IP groups to one of its own.
			m.endLocked(fmt.Errorf("%w under the address %s", multicast.ErrJoined, other.spec.Group))
			return
		}
		e.groups.heard[m.gid] = m
	}
	m.to.Store(to)
	if m.rejoined != nil && m.spec.OnRejoin != nil {
		m.tellLocked(m.spec.OnRejoin)
	}
	if m.blocked && e.has.onWritable {
		m.tellLocked(e.onWritable)
	}
	m.delay, m.blocked = 0, false
	m.answerLocked(nil)
}

// answerLocked serves those who wait for a join or a rejoin.
func (m *membership) answerLocked(err error) {
	if m.answer != nil {
		m.answer(err)
		m.answer = nil
	}
	if m.rejoined != nil {
		close(m.rejoined)
		m.rejoined = nil
	}
}

func (m *membership) endLocked(cause error) {
	if m.cause != nil {
		return
	}
	m.cause = cause
	m.to.Store(nil)
	m.answerLocked(cause)
	if seat := m.e.groups.seats[m.spec.Group]; seat != nil && seat.wanted == m {
		seat.wanted = nil
		m.e.reviewSeatLocked(seat)
	}
}

func (m *membership) unhearLocked() {
	if heard := m.e.groups.heard; heard[m.gid] == m {
		delete(heard, m.gid)
	}
}

func (m *membership) Leave() {
	e, g := m.e, &m.e.groups
	e.actor.Lock()
	m.left = true
	m.endLocked(multicast.ErrNotJoined)
	m.unhearLocked()
	if g.calling != m || e.actor.InOwnCallback() {
		e.actor.Unlock()
		return
	}
	if g.returned == nil {
		g.returned = make(chan struct{})
	}
	returned := g.returned
	e.actor.Unlock()
	select {
	case <-returned:
	case <-time.After(leaveWait):
	}
}

// callLocked runs a callback of the membership, in such a way that Leave can wait for it.
func (m *membership) callLocked(callback func()) {
	e, g := m.e, &m.e.groups
	g.calling = m
	e.actor.BeginCallback()
	defer func() {
		e.actor.EndCallback()
		if g.calling = nil; g.returned != nil {
			close(g.returned)
			g.returned = nil
		}
	}()
	callback()
}

// tellLocked queues a callback, which does not run if the group is left first.
func (m *membership) tellLocked(callback func()) {
	m.e.showLocked(func() {
		m.e.actor.EndCallback()
		defer m.e.actor.BeginCallback()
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
		if err := m.e.reactor.MayWait(); err != nil {
			return nil, err
		}
		select {
		case <-rejoined:
		case <-ctx.Done():
			return nil, fmt.Errorf("waiting to be a member again: %w", context.Cause(ctx))
		}
	}
}

// destination returns one of the address, a rejoin to wait for, and an error.
func (m *membership) destination() (to *cmevents.UDInfo, rejoined chan struct{}, err error) {
	if to := m.to.Load(); to != nil {
		return to, nil, nil
	}
	m.e.actor.Lock()
	defer m.e.actor.Unlock()
	if err := cmp.Or(m.e.room.refusal, m.cause); err != nil {
		return nil, nil, err
	}
	m.blocked = m.rejoined != nil
	return m.to.Load(), m.rejoined, nil
}
