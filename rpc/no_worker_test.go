package rpc_test

import (
	"context"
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

// loopWithNoFreeWorker returns a loop whose only worker waits until the test ends.
func loopWithNoFreeWorker(t *testing.T) *loop.Loop {
	l := rig.NewLoop(t, loop.Config{Workers: 1})
	taken, over := make(chan struct{}), make(chan struct{})
	t.Cleanup(func() { close(over) })
	require.NoError(t, l.Do(func() {
		close(taken)
		<-over
	}))
	testenv.Receive(t, taken)
	return l
}

func TestMoreCallbacksThanWorkersCallThroughTheirOwnLoop(t *testing.T) {
	const workers, callers = 2, 5
	gateway, others := rig.NewLoop(t, loop.Config{Workers: workers}), rig.NewLoop(t, loop.Config{})
	backend := serve(t, others, rpc.ServerConfig{})
	client, ctx := connect(t, gateway, rpc.ClientConfig{}, backend.address), testenv.Context(t)
	requireEcho(t, client, 1)
	results := make(chan error, callers)
	front := must(qpactor.Listen(gateway, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			_, err := client.Call(ctx, opHold, m.Data)
			results <- err
		},
	}))
	for range callers {
		c := must(qpactor.Dial(ctx, others, front.Addr().String(), qpactor.Config{}, qpactor.Handler{}))
		require.NoError(t, c.Send([]byte("hello")))
	}
	testenv.Eventually(t, func() bool { return len(backend.held) == workers })
	for range callers {
		require.NoError(t, testenv.Receive(t, backend.held).Reply(nil))
		require.NoError(t, testenv.Receive(t, results))
	}
}

func TestCallsOfEveryKindNeedNoWorkerAtEitherEnd(t *testing.T) {
	l := loopWithNoFreeWorker(t)
	server := serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	for range 50 {
		requireEcho(t, client, 64)
	}
	withBulkConn(t, client)

	server.HandleInline(opOther, func(_ context.Context, call *rpc.Call) {
		if assert.NoError(t, call.WriteOffer(0, qpactor.Bytes([]byte("given")))) {
			_ = call.Reply(nil)
		}
	})
	mem := make([]byte, 5)
	request, returned := lend(qpactor.Bytes(mem))
	request.Method = opOther
	must(client.Do(testenv.Context(t), request))
	testenv.Receive(t, returned)
	assert.Equal(t, "given", string(mem))
}

func TestGivingUpNeedsNoWorkerAtEitherEnd(t *testing.T) {
	l := loopWithNoFreeWorker(t)
	server := serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, server.address)

	ctx, cancel := context.WithCancel(t.Context())
	request, returned := lend(qpactor.Bytes(make([]byte, 8)))
	call, result := hold(ctx, t, client, server, request)
	cancel()
	assertFailed(t, testenv.Receive(t, result).err, context.Canceled, true)
	testenv.Receive(t, call.ctx.Done())
	testenv.Receive(t, returned)

	ctx, cancel = context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err := client.Call(ctx, opHold, nil)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	testenv.Eventually(t, func() bool { return client.Stats().InFlight == 0 })
}

func TestShuttingDownAndRediallingNeedNoWorker(t *testing.T) {
	l := loopWithNoFreeWorker(t)
	first, second := serve(t, l, rpc.ServerConfig{}), serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, first.address, second.address)
	requireEcho(t, client, 1)
	require.NoError(t, first.Shutdown(testenv.Context(t)))
	requireEcho(t, client, 1)
	assert.EqualValues(t, 1, second.Stats().Calls)
	require.NoError(t, client.Close())
	require.NoError(t, second.Shutdown(testenv.Context(t)))
}
