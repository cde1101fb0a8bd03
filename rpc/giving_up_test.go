package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// brief is a timeout within which a request reaches its handler, unless the machine is very busy.
func brief() time.Duration { return time.Duration(testenv.Scale(100, 500)) * time.Millisecond }

func TestTheLibraryAnswersForAHandlerThatHasReturnedOnceItsContextEnds(t *testing.T) {
	for name, handler := range map[string]rpc.Handler{
		"returns at once":  func(context.Context, *rpc.Call) {},
		"returns with ctx": func(ctx context.Context, _ *rpc.Call) { <-ctx.Done() },
	} {
		t.Run(name, func(t *testing.T) {
			client, server, l := pair(t, rpc.ServerConfig{MaxCalls: 1})
			server.Handle(opOther, handler)
			request := rpc.Request{Method: opOther, Body: make([]byte, 8<<10)}
			awaitInFlight := func(calls int) { testenv.Eventually(t, func() bool { return server.Stats().InFlight == calls }) }

			ctx, cancel := context.WithCancel(t.Context())
			start(ctx, t, client, request)
			awaitInFlight(1)
			cancel()
			awaitInFlight(0)

			// This client sends no cancel.
			conn, seen := byHand(t, l, server, "silent")
			require.NoError(t, conn.Send(timed(opOther, 1, brief())))
			assert.Equal(t, message(4, rpc.Method(rpc.CodeDeadline), 1, 0), testenv.Receive(t, seen.Messages)[:8])

			start(t.Context(), t, client, request)
			awaitInFlight(1)
			require.NoError(t, client.Close())
			assert.NoError(t, server.Shutdown(testenv.Context(t)))
			assert.Zero(t, server.Stats().InFlight)
		})
	}
}

func TestTheContextThatAHookGivesEndsAnUnansweredCallToo(t *testing.T) {
	stops, finished := make(chan context.CancelFunc, 1), make(chan error, 1)
	client, server, _ := pair(t, rpc.ServerConfig{Hook: func(ctx context.Context, _ *rpc.Call) (context.Context, func(error)) {
		ctx, stop := context.WithCancel(ctx)
		stops <- stop
		return ctx, func(err error) { finished <- err }
	}})
	call, result := hold(t.Context(), t, client, server, rpc.Request{})
	testenv.Receive(t, stops)()
	assertFailed(t, testenv.Receive(t, result).err, code(rpc.CodeCanceled), true)
	assert.ErrorIs(t, testenv.Receive(t, finished), context.Canceled)
	assert.ErrorIs(t, call.Reply(nil), context.Canceled)
}

func TestAnAnswerAfterTheLibrarysGetsAnErrorAndStillHasItsBody(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	for _, size := range []int{10, 8 << 10, 200 << 10} {
		ctx, cancel := context.WithCancel(t.Context())
		body := testenv.Pattern(-1, size)
		request, returned := lend(qpactor.Bytes(make([]byte, 8)))
		request.Body = body
		call, _ := hold(ctx, t, client, server, request)
		cancel()
		testenv.Receive(t, returned)
		runtime.GC()
		for range 4 {
			requireEcho(t, client, size)
		}
		assert.True(t, bytes.Equal(body, call.Body))
		assert.ErrorIs(t, call.WriteOffer(0, qpactor.Bytes(body[:8])), context.Canceled)
		assert.ErrorIs(t, call.Reply(call.Body), context.Canceled)
		assert.ErrorIs(t, call.Reply(nil), rpc.ErrAnswered)
	}
}

func TestALargeRequestThatIsNeverAnsweredIsReleased(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	ctx, cancel := context.WithCancel(t.Context())
	call, _ := hold(ctx, t, client, server, rpc.Request{Body: make([]byte, 200<<10)})
	kept, forgotten := rpc.BufferOf(call.Call), weak.Make(call.Call)
	cancel()
	testenv.Eventually(t, func() bool {
		runtime.GC()
		return forgotten.Value() == nil && kept.Bytes() == nil
	})
}

// timed is a request with a timeout, as a client sends it that does not tell the time.
func timed(method rpc.Method, id uint32, timeout time.Duration) []byte {
	request := message(1, method, id, 0)
	request[1] = 1
	return binary.BigEndian.AppendUint64(request, uint64(timeout))
}

// block keeps the server from seeing the client's further requests, as a pause of its process would.
func block(t *testing.T, client *rpc.Client, server *service) (unblock func()) {
	entered, proceed := make(chan bool), make(chan bool)
	server.HandleInline(opOther, func(ctx context.Context, call *rpc.Call) {
		close(entered)
		<-proceed
		echo(ctx, call)
	})
	start(t.Context(), t, client, rpc.Request{Method: opOther})
	testenv.Receive(t, entered)
	return func() { close(proceed) }
}

func TestARequestThatHasExpiredOnItsWayIsNotStarted(t *testing.T) {
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client := connect(t, rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{}, server.address)
	began := time.Now()
	unblock := block(t, client, server)
	// The server knows the client's clock no better than the dial was quick.
	doubt := time.Since(began) + brief()
	ctx, cancel := context.WithTimeout(t.Context(), brief())
	defer cancel()
	var calling sync.WaitGroup
	var sent atomic.Uint64
	for range 20 {
		calling.Go(func() {
			_, err := client.Call(ctx, opHold, nil)
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			if rpc.MayHaveRun(err) {
				sent.Add(1)
			}
		})
	}
	calling.Wait()
	time.Sleep(doubt)
	unblock()
	requireEcho(t, client, 1)
	assert.EqualValues(t, 2, server.Stats().Calls)
	assert.Equal(t, sent.Load(), server.Stats().Expired)
	assert.Zero(t, client.Stats().InFlight)
}

func TestTheTimeThatARequestWaitsOnItsWayComesOffItsTimeout(t *testing.T) {
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client := connect(t, rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{}, server.address)
	requireEcho(t, client, 1)
	began := time.Now()
	requireEcho(t, client, 1)
	roundTrip := time.Since(began)

	unblock := block(t, client, server)
	ctx := testenv.Context(t)
	start(ctx, t, client, rpc.Request{Method: opHold})
	time.Sleep(roundTrip + brief())
	unblock()
	ours, _ := ctx.Deadline()
	theirs, _ := testenv.Receive(t, server.held).ctx.Deadline()
	assert.WithinRange(t, theirs, ours, ours.Add(roundTrip+time.Since(began)/1000))
}

func TestACallIsCancelledAfterItsDeadlineIfTheServerHasNotAnswered(t *testing.T) {
	l, ids := rig.NewLoop(t, loop.Config{}), make(chan uint32, 2)
	client := connect(t, l, rpc.ClientConfig{}, fakeServer(t, l, func(_ *qpactor.Conn, id uint32) { ids <- id }))
	testenv.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), brief())
		defer cancel()
		_, err := client.Call(ctx, opEcho, nil)
		return rpc.MayHaveRun(err)
	})
	requested := testenv.Receive(t, ids)
	assert.Equal(t, requested, testenv.Receive(t, ids), "the id of the cancel")
}

func TestCallsGoOnAfterTheClientsClockHasStoodStill(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	requireEcho(t, client, 1)
	rpc.AgeSession(client, 2*time.Hour)
	requireEcho(t, client, 1)
	rpc.AgeSession(client, -time.Hour)
	requireEcho(t, client, 1)
	requireEcho(t, client, 1)
	assert.EqualValues(t, 1, server.Stats().Expired)
	assert.EqualValues(t, 4, server.Stats().Calls)
}
