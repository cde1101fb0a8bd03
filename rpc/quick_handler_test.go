package rpc_test

import (
	"context"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// quickUntilAsked has opOther echo empty requests until it counts as quick. Requests with a body go to handler.
func quickUntilAsked(t *testing.T, client *rpc.Client, server *service, handler rpc.Handler) {
	server.Handle(opOther, func(ctx context.Context, call *rpc.Call) {
		if len(call.Body) == 0 {
			echo(ctx, call)
		} else {
			handler(ctx, call)
		}
	})
	for range 30 {
		must(client.Call(testenv.Context(t), opOther, nil))
	}
}

var unusual = rpc.Request{Method: opOther, Body: []byte("unusual")}

func TestHandlersThatHaveBeenQuickCanStillWaitForEachOther(t *testing.T) {
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		const calls = 20
		l := rig.NewLoop(t, config)
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, rpc.ClientConfig{}, server.address)
		var all sync.WaitGroup
		all.Add(calls)
		quickUntilAsked(t, client, server, func(ctx context.Context, call *rpc.Call) {
			all.Done()
			all.Wait()
			assert.NoError(t, l.MayWait())
			echo(ctx, call)
		})
		var results []<-chan outcome
		for range calls {
			results = append(results, start(testenv.Context(t), t, client, unusual))
		}
		for _, result := range results {
			assert.NoError(t, testenv.Receive(t, result).err)
		}
	})
}

func TestAHandlerThatHasBeenQuickAndCrashesFailsOnlyItsCall(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{Logger: zap.NewNop()})
	for _, crash := range []func(){runtime.Goexit, func() { panic("on purpose") }} {
		quickUntilAsked(t, client, server, func(context.Context, *rpc.Call) { crash() })
		_, err := client.Do(testenv.Context(t), unusual)
		assertFailed(t, err, code(rpc.CodePanic), true)
	}
	requireEcho(t, client, 1)
	assert.EqualValues(t, 1, client.Stats().Sessions)
}

func TestAStuckHandlerHasHadItsReplyLeaveAndDoesNotHoldUpItsLoopsEnd(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	client := connect(t, rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{}, server.address)
	quickUntilAsked(t, client, server, func(ctx context.Context, call *rpc.Call) {
		echo(ctx, call)
		<-t.Context().Done()
	})
	must(client.Do(testenv.Context(t), unusual))
	require.NoError(t, server.Close())
	assert.NoError(t, l.Close())
}

func TestAQuickHandlerThatMovesItsOfferHoldsUpNoOtherCall(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	other := connect(t, rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{}, server.address)
	given := testenv.Pattern(1, 4096)
	blocked, resume := make(chan bool), make(chan bool)
	server.Handle(opOther, func(ctx context.Context, call *rpc.Call) {
		assert.NoError(t, call.WriteOffer(0, qpactor.Bytes(given)))
		if len(call.Body) > 0 {
			// The handler may have kept the turn through its wait, and now blocks without warning.
			blocked <- true
			<-resume
		}
		echo(ctx, call)
	})
	mem := make([]byte, len(given))
	request := rpc.Request{Method: opOther, Offer: []qpactor.Buffer{qpactor.Bytes(mem)}}
	for range testenv.Scale(300, 30) {
		clear(mem)
		must(other.Do(testenv.Context(t), request))
		require.Equal(t, given, mem)
	}
	request.Body = unusual.Body
	result := start(testenv.Context(t), t, other, request)
	testenv.Receive(t, blocked)
	requireEcho(t, client, 1)
	close(resume)
	assert.NoError(t, testenv.Receive(t, result).err)
}
