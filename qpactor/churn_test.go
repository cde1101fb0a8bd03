package qpactor_test

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestEachOfManyShortConnectionsSeesItsEventsInOrder(t *testing.T) {
	const diallers = 4
	rounds := testenv.Scale(50, 3)
	client, server := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	ln, err := qpactor.Listen(server, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)

	visit := func() {
		var events []cmevents.EventType
		closed := make(chan error, 1)
		c, err := qpactor.Dial(testenv.Context(t), client, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{
			OnCMEvent: func(_ *qpactor.Conn, e cmevents.Event) {
				if e.Type != cmevents.EventTimewaitExit {
					events = append(events, e.Type)
				}
			},
			OnClose: func(_ *qpactor.Conn, err error) { closed <- err },
		})
		if !assert.NoError(t, err) {
			return
		}
		assert.NoError(t, c.Close())
		assert.NoError(t, <-closed)
		opening := []cmevents.EventType{
			cmevents.EventAddrResolved, cmevents.EventRouteResolved, cmevents.EventEstablished,
		}
		// A close does not wait for ever for the last event, which a loaded peer may be slow to cause.
		assert.Contains(t, [][]cmevents.EventType{opening, append(opening, cmevents.EventDisconnected)}, events)
	}
	var all sync.WaitGroup
	for range diallers {
		all.Go(func() {
			for range rounds {
				visit()
			}
		})
	}
	all.Wait()

	testenv.Eventually(t, func() bool { return server.Stats().Conns == 0 })
	assert.EqualValues(t, diallers*rounds, server.Stats().Closed.Clean)
	assert.GreaterOrEqual(t, client.Stats().CMEvents, uint64(3*diallers*rounds))
}

func TestAConnectionWithNoOnCloseEndsAsAnyOtherDoes(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	timers := make(chan *qpactor.Timer, 1)
	conns := make(chan *qpactor.Conn, 1)
	ln, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{OnOpen: func(c *qpactor.Conn) {
		timers <- c.AfterFunc(time.Hour, func() {})
		conns <- c
	}})
	require.NoError(t, err)
	client := rig.Dial(t, l, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{})
	server := testenv.Receive(t, conns)
	require.NoError(t, client.Close())

	testenv.Eventually(t, func() bool { return l.Stats().Conns == 0 })
	assert.EqualValues(t, 2, l.Stats().Closed.Clean)
	assert.False(t, testenv.Receive(t, timers).Stop(), "the timer was still running")
	assert.ErrorIs(t, server.Do(func() {}), net.ErrClosed)
}
