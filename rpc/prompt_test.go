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
	"github.com/rdmaloop/rdmaloop/rpc"
)

// In these tests a callback waits until the peer has what it sent. On an inline loop nothing else can post that.

func comes[T any](from <-chan T) bool {
	select {
	case <-from:
		return true
	case <-time.After(testenv.Timeout() / 10):
		return false
	}
}

func TestARequestHasLeftWhenGoReturns(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{Inline: true})
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	requireEcho(t, client, 1)
	arrived := make(chan bool, 1)
	server.Handle(opOther, func(ctx context.Context, call *rpc.Call) {
		arrived <- true
		echo(ctx, call)
	})
	var result <-chan outcome
	require.NoError(t, inCallback(t, l, func() error {
		result = start(testenv.Context(t), t, client, rpc.Request{Method: opOther, Body: []byte("soon")})
		assert.True(t, comes(arrived), "the request was still held when its callback gave up")
		return nil
	}))
	assert.Equal(t, outcome{reply: []byte("soon")}, testenv.Receive(t, result))
	assert.EqualValues(t, 2, client.Stats().Calls)
}

func TestAReplyHasLeftWhileItsHandlerGoesOn(t *testing.T) {
	server := serve(t, rig.NewLoop(t, loop.Config{Inline: true}), rpc.ServerConfig{})
	client := connect(t, rig.NewLoop(t, loop.Config{}), rpc.ClientConfig{}, server.address)
	requireEcho(t, client, 1)
	arrived, left := make(chan bool, 1), make(chan bool, 1)
	for _, handle := range []func(rpc.Method, rpc.Handler){server.Handle, server.HandleInline} {
		handle(opOther, func(ctx context.Context, call *rpc.Call) {
			echo(ctx, call)
			left <- comes(arrived)
		})
		for range 20 {
			must(client.Call(testenv.Context(t), opOther, nil))
			arrived <- true
			require.True(t, testenv.Receive(t, left), "the reply was still held when its handler gave up")
		}
	}
}
