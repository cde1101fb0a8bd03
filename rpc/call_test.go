package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestCallsOfAnySizeFromManyGoroutinesGetTheirOwnReplies(t *testing.T) {
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		testenv.CheckLeaks(t)
		group, server := rig.NewGroup(t, 2, config), newService(t, rpc.ServerConfig{MaxClientCalls: 4})
		server.HandleInline(opOther, echo)
		ln := must(server.ListenGroup(group, testenv.ListenAddr()))
		client := connect(t, rig.NewLoop(t, config), rpc.ClientConfig{}, ln.Addr().String())

		var callers sync.WaitGroup
		for caller := range testenv.Scale(16, 5) {
			callers.Go(func() {
				for i, size := range []int{0, 1, 88, 89, 512, 513, 8 << 10, 64 << 10, testenv.Scale(2<<20, 200<<10), 64} {
					body := testenv.Pattern(caller<<8|i, size)
					reply, err := client.Call(testenv.Context(t), []rpc.Method{opEcho, opOther}[caller%2], body)
					assert.NoError(t, err)
					assert.True(t, string(body) == string(reply), "%d bytes", size) //nolint:testifylint // A diff would be huge.
				}
			})
		}
		callers.Wait()
		assert.EqualValues(t, 1, client.Stats().Sessions)
		require.NoError(t, server.Shutdown(testenv.Context(t)))
		assert.Equal(t, rpc.ServerStats{Sessions: 1, Calls: client.Stats().Calls}, server.Stats())
	})
}

func TestABlockedHandlerHoldsUpNoOtherRequest(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	entered, proceed := make(chan bool), make(chan bool)
	server.Handle(opOther, func(ctx context.Context, call *rpc.Call) {
		close(entered)
		<-proceed
		echo(ctx, call)
	})
	slow := start(testenv.Context(t), t, client, rpc.Request{Method: opOther, Body: []byte("slow")})
	testenv.Receive(t, entered)
	requireEcho(t, client, 10)
	close(proceed)
	assert.Equal(t, outcome{reply: []byte("slow")}, testenv.Receive(t, slow))
}

func TestAHandlerAnswersLaterFromAnyGoroutineAndOnlyOnce(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	body := testenv.Pattern(1, 4096)
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Body: body, Meta: []byte("meta")})
	for range 40 {
		requireEcho(t, client, 4096)
	}
	assert.Equal(t, "meta", string(call.Meta))
	assert.Equal(t, testenv.ProviderName(), call.Peer().Provider)
	require.NoError(t, call.ctx.Err())
	require.NoError(t, call.Reply(call.Body))
	assert.Equal(t, outcome{reply: body}, testenv.Receive(t, result))
	assert.ErrorIs(t, call.Reply(nil), rpc.ErrAnswered)
	assert.ErrorIs(t, call.Fail(nil), rpc.ErrAnswered)
	assert.ErrorIs(t, call.ctx.Err(), context.Canceled)
}

func TestFailuresKeepTheirCodesAndSayWhetherTheyRan(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	_, unknown := client.Call(testenv.Context(t), 999, nil)
	assertFailed(t, unknown, code(rpc.CodeNoMethod), false)

	for given, want := range map[error]rpc.StatusError{
		fmt.Errorf("wrapped: %w", &rpc.StatusError{Code: 7, Message: "a\nb"}): {Code: 7, Message: "a\nb"},
		errors.New(strings.Repeat("x", 5000)):                                 {Code: rpc.CodeFailed, Message: strings.Repeat("x", 1024)},
		context.DeadlineExceeded:                                              {Code: rpc.CodeDeadline, Message: "context deadline exceeded"},
		// A handler that passes on another server's "not run" has itself run.
		unknown: {Code: rpc.CodeNoMethod, Message: "the server has no handler for method 999"},
	} {
		call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
		require.NoError(t, call.Fail(given))
		err := testenv.Receive(t, result).err
		assertFailed(t, err, code(want.Code), true)
		assert.NotContains(t, err.Error(), "\n")
		status, _ := errors.AsType[*rpc.StatusError](err)
		assert.Equal(t, &want, status)
	}
	assert.ErrorIs(t, code(rpc.CodeDeadline), context.DeadlineExceeded)
	assert.NotErrorIs(t, code(rpc.CodeDeadline), code(7))
}

