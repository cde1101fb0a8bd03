//go:build !race

package rpc_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func TestASmallCallAllocatesItsReplyItsCallAndAtMostAGoroutine(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	server.HandleInline(opOther, echo)
	ctx, body := testenv.Context(t), make([]byte, 64)
	for method, most := range map[rpc.Method]float64{opEcho: 3, opOther: 2} {
		requireEcho(t, client, 64)
		assert.LessOrEqual(t, testing.AllocsPerRun(testenv.Scale(2000, 100), func() { must(client.Call(ctx, method, body)) }), most)
	}
}

func TestAnInlineHandlerThatIsTooSlowForTheLoopAllocatesNoMore(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	server.HandleInline(opOther, func(ctx context.Context, call *rpc.Call) {
		time.Sleep(time.Millisecond)
		echo(ctx, call)
	})
	ctx, body := testenv.Context(t), make([]byte, 64)
	requireEcho(t, client, 64)
	assert.LessOrEqual(t, testing.AllocsPerRun(200, func() { must(client.Call(ctx, opOther, body)) }), 2.0)
}
