package rpc_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func TestLargeRequestsAndRepliesTakeTurnsUnderOneReassemblyLimit(t *testing.T) {
	clients, size := testenv.Scale(24, 6), testenv.Scale(1<<20, 256<<10)
	// Both ends are on one loop, so a reply needs the room that the requests take.
	l := rig.NewLoop(t, loop.Config{ReassemblyLimit: int64(size)})
	server, body := serve(t, l, rpc.ServerConfig{}), testenv.Pattern(1, size)
	var results []<-chan outcome
	for range clients {
		client := connect(t, l, rpc.ClientConfig{}, server.address)
		for range 2 {
			results = append(results, start(testenv.Context(t), t, client, rpc.Request{Method: opEcho, Body: body}))
		}
	}
	for _, result := range results {
		got := testenv.Receive(t, result)
		require.NoError(t, got.err)
		require.True(t, bytes.Equal(body, got.reply))
	}
	assert.NotZero(t, l.Stats().ReassemblyShortages)
}