func TestAPanicFailsOnlyItsRequest(t *testing.T) {
	core, logged := observer.New(zap.ErrorLevel)
	client, server, _ := pair(t, rpc.ServerConfig{Logger: zap.New(core)})
	bystander, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	for _, install := range []func(){
		func() { server.Handle(opOther, func(context.Context, *rpc.Call) { panic("secret") }) },
		func() { server.HandleInline(opOther, func(context.Context, *rpc.Call) { panic("secret") }) },
		func() { server.Handle(opOther, func(context.Context, *rpc.Call) { runtime.Goexit() }) },
	} {
		install()
		_, err := client.Call(testenv.Context(t), opOther, nil)
		assertFailed(t, err, code(rpc.CodePanic), true)
		assert.NotContains(t, err.Error(), "secret")
	}
	require.NoError(t, bystander.Reply(nil))
	assert.NoError(t, testenv.Receive(t, result).err)
	assert.EqualValues(t, 3, server.Stats().Panics)
	assert.Contains(t, logged.All()[0].ContextMap()["error"], "secret")
}

func panicWithoutALogger() {
	l, server := must(loop.New(loop.Config{})), must(rpc.NewServer(rpc.ServerConfig{}))
	server.Handle(opOther, func(context.Context, *rpc.Call) { panic("loud") })
	client := must(rpc.NewClient(l, rpc.ClientConfig{}, must(server.Listen(l, testenv.ListenAddr())).Addr().String()))
	_, _ = client.Call(context.Background(), opOther, nil)
	must(0, errors.Join(client.Close(), l.Close()))
}

func TestWithoutALoggerAPanicGoesToStandardError(t *testing.T) {
	child := testenv.Start(t, "panic without a logger")
	assert.Zero(t, child.Wait())
	assert.Contains(t, child.Output(), "panicked: loud")
}

func TestCancellingReachesTheHandlerAndLeavesTheConnectionAlive(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	withBulkConn(t, client)
	for _, size := range []int{0, 100 << 10} {
		ctx, cancel := context.WithCancelCause(testenv.Context(t))
		call, result := hold(ctx, t, client, server, rpc.Request{Body: make([]byte, size)})
		derived, stop := context.WithCancel(call.ctx)
		reason := errors.New("changed my mind")
		cancel(reason)
		err := testenv.Receive(t, result).err
		assertFailed(t, err, context.Canceled, true)
		assert.ErrorIs(t, err, reason)
		testenv.Receive(t, derived.Done())
		stop()

		assert.ErrorIs(t, call.Reply([]byte("late")), context.Canceled)
		testenv.Eventually(t, func() bool { return client.Stats().InFlight == 0 })
		requireEcho(t, client, 5)
	}
	assert.EqualValues(t, 1, client.Stats().Sessions)
	assert.EqualValues(t, 2, server.Stats().Canceled)
}

func TestADeadlineReachesTheHandler(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	requireEcho(t, client, 1)
	timeout := time.Duration(testenv.Scale(500, 1500)) * time.Millisecond
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	call, result := hold(ctx, t, client, server, rpc.Request{})
	ours, _ := ctx.Deadline()
	theirs, ok := call.ctx.Deadline()
	require.True(t, ok)
	assert.WithinRange(t, theirs, ours, time.Now().Add(timeout))

	assertFailed(t, testenv.Receive(t, result).err, context.DeadlineExceeded, true)
	testenv.Receive(t, call.ctx.Done())
	assert.Equal(t, context.DeadlineExceeded, call.ctx.Err())
	assert.ErrorIs(t, call.Reply(nil), context.DeadlineExceeded)

	_, err := client.Call(ctx, opEcho, nil)
	assertFailed(t, err, context.DeadlineExceeded, false)
}

