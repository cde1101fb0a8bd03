package mcast_test

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
)

// member is a group's only member, on a provider that fails on demand.
type member struct {
	*mcast.Group
	stack  *faulty.Provider
	in     inbox
	calls  chan string
	events chan cmevents.EventType
	closed chan error
}

func newMember(t *testing.T, config mcast.Config) *member {
	m := &member{
		stack: faulty.Wrap(testenv.Provider(t), faulty.Config{}), in: newInbox(),
		calls: make(chan string, 64), events: make(chan cmevents.EventType, 64), closed: make(chan error, 1),
	}
	name, unregister := m.stack.Register()
	t.Cleanup(func() {
		unregister()
		assert.Empty(t, m.stack.Open())
	})
	// Inline, OnGroupError runs before the rejoin can.
	e := rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{Provider: name, Inline: true}), config, mcast.Handler{
		OnDatagram: m.in.take,
		OnGroupError: func(_ *mcast.Endpoint, g *mcast.Group, err error) {
			assert.ErrorContains(t, err, g.String())
			m.calls <- fmt.Sprint("error, would block: ", errors.Is(g.Publish(nil), mcast.ErrWouldBlock))
		},
		OnRejoin:   func(*mcast.Endpoint, *mcast.Group) { m.calls <- "rejoin" },
		OnWritable: func(*mcast.Endpoint) { m.calls <- "writable" },
		OnCMEvent:  func(_ *mcast.Endpoint, event cmevents.Event) { m.events <- event.Type },
		OnClose:    func(_ *mcast.Endpoint, err error) { m.closed <- err },
	})
	m.Group = rig.Join(t, e, testenv.MulticastGroup(), mcast.JoinConfig{})
	require.Equal(t, cmevents.EventMulticastJoin, testenv.Receive(t, m.events))
	return m
}

func TestRejoinBacksOff(t *testing.T) {
	const delay, failures = 10 * time.Millisecond, 3
	m := newMember(t, mcast.Config{RejoinDelay: delay})
	var mu sync.Mutex
	tries := []time.Time{time.Now()}
	m.stack.SetHook(func(call faulty.Call) error {
		mu.Lock()
		defer mu.Unlock()
		if call == faulty.Join {
			tries = append(tries, time.Now())
		}
		// The first try fails in the call, and the next two in their events.
		if call == faulty.Join && len(tries) == 2 || call == faulty.JoinResult && len(tries) <= failures+1 {
			return syscall.ENETRESET
		}
		return nil
	})
	require.Equal(t, 1, m.stack.DropGroup(m.Addr()))
	assert.Equal(t, cmevents.EventMulticastError, testenv.Receive(t, m.events))
	assert.Equal(t, "error, would block: true", testenv.Receive(t, m.calls))
	require.NoError(t, m.PublishContext(testenv.Context(t), []byte("back")))
	assert.Equal(t, "back", m.in.next(t))
	for range failures {
		assert.Equal(t, "error, would block: true", testenv.Receive(t, m.calls))
	}
	assert.Equal(t, []string{"rejoin", "writable"}, []string{testenv.Receive(t, m.calls), testenv.Receive(t, m.calls)})
	mu.Lock()
	defer mu.Unlock()
	require.Len(t, tries, failures+2)
	for i := range failures + 1 {
		assert.GreaterOrEqual(t, tries[i+1].Sub(tries[i]), delay<<i)
	}
}

func TestRejoinCanBeTurnedOff(t *testing.T) {
	m := newMember(t, mcast.Config{RejoinDelay: -1})
	m.stack.DropGroup(m.Addr())
	assert.Equal(t, "error, would block: false", testenv.Receive(t, m.calls))
	assert.ErrorIs(t, m.Publish(nil), mcast.ErrNotJoined)
	require.NoError(t, rig.Join(t, m.Endpoint(), m.String(), mcast.JoinConfig{}).Publish([]byte("by hand")))
	assert.Equal(t, "by hand", m.in.next(t))
}

func TestLeaveAndCloseEndTheWaitForARejoin(t *testing.T) {
	for want, end := range map[error]func(*member){
		mcast.ErrNotJoined: func(m *member) { m.Leave() },
		net.ErrClosed:      func(m *member) { _ = m.Endpoint().Close() },
	} {
		m, waited := newMember(t, mcast.Config{RejoinDelay: time.Hour}), make(chan error)
		m.stack.DropGroup(m.Addr())
		testenv.Receive(t, m.calls)
		go func() { waited <- m.PublishContext(t.Context(), nil) }()
		end(m)
		assert.ErrorIs(t, testenv.Receive(t, waited), want)
	}
}

func TestFailedFirstJoinIsOnlyItsError(t *testing.T) {
	m, group := newMember(t, mcast.Config{}), testenv.MulticastGroup()
	for _, call := range []faulty.Call{faulty.Join, faulty.JoinResult} {
		m.stack.FailNth(call, 1, syscall.ENOMEM)
		_, err := m.Endpoint().Join(testenv.Context(t), group, mcast.JoinConfig{})
		assert.ErrorIs(t, err, syscall.ENOMEM)
		assert.ErrorContains(t, err, "join group "+group)
	}
	require.NoError(t, rig.Join(t, m.Endpoint(), group, mcast.JoinConfig{}).Publish([]byte("in")))
	assert.Equal(t, "in", m.in.next(t))
	assert.Empty(t, m.calls)
}

func TestMemberEndsWithItsDevice(t *testing.T) {
	m := newMember(t, mcast.Config{})
	m.stack.RemoveDevices()
	assert.ErrorIs(t, testenv.Receive(t, m.closed), cmevents.ErrDeviceRemoved)
	assert.ErrorIs(t, m.Publish(nil), net.ErrClosed)
}
