package loop_test

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// These tests have one request in flight at a time, so whoever is awake does the loop's work.

func roundTrip(t *testing.T, c *qpactor.Conn, replies *rig.Recorder, request string) {
	t.Helper()
	require.NoError(t, c.Send([]byte(request)))
	require.Equal(t, request, string(testenv.Receive(t, replies.Messages)))
}

func TestAHandlerThatBlocksAmidSteadyTrafficHoldsUpNeitherItsReplyNorOthers(t *testing.T) {
	rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		server, clients, replies := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
		release := make(chan struct{})
		defer close(release)
		address := rig.Listen(t, server, config, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			rig.Echo(c, m)
			if string(m.Data) == "block" {
				<-release
			}
		}})
		bystander := rig.Dial(t, clients, address, config, replies.Handler())
		var delays []time.Duration
		for range 5 {
			c := rig.Dial(t, clients, address, config, replies.Handler())
			for range testenv.Scale(50, 8) {
				roundTrip(t, c, replies, "steady")
			}
			began := time.Now()
			roundTrip(t, c, replies, "block")
			roundTrip(t, bystander, replies, "meanwhile")
			delays = append(delays, time.Since(began))
		}
		// The promise is 5 ms. A loaded machine can add far more to one round, so the worst is left out.
		slices.Sort(delays)
		assert.Less(t, delays[3], time.Duration(testenv.Scale(200, 1000))*time.Millisecond, "%v", delays)
	})
}

func TestAFlushEndsThoughTheSendsBeforeItAskedForNoCompletion(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		replies := rig.NewRecorder()
		c, _ := rig.Connect(t, l, config, replies.Handler(), qpactor.Handler{OnMessage: rig.Echo})
		// The eighth send in a row is signalled in any case.
		for _, sends := range []int{0, 1, 8, 9} {
			for range sends {
				roundTrip(t, c, replies, "small")
			}
			require.NoError(t, c.Flush(testenv.Context(t)))
			assert.Zero(t, c.Stats().InFlight)
		}
	})
}

func TestAPeerThatClosesAndVanishesAfterItsLastReplyHasEndedCleanly(t *testing.T) {
	server, clients, ends := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{
		OnMessage: rig.Echo,
		OnClose:   ends.Handler().OnClose,
	})
	frame := func(h wire.Header) []byte {
		b := make([]byte, wire.HeaderSize)
		h.Put(b)
		return b
	}
	hello := wire.Hello{Oldest: 1, Newest: 1, Features: wire.KnownFeatures, Window: 4, FrameSize: 1024, MaxMessage: 1024}
	for range testenv.Scale(20, 3) {
		var frames atomic.Int32
		c := rig.Dial(t, clients, address, qpactor.Config{Raw: true, PrivateData: hello.Encode()}, qpactor.Handler{
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
				if h, _ := wire.ParseHeader(m.Data); h.Kind == wire.Begin {
					frames.Add(1)
				}
			},
		})
		require.NoError(t, c.Send(frame(wire.Header{Kind: wire.Begin})))
		testenv.Eventually(t, func() bool { return frames.Load() == 1 })
		require.NoError(t, c.Send(frame(wire.Header{Kind: wire.Control, Value: uint32(wire.End | wire.Leave)})))
		require.NoError(t, c.Close())
		require.NoError(t, testenv.Receive(t, ends.Closed))
	}
}

// polledRoundTrip is roundTrip with a Poll before the wait.
func polledRoundTrip(t *testing.T, c *qpactor.Conn, replies *rig.Recorder, request string) {
	assert.NoError(t, c.Send([]byte(request)))
	c.Poll()
	assert.Equal(t, request, string(testenv.Receive(t, replies.Messages)))
}

func TestRequestsThatPollGetTheirOwnRepliesBesideOtherWork(t *testing.T) {
	rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		server, clients := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{Spin: time.Millisecond})
		address := rig.Listen(t, server, config, qpactor.Handler{OnMessage: rig.Echo})
		var callers sync.WaitGroup
		for caller := range 3 {
			callers.Go(func() {
				replies := rig.NewRecorder()
				c := rig.Dial(t, clients, address, config, replies.Handler())
				// The first caller goes on alone for longest, and so has the loop to itself.
				for i := range testenv.Scale(600, 30) >> caller {
					polledRoundTrip(t, c, replies, strings.Repeat(strconv.Itoa(caller), i%200))
				}
				assert.NoError(t, c.Close())
				assert.NoError(t, testenv.Receive(t, replies.Closed))
			})
		}
		callers.Wait()
	})
}
