package rpc_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func inCallback(t *testing.T, l *loop.Loop, f func() error) error {
	t.Helper()
	result := make(chan error, 1)
	require.NoError(t, l.Do(func() { result <- f() }))
	return testenv.Receive(t, result, "the callback hangs")
}

func TestEveryWaitIsRefusedInAnInlineCallback(t *testing.T) {
	const refusal = "inline callback cannot wait"
	l := rig.NewLoop(t, loop.Config{Inline: true})
	server := serve(t, l, rpc.ServerConfig{})
	client, idle := connect(t, l, rpc.ClientConfig{}, server.address), connect(t, l, rpc.ClientConfig{}, server.address)
	requireEcho(t, idle, 1)
	_, region := ownMemory(t, 4096, readWrite, l)
	request, returned := lend(region.Buffer(0, 8))

	err := inCallback(t, l, func() error {
		_, err := client.Do(context.Background(), request)
		return err
	})
	assert.ErrorContains(t, err, refusal)
	assert.False(t, rpc.MayHaveRun(err))
	assert.Len(t, returned, 1)

	call, result := hold(testenv.Context(t), t, client, server, request)
	assert.ErrorContains(t, inCallback(t, l, func() error { return call.ReadOffer(0, qpactor.Bytes(make([]byte, 8))) }), refusal)

	// These two go on without their caller.
	assert.ErrorContains(t, inCallback(t, l, idle.Close), refusal)
	testenv.Eventually(t, func() bool { return server.Stats().Clients == 1 })
	ctx, cancel := context.WithCancel(t.Context())
	assert.ErrorContains(t, inCallback(t, l, func() error { return server.Shutdown(ctx) }), refusal)
	require.NoError(t, call.ctx.Err())
	cancel()
	assert.Error(t, testenv.Receive(t, result).err)
}

func TestACallbackOnAWorkerMayCall(t *testing.T) {
	client, _, l := pair(t, rpc.ServerConfig{})
	assert.NoError(t, inCallback(t, l, func() error {
		_, err := client.Call(testenv.Context(t), opEcho, nil)
		return err
	}))
	assert.NoError(t, inCallback(t, l, client.Close))
}

func TestAShutdownThatCannotWaitWarnsOfItsContext(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{Inline: true})
	server := serve(t, l, rpc.ServerConfig{})
	requireEcho(t, connect(t, l, rpc.ClientConfig{}, server.address), 1)
	err := inCallback(t, l, func() error { return server.Shutdown(t.Context()) })
	assert.ErrorContains(t, err, "cancelling its context aborts")
	assert.ErrorContains(t, err, "goroutine of its own")
}