func TestHooksSurroundEachCall(t *testing.T) {
	type user struct{}
	served, called := make(chan error, 1), make(chan error, 1)
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{Hook: func(ctx context.Context, call *rpc.Call) (context.Context, func(error)) {
		if string(call.Meta) != "alice" {
			assert.NoError(t, call.Fail(code(401)))
		}
		return context.WithValue(ctx, user{}, string(call.Meta)), func(err error) { served <- err }
	}})
	client := connect(t, l, rpc.ClientConfig{Hook: func(ctx context.Context, request *rpc.Request) func(error) {
		request.Meta = []byte(ctx.Value(user{}).(string))
		return func(err error) { called <- err }
	}}, server.address)

	_, err := client.Call(context.WithValue(testenv.Context(t), user{}, "mallory"), opHold, nil)
	assertFailed(t, err, code(401), false)
	assert.Same(t, err, testenv.Receive(t, called))
	assert.ErrorIs(t, testenv.Receive(t, served), code(401))
	assert.Empty(t, server.held)

	call, result := hold(context.WithValue(testenv.Context(t), user{}, "alice"), t, client, server, rpc.Request{})
	assert.Equal(t, "alice", call.ctx.Value(user{}))
	assert.Empty(t, served, "the hook finishes with the answer, and not with the handler")
	require.NoError(t, call.Reply(nil))
	assert.NoError(t, errors.Join(testenv.Receive(t, result).err, testenv.Receive(t, served), testenv.Receive(t, called)))
}

func TestWhatIsTooLargeFailsOnlyItsCall(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{Conn: qpactor.Config{MaxMessageSize: 4096}})
	for _, request := range []rpc.Request{
		{Body: make([]byte, 4096)}, {Meta: make([]byte, rpc.MaxMeta+1)}, {Offer: make([]qpactor.Buffer, rpc.MaxOffer+1)},
	} {
		_, err := client.Do(testenv.Context(t), request)
		assertFailed(t, err, qpactor.ErrTooLarge, false)
	}
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	assert.ErrorIs(t, call.Reply(make([]byte, 4096)), qpactor.ErrTooLarge)
	assertFailed(t, testenv.Receive(t, result).err, qpactor.ErrTooLarge, true)
	requireEcho(t, client, 4000)
	assert.EqualValues(t, 1, client.Stats().Sessions)
}

func TestAFailureIsCutToFitTheSmallestMessages(t *testing.T) {
	for _, limit := range []int{32, 128} {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, rpc.ClientConfig{Conn: qpactor.Config{MaxMessageSize: limit}}, server.address)
		call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
		assert.ErrorIs(t, call.Reply(make([]byte, 200)), qpactor.ErrTooLarge)
		assertFailed(t, testenv.Receive(t, result).err, qpactor.ErrTooLarge, true)

		call, result = hold(testenv.Context(t), t, client, server, rpc.Request{})
		require.NoError(t, call.Fail(&rpc.StatusError{Code: 7, Message: strings.Repeat("x", 200)}))
		assertFailed(t, testenv.Receive(t, result).err, code(7), true)
		_, err := client.Call(testenv.Context(t), 999, nil)
		assertFailed(t, err, code(rpc.CodeNoMethod), false)
	}
}

func TestALimitTooSmallForTheProtocolIsRefused(t *testing.T) {
	tiny := qpactor.Config{MaxMessageSize: 31}
	_, err := rpc.NewServer(rpc.ServerConfig{Conn: tiny})
	assert.ErrorAs(t, err, new(*verbs.LimitError))
	_, err = rpc.NewClient(rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{Conn: tiny}, testenv.ClosedAddr(t).String())
	assert.ErrorContains(t, err, "MaxMessageSize")
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	_, err := rpc.NewServer(rpc.ServerConfig{MaxCalls: -1})
	assert.ErrorContains(t, err, "ServerConfig.MaxCalls")
	_, err = rpc.NewServer(rpc.ServerConfig{Conn: qpactor.Config{Raw: true}})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = rpc.NewClient(l, rpc.ClientConfig{})
	assert.ErrorContains(t, err, "no address")
	_, err = rpc.NewClient(l, rpc.ClientConfig{}, "no-port")
	assert.ErrorContains(t, err, "missing port")

	// No later dial could do better, so even a call with no deadline ends.
	client := connect(t, l, rpc.ClientConfig{Conn: qpactor.Config{SendDepth: 1 << 30}}, serve(t, l, rpc.ServerConfig{}).address)
	_, err = client.Call(testenv.Context(t), opEcho, nil)
	assert.ErrorAs(t, err, new(*verbs.LimitError))
	assert.NotErrorIs(t, err, context.DeadlineExceeded)
}
