package model

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// groups differ from run to run, so that runs on one machine do not hear each other.
var groups = func() (addrs [3]netip.Addr) {
	run := rand.Uint32()
	for i := range addrs {
		addrs[i] = netip.AddrFrom4([4]byte{239, 64 + byte(run)%64, byte(run >> 8), byte(run>>16)&^3 + byte(i)})
	}
	return addrs
}()

// member is a host's multicast endpoint, and the checker of its callbacks.
type member struct {
	w        *world
	host     *host
	endpoint *mcast.Endpoint
	// harmed and closing are as for a pair.
	harmed, closing atomic.Bool
	// joins has the latest join of each group that has not been left. It belongs to the driver.
	joins [len(groups)]*join
	left  sync.Map

	inside, opens, closes, outstanding atomic.Int32
	losses, rejoins                    atomic.Int32
	heard                              [len(groups)]atomic.Int32
	cause                              atomic.Pointer[error]
}

type join struct {
	group   atomic.Pointer[mcast.Group]
	results atomic.Int32
	givenUp atomic.Bool
}

func (m *member) healthy() bool { return m.endpoint != nil && !m.harmed.Load() && !m.closing.Load() }

func (m *member) enter() (leave func()) {
	m.w.check(serial, m.inside.Add(1) == 1, "an endpoint's callbacks overlap")
	m.w.check(bracketed, m.opens.Load() == 1 && m.closes.Load() == 0, "an endpoint's callback is not between OnOpen and OnClose")
	runtime.Gosched()
	return func() { m.inside.Add(-1) }
}

func (m *member) enterFor(g *mcast.Group) (leave func()) {
	_, left := m.left.Load(g)
	m.w.check(bracketed, !left, "a callback for %v after Leave", g)
	return m.enter()
}

func datagram(group int) []byte { return append([]byte{byte(group)}, noise[group:][:700]...) }

// member returns the host's endpoint, which it opens if need be, or nil if it cannot.
func (w *world) member(h *host) *member {
	if m := h.member; m != nil && !m.closing.Load() && m.closes.Load() == 0 {
		return m
	}
	if !w.can(provider.CapMulticast) {
		return nil
	}
	m := &member{w: w, host: h}
	m.harmed.Store(w.troubled)
	var err error
	m.endpoint, err = mcast.Open(h.loop, mcast.Config{LocalAddr: testenv.Host(), RecvDepth: 16, RejoinDelay: time.Millisecond}, mcast.Handler{
		OnOpen: func(*mcast.Endpoint) {
			m.opens.Add(1)
			m.enter()()
		},
		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) {
			defer m.enterFor(d.Group)()
			w.retainAndRelease(d.Data, d.Retain)
			index := int(d.Group.Addr().As4()[3] & 3)
			w.check(intact, bytes.Equal(d.Data, datagram(index)), "a datagram of %v is corrupt, or another group's", d.Group)
			m.heard[index].Add(1)
		},
		OnGroupError: func(_ *mcast.Endpoint, g *mcast.Group, _ error) {
			defer m.enterFor(g)()
			m.losses.Add(1)
		},
		OnRejoin: func(_ *mcast.Endpoint, g *mcast.Group) {
			defer m.enterFor(g)()
			m.rejoins.Add(1)
		},
		OnClose: func(_ *mcast.Endpoint, err error) {
			defer m.enter()()
			w.check(answered, m.outstanding.Load() == 0, "an endpoint's OnClose came before a join's result")
			m.cause.Store(&err)
			m.closes.Add(1)
		},
	})
	if err != nil {
		w.check(isolated, w.troubled, "an endpoint failed to open for no reason: %v", err)
		return nil
	}
	h.member, w.members = m, append(w.members, m)
	return m
}

func (m *member) excused(err error, what string) {
	m.w.check(isolated, err == nil || !m.healthy(), "%s failed for no reason: %v", what, err)
}

