package mcast

import (
	"fmt"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// membership brings the id's standing in one group in line with what the user
// wants, by one slow call at a time. The endpoint's lock guards it.
type membership struct {
	addr netip.Addr
	// wanted is the user's, and held the one for which the id has asked to join.
	wanted, held *Group
	// broken means that held must be left even if it is wanted.
	broken bool
	// busy is set while a call or a look is due, which ends by looking again.
	busy  bool
	pause *time.Timer
}

// begin starts g's first join. answer runs once, with the lock held.
func (e *Endpoint) begin(g *Group, answer func(error)) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.host.Refusal(); err != nil {
		return err
	}
	m := e.members[g.addr]
	if m == nil {
		m = &membership{addr: g.addr}
		e.members[g.addr] = m
	}
	if m.wanted != nil {
		return ErrJoined
	}
	m.wanted, g.answer = g, answer
	e.review(m)
	return nil
}

// end ends g for good. The lock must be held.
func (e *Endpoint) end(g *Group, cause error) {
	if g.cause != nil {
		return
	}
	g.cause = cause
	g.to.Store(nil)
	g.settle(cause)
	if m := e.members[g.addr]; m != nil && m.wanted == g {
		m.wanted = nil
		if m.pause != nil {
			m.pause.Stop()
			m.pause = nil
		}
		e.review(m)
	}
}

// settle answers those who wait for a join or a rejoin.
func (g *Group) settle(err error) {
	if g.answer != nil {
		g.answer(err)
		g.answer = nil
	}
	if g.back != nil {
		close(g.back)
		g.back = nil
	}
}

func (e *Endpoint) unhear(g *Group) {
	if e.heard[g.gid] == g {
		delete(e.heard, g.gid)
	}
}

// review has the reactor take m's next step. The lock must be held.
func (e *Endpoint) review(m *membership) {
	if !m.busy && !e.stopped {
		m.busy = true
		e.r.Post(func() { e.step(m) })
	}
}

func (e *Endpoint) step(m *membership) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch g := m.wanted; {
	case e.stopped:
	case m.held != nil && (m.held != g || m.broken):
		m.broken = true
		e.host.AfterSends(func() { e.leave(m) })
	case m.held == nil && g != nil && m.pause == nil:
		m.held, m.broken = g, false
		e.join(m, g)
	default:
		if m.busy = false; m.held == nil && g == nil {
			delete(e.members, m.addr)
		}
	}
}

func (e *Endpoint) join(m *membership, g *Group) {
	e.host.Slowly(e.r.Lanes.Setup, func() error {
		return e.ud.ID().Join(m.addr, cmevents.JoinConfig{SendOnly: g.config.SendOnly})
	}, func(err error) {
		if err != nil {
			e.mu.Lock()
			e.lost(m, err)
			m.held = nil
			e.mu.Unlock()
		}
		e.step(m)
	})
}

func (e *Endpoint) leave(m *membership) {
	e.host.Slowly(e.r.Lanes.Teardown, func() error { return e.ud.ID().Leave(m.addr) }, func(err error) {
		if err != nil {
			e.r.Log.Warn("could not leave a group", zap.Error(err))
		}
		e.mu.Lock()
		m.held = nil
		e.mu.Unlock()
		e.step(m)
	})
}

// joined takes the CM's word that m.held is a member. The lock must be held.
func (e *Endpoint) joined(m *membership, to qpactor.Peer) {
	g := m.held
	if e.config.TOS != 0 {
		to.Path.TrafficClass = e.config.TOS
	}
	e.unhear(g)
	if g.gid = to.Path.DestGID; !g.config.SendOnly {
		if other := e.heard[g.gid]; other != nil && other.cause == nil {
			// InfiniBand maps several IP groups to one of its own.
			e.end(g, fmt.Errorf("%w under the address %s", ErrJoined, other.addr))
			return
		}
		e.heard[g.gid] = g
	}
	g.to.Store(&to)
	if g.back != nil && e.handler.OnRejoin != nil {
		e.tell(g, func() { e.handler.OnRejoin(e, g) })
	}
	if g.blocked && e.handler.OnWritable != nil {
		e.tell(g, func() { e.handler.OnWritable(e) })
	}
	g.delay, g.blocked = 0, false
	g.settle(nil)
}

// lost takes the failure of m.held's join or membership. The lock must be held.
func (e *Endpoint) lost(m *membership, cause error) {
	g := m.held
	if g != m.wanted || m.broken {
		return
	}
	m.broken = true
	if g.answer != nil {
		e.end(g, cause)
		return
	}
	e.r.Log.Warn("lost a multicast membership", zap.Stringer("group", g), zap.Error(cause))
	if e.handler.OnGroupError != nil {
		e.tell(g, func() { e.handler.OnGroupError(e, g, failed("stay in group", g.addr, cause)) })
	}
	if e.config.RejoinDelay < 0 {
		e.end(g, fmt.Errorf("%w: %w", ErrNotJoined, cause))
		e.unhear(g)
		return
	}
	g.to.Store(nil)
	if g.back == nil {
		g.back = make(chan struct{})
	}
	g.delay = min(max(2*g.delay, e.config.RejoinDelay), e.config.MaxRejoinDelay)
	var pause *time.Timer
	pause = time.AfterFunc(g.delay, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if m.pause == pause {
			m.pause = nil
			e.review(m)
		}
	})
	m.pause = pause
	e.review(m)
}

// guest is the view of an Endpoint that its qpactor.Endpoint calls.
type guest Endpoint

func (v *guest) CMEvent(event cmevents.Event) {
	e := (*Endpoint)(v)
	e.mu.Lock()
	defer e.mu.Unlock()
	switch m := e.members[event.Group]; {
	case m == nil || m.held == nil || m.held != m.wanted || m.broken:
	case event.Err != nil:
		e.lost(m, event.Err)
	default:
		e.joined(m, qpactor.Peer(event.UD))
	}
}

func (v *guest) Wants(header *verbs.UDHeader, sourceQP uint32) bool {
	if !header.Destination.IsMulticast() {
		return v.handler.OnUnicast != nil
	}
	if v.config.IgnoreOwn && v.host.IsOwn(header.Source, sourceQP) {
		return false
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.heard[header.Destination] != nil
}

// Stopped leaves the groups in heard, so that what has arrived is still delivered.
func (v *guest) Stopped(cause error) (release func()) {
	e := (*Endpoint)(v)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopped = true
	var held []netip.Addr
	for _, m := range e.members {
		if m.held != nil {
			held = append(held, m.addr)
		}
		if m.wanted != nil {
			e.end(m.wanted, cause)
		}
	}
	clear(e.members)
	return func() {
		for _, addr := range held {
			if err := e.ud.ID().Leave(addr); err != nil {
				e.r.Log.Warn("could not leave a group", zap.Error(err))
			}
		}
	}
}
