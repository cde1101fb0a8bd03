package rpc_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// whyUnconnected returns the error of a call that gives up after a dial has failed.
func whyUnconnected(t *testing.T, client *rpc.Client) error {
	ctx, cancel := context.WithCancel(t.Context())
	result := start(ctx, t, client, rpc.Request{Method: opEcho})
	testenv.Eventually(t, func() bool { return client.Stats().FailedDials > 1 && client.Stats().Waiting == 1 })
	cancel()
	err := testenv.Receive(t, result).err
	assertFailed(t, err, context.Canceled, false)
	return err
}

func TestCallsWaitForAServerThatRestarts(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	withBulkConn(t, client)
	call, lost := hold(testenv.Context(t), t, client, server, rpc.Request{})
	require.NoError(t, server.Close())
	assertFailed(t, testenv.Receive(t, lost).err, qpactor.ErrReset, true)
	testenv.Receive(t, call.ctx.Done())
	assert.ErrorIs(t, call.Reply(nil), rpc.ErrClosed)

	assert.ErrorIs(t, whyUnconnected(t, client), cmevents.ErrNoListener)
	_, connected := client.Peer()
	assert.False(t, connected)

	result := start(testenv.Context(t), t, client, rpc.Request{Method: opEcho, Body: []byte("patient")})
	restarted := serveAt(t, l, rpc.ServerConfig{}, server.address)
	assert.Equal(t, outcome{reply: []byte("patient")}, testenv.Receive(t, result))
	assert.EqualValues(t, 1, restarted.Stats().Calls, "the lost call must not be sent again")
}

func TestDialsBackOff(t *testing.T) {
	start := time.Now()
	client := connect(t, rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{}, testenv.ClosedAddr(t).String())
	testenv.Eventually(t, func() bool { return client.Stats().FailedDials >= 6 })
	assert.GreaterOrEqual(t, time.Since(start), (10+20+40+80+160)/2*time.Millisecond)
}

func TestAClientGoesPastAddressesThatAreClosedSilentOrWrong(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server, stranger := serve(t, l, rpc.ServerConfig{}), rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	config := rpc.ClientConfig{Conn: qpactor.Config{HandshakeTimeout: time.Duration(testenv.Scale(300, 2000)) * time.Millisecond}}
	client := connect(t, l, config, testenv.ClosedAddr(t).String(), testenv.SilentAddr(t).String(), stranger, server.address)
	requireEcho(t, client, 1)
	peer, _ := client.Peer()
	assert.Equal(t, server.address, peer.Addr.String())
	assert.ErrorContains(t, whyUnconnected(t, connect(t, l, rpc.ClientConfig{}, stranger)), "does not speak package rpc's protocol")
}

func TestShutdownFinishesWhatItHasAndSendsClientsElsewhere(t *testing.T) {
	testenv.CheckLeaks(t)
	l := rig.NewLoop(t, loop.Config{})
	first, second := serve(t, l, rpc.ServerConfig{}), serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, first.address, second.address)
	withBulkConn(t, client)
	call, result := hold(testenv.Context(t), t, client, first, rpc.Request{})

	stopped := make(chan error, 1)
	go func() { stopped <- first.Shutdown(testenv.Context(t)) }()
	for second.Stats().Calls == 0 {
		requireEcho(t, client, 1)
	}
	assert.Empty(t, stopped)
	require.NoError(t, call.ctx.Err())
	reply := testenv.Pattern(1, 1<<20)
	require.NoError(t, call.Reply(reply))
	assert.Equal(t, outcome{reply: reply}, testenv.Receive(t, result))
	assert.NoError(t, testenv.Receive(t, stopped))
	assert.Zero(t, client.Stats().Failed)

	_, err := first.Listen(l, testenv.ListenAddr())
	assert.ErrorIs(t, err, rpc.ErrClosed)
}

