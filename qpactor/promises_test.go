package qpactor_test

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func numbered(n int) []byte { return binary.BigEndian.AppendUint64(nil, uint64(n)) }

func numberOf(data []byte) int { return int(binary.BigEndian.Uint64(data)) }

// inParallel runs job for each of n, a few at a time.
func inParallel(n int, job func(i int)) {
	var wg sync.WaitGroup
	var next atomic.Int64
	for range min(n, 32) {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				job(i)
			}
		})
	}
	wg.Wait()
}

func TestTypedEventsReachHandlersOnAntsWorkers(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	events, completions, stacks := make(chan cmevents.EventType, 16), make(chan verbs.Completion, 16), make(chan string, 32)
	client := rig.NewRecorder()
	handler := client.Handler()
	handler.OnCMEvent = func(_ *qpactor.Conn, e cmevents.Event) {
		events <- e.Type
		stacks <- string(debug.Stack())
	}
	handler.OnCompletion = func(_ *qpactor.Conn, wc verbs.Completion) {
		if wc.Err() == nil {
			completions <- wc
			stacks <- string(debug.Stack())
		}
	}
	c, _ := rig.Connect(t, l, qpactor.Config{Raw: true}, handler, qpactor.Handler{OnMessage: rig.Echo})
	require.NoError(t, c.Send([]byte("hello")))
	testenv.Receive(t, client.Messages)
	require.NoError(t, c.Close())
	require.NoError(t, testenv.Receive(t, client.Closed))

	for _, want := range []cmevents.EventType{
		cmevents.EventAddrResolved, cmevents.EventRouteResolved, cmevents.EventEstablished, cmevents.EventDisconnected,
	} {
		assert.Equal(t, want, testenv.Receive(t, events))
	}
	assert.ElementsMatch(t, []verbs.CompletionOpcode{verbs.CompletedSend, verbs.CompletedRecv},
		[]verbs.CompletionOpcode{testenv.Receive(t, completions).Opcode, testenv.Receive(t, completions).Opcode})
	for range 6 {
		assert.Contains(t, testenv.Receive(t, stacks), "panjf2000/ants")
	}
}

func TestEveryReplyComesWithoutHelpFromLaterTraffic(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		const burst = 300
		config.PeerTimeout, config.RecvDepth, config.SendDepth = -1, burst, burst
		client := rig.NewRecorder()
		c, _ := rig.Connect(t, l, config, client.Handler(), qpactor.Handler{OnMessage: rig.Echo})
		random := rand.New(rand.NewPCG(1, 2))
		// The four modes add up to 200,000 round trips.
		for i := range testenv.Scale(50_000, 500) {
			require.NoError(t, c.Send(numbered(i)))
			require.Equal(t, i, numberOf(testenv.Receive(t, client.Messages)))
			if random.IntN(8) == 0 {
				for until := time.Now().Add(time.Duration(random.IntN(200)) * time.Microsecond); time.Now().Before(until); {
				}
			}
		}
		for range 3 {
			for i := range burst {
				require.NoError(t, c.Send(numbered(i)))
			}
			for i := range burst {
				require.Equal(t, i, numberOf(testenv.Receive(t, client.Messages)))
			}
		}
	})
}

func TestOnOpenComesFirstWhenClientsSendAtOnce(t *testing.T) {
	rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		type greeted bool
		l, clients := rig.NewLoop(t, loop.Config{}), testenv.Scale(500, 40)
		address := rig.Listen(t, l, config, qpactor.Handler{
			OnOpen: func(c *qpactor.Conn) {
				time.Sleep(10 * time.Millisecond)
				*qpactor.State[greeted](c) = true
			},
			OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				assert.True(t, bool(*qpactor.State[greeted](c)))
				rig.Echo(c, m)
			},
		})
		speaker := rig.Listen(t, l, config, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { assert.NoError(t, c.Send(numbered(-1))) }})
		replies := rig.NewRecorder()
		inParallel(clients, func(i int) {
			c, err := qpactor.Dial(testenv.Context(t), l, address, config, replies.Handler())
			if assert.NoError(t, err) {
				assert.NoError(t, c.Send(numbered(i)))
			}
		})
		seen := map[int]bool{}
		for range clients {
			seen[numberOf(testenv.Receive(t, replies.Messages))] = true
		}
		require.Len(t, seen, clients)

		for range clients / 10 {
			rig.Dial(t, l, speaker, config, replies.Handler())
		}
		for range clients / 10 {
			require.Equal(t, -1, numberOf(testenv.Receive(t, replies.Messages)))
		}
	})
}

func TestCallbacksOfOneConnectionNeverOverlap(t *testing.T) {
	const each = 500
	l := rig.NewLoop(t, loop.Config{})
	var inside atomic.Int32
	calls, done := 0, make(chan struct{})
	visit := func() {
		assert.EqualValues(t, 1, inside.Add(1))
		runtime.Gosched()
		calls++
		if calls == 3*each {
			close(done)
		}
		inside.Add(-1)
	}
	client, server := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{},
		qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) { visit() }})
	for i := range each {
		require.NoError(t, client.Send(nil))
		require.NoError(t, server.Do(visit))
		server.AfterFunc(time.Duration(i)*time.Microsecond, visit)
	}
	testenv.Receive(t, done)
}

