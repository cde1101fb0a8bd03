//go:build linux

package qpactor_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// These tests try large replies, which hold back their own connection while they wait for a turn.

func inNewMemory(_ *qpactor.Conn, size int, _ []byte) qpactor.Buffer {
	return qpactor.Bytes(make([]byte, size))
}

func TestLargeRepliesThatCrossAllArrive(t *testing.T) {
	const large = 200 * kib
	narrow := qpactor.Config{HighWater: 100 * kib, RecvSize: 32 * kib, RecvDepth: 2}
	// Ends that only reply to each other go on for as long as what is undelivered fits the window.
	wide := qpactor.Config{HighWater: 64 * kib, RecvSize: 32 * kib, RecvDepth: 16}
	for name, f := range map[string]struct {
		config qpactor.Config
		limit  int64
		place  func(*qpactor.Conn, int, []byte) qpactor.Buffer
		// Each end sends the requests, and answers each with so many replies of that size.
		requests, replies, size int
	}{
		"OnLargeMessage is held back":        {config: wide, place: inNewMemory, requests: 1, replies: 1, size: large},
		"and a request waits in front of it": {config: wide, place: inNewMemory, requests: 2, replies: 1, size: large},
		"and its message has all arrived":    {config: narrow, place: inNewMemory, requests: 1, replies: 3, size: 64 * kib},
		"the limit has no room to spare":     {config: wide, limit: large, requests: 3, replies: 1, size: large},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reply, arrived := testenv.Pattern(3, f.size), make(chan bool, 2*f.requests*f.replies)
			handler := qpactor.Handler{OnLargeMessage: f.place, OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				if len(m.Data) > 0 {
					arrived <- bytes.Equal(reply, m.Data)
					return
				}
				for range f.replies {
					assert.NoError(t, c.Send(reply))
				}
			}}
			limits := loop.Config{ReassemblyLimit: f.limit}
			near, far, accepted := rig.NewLoop(t, limits), rig.NewLoop(t, limits), make(chan *qpactor.Conn, 1)
			accepts := handler
			accepts.OnOpen = func(c *qpactor.Conn) { accepted <- c }
			a := rig.Dial(t, near, rig.Listen(t, far, f.config, accepts), f.config, handler)
			b := testenv.Receive(t, accepted)
			a.Pause()
			b.Pause()
			for range f.requests {
				require.NoError(t, a.Send(nil))
				require.NoError(t, b.Send(nil))
			}
			testenv.Eventually(t, func() bool { return int(near.Stats().MessagesReceived+far.Stats().MessagesReceived) == 2*f.requests })
			a.Resume()
			b.Resume()
			for range cap(arrived) {
				require.True(t, testenv.Receive(t, arrived))
			}
		})
	}
}

// Were the limit given to requests that cannot be delivered, each reply would wait for seconds.
func TestRequestsThatAreHeldBackLeaveTurnsForTheReplies(t *testing.T) {
	const size, clients = 128 * kib, 6
	rounds, request := testenv.Scale(40, 10), testenv.Pattern(4, size)
	config := qpactor.Config{HighWater: 64 * kib}
	l := rig.NewLoop(t, loop.Config{ReassemblyLimit: 2 * size})
	address, echoed := rig.Listen(t, l, config, qpactor.Handler{OnMessage: rig.Echo}), make(chan bool, clients*rounds)
	ctx := testenv.Context(t)
	inParallel(clients, func(int) {
		c := rig.Dial(t, l, address, config, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			echoed <- bytes.Equal(request, m.Data)
		}})
		for range rounds {
			if !assert.NoError(t, c.SendContext(ctx, request)) {
				return
			}
		}
	})
	require.NoError(t, ctx.Err())
	for range clients * rounds {
		require.True(t, testenv.Receive(t, echoed))
	}
}

func TestLargeMessagesAllArriveWhateverTheSettings(t *testing.T) {
	for seed := range uint64(testenv.Scale(20, 3)) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { echoUnderRandomSettings(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// randomEnd returns the settings of one end of a connection.
func randomEnd(r *rand.Rand, onMessage func(*qpactor.Conn, qpactor.Message)) (qpactor.Config, qpactor.Handler) {
	declines := func(*qpactor.Conn, int, []byte) qpactor.Buffer { return qpactor.Buffer{} }
	config := qpactor.Config{
		RecvSize: oneOf(r, 0, kib, 16*kib, 100*kib), RecvDepth: oneOf(r, 0, 1, 2, 5), SendDepth: oneOf(r, 0, 4),
		HighWater: oneOf(r, 0, 1, 100*kib), PeerTimeout: oneOf[time.Duration](r, 0, -1), StallTimeout: oneOf[time.Duration](r, 0, -1),
	}
	return config, qpactor.Handler{OnMessage: onMessage, OnLargeMessage: oneOf(r, nil, nil, declines, inNewMemory)}
}

// echoUnderRandomSettings has clients send to an echo server, end their sending at once, and await every echo.
func echoUnderRandomSettings(t *testing.T, r *rand.Rand) {
	const clients, messages = 3, 6
	limits := loop.Config{ReassemblyLimit: oneOf[int64](r, 1, 300*kib, 2*mib, 0), Inline: oneOf(r, false, true)}
	near := rig.NewLoop(t, limits)
	far := oneOf(r, near, rig.NewLoop(t, limits))
	config, handler := randomEnd(r, rig.Echo)
	address, source, ctx := rig.Listen(t, far, config, handler), testenv.Pattern(5, 300*kib), testenv.Context(t)

	var running sync.WaitGroup
	defer running.Wait()
	sent, got := make([][][]byte, clients), make([]*rig.Recorder, clients)
	for i := range clients {
		for offset := range messages {
			sent[i] = append(sent[i], source[offset:][:oneOf(r, 1, 64*kib, 64*kib+1, 100*kib+1, 256*kib, 256*kib+1)])
		}
		got[i] = rig.NewRecorder()
		config, handler := randomEnd(r, got[i].Handler().OnMessage)
		handler.OnClose = got[i].Handler().OnClose
		c, pauseAt := rig.Dial(t, near, address, config, handler), r.IntN(2*messages)
		running.Go(func() {
			for n, message := range sent[i] {
				if n == pauseAt {
					c.Pause()
					time.AfterFunc(5*time.Millisecond, c.Resume)
				}
				assert.NoError(t, c.SendContext(ctx, message))
			}
			assert.NoError(t, c.CloseWrite())
		})
	}
	for i := range clients {
		require.NoError(t, testenv.Receive(t, got[i].Closed))
		require.Len(t, got[i].Messages, messages)
		for _, message := range sent[i] {
			require.True(t, bytes.Equal(message, <-got[i].Messages))
		}
	}
	testenv.Eventually(t, func() bool { return near.Stats().ReassemblyBytes+far.Stats().ReassemblyBytes == 0 })
}