func TestAShutdownsDeadlineAbortsWhatIsLeft(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, server.Shutdown(ctx), context.DeadlineExceeded)
	assert.ErrorIs(t, context.Cause(call.ctx), rpc.ErrClosed)
	assertFailed(t, testenv.Receive(t, result).err, qpactor.ErrReset, true)
	assert.Error(t, call.Reply(nil))
	assert.NoError(t, server.Shutdown(testenv.Context(t)))
}

func TestOnlyAGoodbyeShowsThatAnUnansweredRequestNeverStarted(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	polite := fakeServer(t, l, func(c *qpactor.Conn, _ uint32) {
		assert.NoError(t, errors.Join(c.Send(message(7, 0, 0, 0)), c.Close()))
	})
	client := connect(t, l, rpc.ClientConfig{}, polite, server.address)
	requireEcho(t, client, 1)
	assert.EqualValues(t, 1, client.Stats().Resent)

	curt := fakeServer(t, l, func(c *qpactor.Conn, _ uint32) { assert.NoError(t, c.Close()) })
	_, err := connect(t, l, rpc.ClientConfig{}, curt, server.address).Call(testenv.Context(t), opEcho, nil)
	assert.Error(t, err)
	assert.True(t, rpc.MayHaveRun(err))
	assert.EqualValues(t, 1, server.Stats().Calls)
}

func TestClosingAClientEndsItsCalls(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server, _ := pair(t, rpc.ServerConfig{MaxClientCalls: 1})
	call, sent := hold(t.Context(), t, client, server, rpc.Request{})
	waiting := start(t.Context(), t, client, rpc.Request{})
	awaitWaiting(t, client, 1)
	require.NoError(t, client.Close())
	assertFailed(t, testenv.Receive(t, sent).err, rpc.ErrClosed, true)
	assertFailed(t, testenv.Receive(t, waiting).err, rpc.ErrClosed, false)
	_, err := client.Call(t.Context(), opEcho, nil)
	assertFailed(t, err, rpc.ErrClosed, false)
	testenv.Receive(t, call.ctx.Done())
	assert.Error(t, call.Reply(nil))
}

func TestAClientWhoseLoopHasEndedFailsItsCalls(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	client := connect(t, l, rpc.ClientConfig{}, serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{}).address)
	requireEcho(t, client, 1)
	require.NoError(t, l.Close())
	_, err := client.Call(testenv.Context(t), opEcho, nil)
	assertFailed(t, err, loop.ErrClosed, false)
}

// withFallback returns a loop whose device can be made to fail, and one on the embedded provider.
func withFallback(t *testing.T) (stack *faulty.Provider, main, fallback *loop.Loop) {
	stack, name := rig.Faulty(t, faulty.Config{})
	return stack, rig.NewLoop(t, loop.Config{Provider: name}), rig.NewLoop(t, loop.Config{Provider: verbs.Soft})
}

func TestAClientFallsBackWhenItsDeviceGoes(t *testing.T) {
	stack, l, fallback := withFallback(t)
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{Fallback: fallback})
	client := connect(t, l, rpc.ClientConfig{Fallback: fallback, FallbackDelay: time.Hour}, server.address)
	requireEcho(t, client, 1)
	peer, _ := client.Peer()
	assert.False(t, peer.Fallback)

	stack.RemoveDevices()
	testenv.Eventually(t, func() bool { return client.Stats().Fallbacks == 1 })
	withBulkConn(t, client)
	peer, _ = client.Peer()
	assert.Equal(t, rpc.Peer{Addr: peer.Addr, Provider: verbs.Soft, Fallback: true}, peer)

	// An iWARP listener takes the embedded provider's clients itself.
	call, _ := hold(testenv.Context(t), t, client, server, rpc.Request{})
	assert.Equal(t, testenv.Device(t).Info().Transport != verbs.TransportIWARP, call.Peer().Fallback)
	assert.Equal(t, call.Peer().Fallback, server.Stats().Fallbacks == 1)
	assert.NoError(t, call.Reply(nil))
}