func TestTimersStopResetAndEndWithTheirConnection(t *testing.T) {
	l, client := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	c, _ := rig.Connect(t, l, qpactor.Config{}, client.Handler(), qpactor.Handler{})
	fired := make(chan string, 4)
	require.NoError(t, c.Do(func() {
		due := c.AfterFunc(0, func() { fired <- "stopped" })
		testenv.Eventually(t, func() bool { return c.Stats().Callbacks == 1 })
		assert.True(t, due.Stop(), "a timer that is already in the mailbox")
		assert.True(t, c.AfterFunc(time.Hour, func() { fired <- "reset" }).Reset(time.Millisecond))
	}))
	assert.Equal(t, "reset", testenv.Receive(t, fired))
	late := c.AfterFunc(time.Hour, func() { fired <- "late" })
	require.NoError(t, c.Close())
	require.NoError(t, testenv.Receive(t, client.Closed))
	assert.False(t, late.Stop())
	assert.ErrorIs(t, c.Do(func() {}), net.ErrClosed)
	assert.Empty(t, fired)
}

func TestAPoolOfOneLetsHandlersWaitForResults(t *testing.T) {
	rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		const clients = 9
		single, peers := rig.NewLoop(t, loop.Config{Workers: 1}), rig.NewLoop(t, loop.Config{})
		sink, finished := rig.NewRecorder(), make(chan struct{}, clients)
		sinkAddress := rig.Listen(t, peers, config, sink.Handler())
		region := rig.Expose(t, rig.MemoryOn(t, peers), 8, qpactor.AllowRead)
		forward := rig.Dial(t, single, sinkAddress, config, qpactor.Handler{})
		address := rig.Listen(t, single, config, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			defer func() { finished <- struct{}{} }()
			ctx, to := testenv.Context(t), forward
			var err error
			switch numberOf(m.Data) % 3 {
			case 0:
				to, err = qpactor.Dial(ctx, single, sinkAddress, config, qpactor.Handler{})
			case 1:
				err = to.Read(ctx, rig.ReadBuffer(t, to, 8), region.Remote(), 0)
			}
			if assert.NoError(t, err) {
				assert.NoError(t, errors.Join(to.SendContext(ctx, m.Data), to.Flush(ctx)))
			}
		}})
		for i := range clients {
			require.NoError(t, rig.Dial(t, peers, address, config, qpactor.Handler{}).Send(numbered(i)))
		}
		for range clients {
			testenv.Receive(t, sink.Messages)
			testenv.Receive(t, finished)
		}
	})
}

func TestABusyConnectionStarvesNobody(t *testing.T) { rig.EachProtocol(t, requireBusyStarvesNobody) }

func requireBusyStarvesNobody(t *testing.T, config qpactor.Config) {
	quiet := testenv.Scale(1000, 40)
	server, clients := rig.NewLoop(t, loop.Config{Workers: 2}), rig.NewLoop(t, loop.Config{})
	config.RecvSize = 64
	handled := make(chan int, 2*quiet)
	address := rig.Listen(t, server, config, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if len(m.Data) == 0 {
			rig.Echo(c, m)
		} else {
			handled <- numberOf(m.Data)
		}
	}})
	busy := rig.Dial(t, clients, address, config, qpactor.Handler{OnMessage: rig.Echo})
	for range 8 {
		require.NoError(t, busy.Send(nil))
	}
	inParallel(quiet, func(i int) {
		c, err := qpactor.Dial(testenv.Context(t), clients, address, config, qpactor.Handler{})
		if assert.NoError(t, err) {
			assert.NoError(t, c.Send(numbered(i)))
		}
	})
	seen := map[int]bool{}
	for range quiet {
		seen[testenv.Receive(t, handled)] = true
	}
	assert.Len(t, seen, quiet)
	before := busy.Stats().MessagesReceived
	testenv.Eventually(t, func() bool { return busy.Stats().MessagesReceived > before })
	assert.Empty(t, handled)
}

func TestStaleHandlesNeverReachAnotherPeer(t *testing.T) {
	rig.EachProtocol(t, requireStaleHandlesFail)
}

func requireStaleHandlesFail(t *testing.T, config qpactor.Config) {
	type identity struct{ number []byte }
	l := rig.NewLoop(t, loop.Config{})
	config.RecvDepth, config.RecvSize = 2, 64
	address := rig.Listen(t, l, config, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		own := qpactor.State[identity](c)
		assert.Nil(t, own.number, "a second message")
		own.number = append(own.number, m.Data...)
		rig.Echo(c, m)
	}})
	var stale sync.Map
	inParallel(testenv.Scale(5000, 100), func(i int) {
		messages, closed := make(chan int, 2), make(chan error, 1)
		c, err := qpactor.Dial(testenv.Context(t), l, address, config, qpactor.Handler{
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { messages <- numberOf(m.Data) },
			OnClose:   func(_ *qpactor.Conn, err error) { closed <- err },
		})
		if !assert.NoError(t, err) {
			return
		}
		for back := 1; back <= i; back *= 2 {
			if old, ok := stale.Load(i - back); ok {
				assert.ErrorIs(t, old.(*qpactor.Conn).Send(numbered(-1)), net.ErrClosed)
			}
		}
		assert.NoError(t, c.Send(numbered(i)))
		assert.Equal(t, i, testenv.Receive(t, messages))
		assert.NoError(t, c.Close())
		assert.NoError(t, testenv.Receive(t, closed))
		stale.Store(i, c)
	})
}

func TestAnInlineCallbackThatBlocksIsNamedAndCannotWait(t *testing.T) {
	core, logs := observer.New(zap.WarnLevel)
	l := rig.NewLoop(t, loop.Config{Inline: true, Logger: zap.New(core)})
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	waited, release := make(chan error, 1), make(chan struct{})
	defer close(release)
	require.NoError(t, c.Do(func() {
		waited <- c.Flush(context.Background())
		<-release
	}))
	require.ErrorContains(t, testenv.Receive(t, waited), "inline callback cannot wait")
	testenv.Eventually(t, func() bool {
		for _, entry := range logs.FilterMessageSnippet("blocking the reactor").All() {
			if entry.ContextMap()["actor"] == c.String() {
				return true
			}
		}
		return false
	})
}
