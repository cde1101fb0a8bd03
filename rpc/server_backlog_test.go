package rpc_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const (
	backlogLimit = 128 << 10
	largeReply   = 128 << 10
)

func TestAClientThatTakesItsRepliesGetsThemAllInBoundedMemory(t *testing.T) {
	for _, name := range []string{"from the handlers", "from one goroutine"} {
		t.Run(name, func(t *testing.T) {
			client, server, _ := pair(t, rpc.ServerConfig{MaxClientBytes: backlogLimit, Conn: qpactor.Config{HighWater: largeReply}})
			calls, value := testenv.Scale(200, 24), testenv.Pattern(1, largeReply)
			reply := func(call *rpc.Call) {
				assert.NoError(t, call.Reply(value))
				assert.LessOrEqual(t, server.Stats().ReplyBytes, int64(4*backlogLimit))
			}
			// None answers before all have started, so the server cannot keep up by refusing some.
			var started sync.WaitGroup
			started.Add(calls)
			server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
				started.Done()
				started.Wait()
				reply(call)
			})
			method := opOther
			if name == "from one goroutine" {
				method = opHold
			}
			var results []<-chan outcome
			for range calls {
				results = append(results, start(testenv.Context(t), t, client, rpc.Request{Method: method}))
			}
			if method == opHold {
				testenv.Eventually(t, func() bool { return len(server.held) == calls })
				for range calls {
					reply((<-server.held).Call)
				}
			}
			for _, result := range results {
				got := testenv.Receive(t, result)
				require.NoError(t, got.err)
				require.Len(t, got.reply, len(value))
			}
		})
	}
}

// fallBehind has a client that takes no replies ask for more than its backlog holds. It returns what comes of each Reply.
func fallBehind(t *testing.T, l *loop.Loop, server *service, calls int) (*qpactor.Conn, <-chan error) {
	var started sync.WaitGroup
	started.Add(calls)
	replied := make(chan error, calls)
	server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
		started.Done()
		started.Wait()
		replied <- call.Reply(make([]byte, largeReply))
	})
	deaf, _ := byHand(t, l, server, "deaf")
	deaf.Pause()
	for id := range calls {
		require.NoError(t, deaf.Send(message(1, opOther, uint32(1+id), 0)))
	}
	testenv.Eventually(t, func() bool { return server.Stats().ReplyBytes > 3*backlogLimit })
	return deaf, replied
}

func TestAReplyThatWaitsForItsClientEndsWithItsCall(t *testing.T) {
	const calls = 24
	healthy, server, l := pair(t, rpc.ServerConfig{MaxClientBytes: backlogLimit, Conn: qpactor.Config{HighWater: largeReply, StallTimeout: -1}})
	deaf, replied := fallBehind(t, l, server, calls)
	requireEcho(t, healthy, 100<<10)
	for id := range uint32(calls) {
		require.NoError(t, deaf.Send(message(2, 0, 1+id, 0)))
	}
	cancelled := 0
	for range calls {
		if err := testenv.Receive(t, replied); err != nil {
			assert.ErrorIs(t, err, context.Canceled)
			cancelled++
		}
	}
	assert.Positive(t, cancelled)
	deaf.Abort(nil)
}

func TestAReplyIsDroppedOnlyOnceItsClientHasStalled(t *testing.T) {
	const calls = 24
	stall := 2 * brief()
	_, server, l := pair(t, rpc.ServerConfig{MaxClientBytes: backlogLimit, Conn: qpactor.Config{HighWater: largeReply, StallTimeout: stall}})
	began := time.Now()
	deaf, replied := fallBehind(t, l, server, calls)
	dropped := 0
	for range calls {
		if err := testenv.Receive(t, replied); err != nil {
			assert.ErrorIs(t, err, code(rpc.CodeBacklog))
			assert.GreaterOrEqual(t, time.Since(began), stall)
			dropped++
		}
	}
	assert.Positive(t, dropped)
	deaf.Abort(nil)
}

func TestAnInlineCallbackDoesNotWaitForABacklog(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{Inline: true})
	server := serve(t, l, rpc.ServerConfig{MaxClientBytes: backlogLimit, Conn: qpactor.Config{HighWater: largeReply, StallTimeout: -1}})
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	var calls []held
	for range 8 {
		call, _ := hold(testenv.Context(t), t, client, server, rpc.Request{})
		calls = append(calls, call)
	}
	var dropped atomic.Int32
	require.NoError(t, inCallback(t, l, func() error {
		for _, call := range calls {
			if err := call.Reply(make([]byte, largeReply)); err != nil {
				assert.ErrorContains(t, err, "inline callback")
				dropped.Add(1)
			}
		}
		return nil
	}))
	assert.Positive(t, dropped.Load())
}