func TestAClientReturnsToRDMAWithItsDevice(t *testing.T) {
	stack, l, fallback := withFallback(t)
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{Fallback: fallback})
	client := connect(t, l, rpc.ClientConfig{Fallback: fallback, FallbackDelay: time.Hour}, server.address)
	isOn := func(fallback bool) func() bool {
		return func() bool {
			peer, connected := client.Peer()
			return connected && peer.Fallback == fallback
		}
	}
	for range 2 {
		testenv.Eventually(t, isOn(false))
		stack.RemoveDevices()
		testenv.Eventually(t, isOn(true))
		call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})

		stack.RestoreDevices()
		testenv.Eventually(t, isOn(false), "the return to RDMA")
		require.NoError(t, call.Reply([]byte("kept")))
		assert.Equal(t, outcome{reply: []byte("kept")}, testenv.Receive(t, result))
		requireEcho(t, client, 1)
	}
	testenv.Eventually(t, func() bool { return server.Stats().Clients == 1 })
}

func TestRDMAThatOpensLateTakesOverFromTheFallback(t *testing.T) {
	stack, l, fallback := withFallback(t)
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{Fallback: fallback})
	proceed := make(chan struct{})
	var slow atomic.Bool
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.Connect && !slow.Swap(true) {
			select {
			case <-proceed:
			case <-t.Context().Done():
			}
		}
		return nil
	})
	config := rpc.ClientConfig{Fallback: fallback, FallbackDelay: time.Millisecond, Conn: qpactor.Config{HandshakeTimeout: time.Hour}}
	client := connect(t, l, config, server.address)
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	peer, _ := client.Peer()
	require.True(t, peer.Fallback)

	close(proceed)
	testenv.Eventually(t, func() bool { peer, ok := client.Peer(); return ok && !peer.Fallback })
	require.NoError(t, call.Reply([]byte("kept")))
	assert.Equal(t, outcome{reply: []byte("kept")}, testenv.Receive(t, result))
	testenv.Eventually(t, func() bool { return server.Stats().Clients == 1 })
	requireEcho(t, client, 1)
}

func TestWithoutFallbackAFailedDialSuspectsUnlikeHosts(t *testing.T) {
	config := rpc.ClientConfig{Conn: qpactor.Config{HandshakeTimeout: 20 * time.Millisecond}}
	client := connect(t, rig.NewLoop(t, loop.Config{}), config, testenv.SilentAddr(t).String())
	assert.ErrorContains(t, whyUnconnected(t, client), "if the server has no RDMA device, set ClientConfig.Fallback")
}

func TestAConfigThatOnlyTheFallbackCannotMeetDoesNotEndTheClient(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	_, name := rig.Faulty(t, faulty.Config{NoInline: true})
	gone := serve(t, l, rpc.ServerConfig{})
	require.NoError(t, gone.Close())
	config := rpc.ClientConfig{Fallback: rig.NewLoop(t, loop.Config{Provider: name}), Conn: qpactor.Config{InlineSize: 32}}
	client := connect(t, l, config, gone.address)
	testenv.Eventually(t, func() bool { return client.Stats().FailedDials > 2 })
	serveAt(t, l, rpc.ServerConfig{}, gone.address)
	requireEcho(t, client, 1)
}

func TestAFallbackLoopOnTheKernelsStackIsRefused(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	if l.Provider().Name() != verbs.RDMACore {
		t.Skip("it needs a loop on the kernel's stack")
	}
	forgotSoft := rig.NewLoop(t, loop.Config{})
	_, err := rpc.NewServer(rpc.ServerConfig{Fallback: forgotSoft})
	assert.ErrorContains(t, err, "verbs.Soft")
	client, err := rpc.NewClient(l, rpc.ClientConfig{Fallback: forgotSoft}, serve(t, l, rpc.ServerConfig{}).address)
	if !assert.ErrorContains(t, err, "verbs.Soft") {
		assert.NoError(t, client.Close())
	}
}
