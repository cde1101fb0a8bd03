package rpc_test

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

type traceKey struct{}

func TestUnansweredCallsExpireUnderAHookThatAddsAValue(t *testing.T) {
	_, server, l := pair(t, rpc.ServerConfig{Hook: func(ctx context.Context, _ *rpc.Call) (context.Context, func(error)) {
		return context.WithValue(ctx, traceKey{}, 1), nil
	}})
	// There are many, since either of two timers can be the first to see a deadline.
	const calls = 100
	conn, seen := byHand(t, l, server, "silent")
	for id := range uint32(calls) {
		require.NoError(t, conn.Send(timed(opHold, id+1, 20*time.Millisecond)))
	}
	for range calls {
		testenv.Receive(t, seen.Messages)
	}
	assert.Zero(t, server.Stats().InFlight)
}

func TestAPanicInAHooksFinishLeavesTheBodyToALateAnswer(t *testing.T) {
	const size = 8 << 10
	client, server, _ := pair(t, rpc.ServerConfig{Logger: zap.NewNop(), Hook: func(ctx context.Context, _ *rpc.Call) (context.Context, func(error)) {
		return ctx, func(error) { panic("in finish") }
	}})
	ctx, cancel := context.WithCancel(t.Context())
	body := testenv.Pattern(-1, size)
	call, _ := hold(ctx, t, client, server, rpc.Request{Body: body})
	cancel()
	testenv.Eventually(t, func() bool { return server.Stats().Panics == 1 })
	for range 4 {
		requireEcho(t, client, size)
	}
	assert.True(t, bytes.Equal(body, call.Body))
	assert.ErrorIs(t, call.Reply(nil), context.Canceled)
}

func TestAHookMayReplaceOnePartOfTheOfferInPlace(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{Hook: func(_ context.Context, request *rpc.Request) func(error) {
		request.Offer[1] = qpactor.Bytes([]byte("public"))
		return nil
	}}, server.address)
	offer := []qpactor.Buffer{qpactor.Bytes([]byte("the ")), qpactor.Bytes([]byte("secret"))}
	call, _ := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: offer})
	got := make([]byte, call.Offered())
	require.NoError(t, call.ReadOffer(0, qpactor.Bytes(got)))
	assert.Equal(t, "the public", string(got))
}

func TestAPanicInAClientHookLetsGoOfTheOffer(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	config := rpc.ClientConfig{Hook: func(context.Context, *rpc.Request) func(error) { panic("in the hook") }}
	client := connect(t, l, config, serve(t, l, rpc.ServerConfig{}).address)
	region := rig.Expose(t, rig.MemoryOn(t, l), 64, qpactor.AllowRead)
	assert.Panics(t, func() {
		_, _ = client.Do(testenv.Context(t), rpc.Request{Offer: []qpactor.Buffer{region.Buffer(0, 64)}})
	})
	require.NoError(t, region.Close())
	testenv.Receive(t, region.Done())
}