// join does not wait for the result, so that what follows can meet a pending join.
func (m *member) join(index int) {
	if m.joins[index] != nil {
		return
	}
	j, accepted := &join{}, make(chan struct{})
	defer close(accepted)
	err := m.endpoint.JoinFunc(groups[index].String(), mcast.JoinConfig{}, func(g *mcast.Group, err error) {
		defer m.enter()()
		<-accepted
		if !j.givenUp.Load() {
			m.excused(err, "a join")
		}
		j.group.Store(g)
		m.w.check(answered, j.results.Add(1) == 1, "a join has a second result")
		m.outstanding.Add(-1)
	})
	m.excused(err, "a join")
	if err == nil {
		m.outstanding.Add(1)
		m.joins[index] = j
	}
}

// joined joins a group and waits for that. It returns nil if that failed.
func (m *member) joined(index int) *mcast.Group {
	m.join(index)
	j := m.joins[index]
	if j == nil || !m.w.await(answered, func() bool { return j.results.Load() > 0 }, "a join has no result") {
		return nil
	}
	return j.group.Load()
}

func (m *member) leave(index int) {
	j := m.joins[index]
	if j == nil {
		return
	}
	m.joins[index] = nil
	j.givenUp.Store(true)
	began := time.Now()
	m.excused(m.endpoint.Leave(groups[index].String()), "a leave")
	// Leave gives up on a callback that has begun, and on a busy machine one may not have got far.
	if g := j.group.Load(); g != nil && time.Since(began) < 200*time.Millisecond {
		m.left.Store(g, true)
	}
}

// publish publishes to a group until all its healthy members have heard, since datagrams may be lost.
func (m *member) publish(index int) {
	g := m.joined(index)
	if g == nil {
		return
	}
	send := func() {
		if err := g.Publish(datagram(index)); !errors.Is(err, mcast.ErrWouldBlock) {
			m.excused(err, "publishing")
		}
	}
	send()
	for _, other := range m.w.members {
		if m.healthy() && other.healthy() && other.joins[index] != nil {
			before := other.heard[index].Load()
			m.w.await(live, func() bool { send(); return other.heard[index].Load() > before }, "%v does not hear %v", other.endpoint, g)
		}
	}
}

// lose takes a membership away. A healthy endpoint must say so, and join again.
func (m *member) lose(index int) {
	if m.joined(index) == nil {
		return
	}
	losses, rejoins := m.losses.Load(), m.rejoins.Load()
	dropped := m.host.DropGroup(groups[index])
	if m.healthy() {
		m.w.check(live, dropped > 0, "the endpoint was not in its group")
		m.w.await(live, func() bool { return m.losses.Load() > losses && m.rejoins.Load() > rejoins }, "no OnError and OnRejoin followed a multicast error")
	}
}

// closeUnderEndlessWork closes an endpoint that has a func which hands itself to Do.
func (m *member) closeUnderEndlessWork() {
	var again func()
	again = func() {
		defer m.enter()()
		if len(m.w.broken()) == 0 {
			_ = m.endpoint.Do(again)
		}
	}
	m.excused(m.endpoint.Do(again), "Do")
	m.close()
}

func (m *member) close() {
	m.closing.Store(true)
	_ = m.endpoint.Close()
}

func (m *member) audit() {
	if m.w.check(bracketed, m.closes.Load() == 1, "an endpoint's OnClose ran %d times", m.closes.Load()) {
		m.w.check(isolated, *m.cause.Load() == nil || m.harmed.Load(), "an endpoint failed for no reason: %v", *m.cause.Load())
	}
}

func TestMulticastErrorIsFollowedByARejoin(t *testing.T) {
	testenv.Require(t, verbs.CapMulticast)
	for _, call := range []faulty.Call{"", faulty.Join, faulty.JoinResult} {
		t.Run(fmt.Sprintf("failing %q", call), func(t *testing.T) {
			w := start(t, unruly, unruly)
			publisher, subscriber := w.member(w.client), w.member(w.server)
			require.NotNil(t, publisher)
			require.NotNil(t, subscriber)
			subscriber.joined(0)
			subscriber.joined(1)
			publisher.publish(0)

			failed := w.server.FailNth(call, 1, syscall.ETIMEDOUT)
			subscriber.lose(0)
			assert.Equal(t, call != "", failed())
			assert.Equal(t, call != "", subscriber.losses.Load() == 2, "a failed rejoin is reported too")
			publisher.publish(0)
			publisher.publish(1)
		})
	}
}
