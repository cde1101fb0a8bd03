package rdmaprom

import (
	"context"
	"reflect"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// assertEachFieldHasASeries gives each field of the stats a value of its own, and looks for it.
func assertEachFieldHasASeries[S any](t *testing.T, samples func(S) []sample) {
	var stats S
	var want, got []float64
	for _, field := range reflect.ValueOf(&stats).Elem().Fields() {
		want = append(want, float64(len(want)+1))
		field.Set(reflect.ValueOf(len(want)).Convert(field.Type()))
	}
	for _, s := range samples(stats) {
		got = append(got, s.value)
	}
	assert.ElementsMatch(t, want, got)
}

func TestEveryFigureOfRPCHasASeries(t *testing.T) {
	assertEachFieldHasASeries(t, serverMetrics)
	assertEachFieldHasASeries(t, clientMetrics)
}

func TestCallsShowInTheMetrics(t *testing.T) {
	l, err := loop.New(loop.Config{Provider: verbs.Soft})
	require.NoError(t, err)
	defer l.Close()
	server, err := rpc.NewServer(rpc.ServerConfig{})
	require.NoError(t, err)
	defer server.Close()
	server.Handle(1, func(_ context.Context, call *rpc.Call) { assert.NoError(t, call.Reply(nil)) })
	ln, err := server.Listen(l, "127.0.0.1:0")
	require.NoError(t, err)
	client, err := rpc.NewClient(l, rpc.ClientConfig{}, ln.Addr().String())
	require.NoError(t, err)
	defer client.Close()

	collector := NewCollector(Config{})
	_, err = collector.AddRPCServer("store", server)
	require.NoError(t, err)
	_, err = collector.AddRPCClient("store", client)
	require.NoError(t, err)
	for _, method := range []rpc.Method{1, 1, 2} {
		_, _ = client.Call(t.Context(), method, nil)
	}
	assert.NoError(t, testutil.CollectAndCompare(collector, strings.NewReader(`
# HELP rdmaloop_rpc_server_calls_total Requests that started.
# TYPE rdmaloop_rpc_server_calls_total counter
rdmaloop_rpc_server_calls_total{rpc_server="store"} 3
# HELP rdmaloop_rpc_client_calls_failed_total Calls that gave an error.
# TYPE rdmaloop_rpc_client_calls_failed_total counter
rdmaloop_rpc_client_calls_failed_total{rpc_client="store"} 1
`), "rdmaloop_rpc_server_calls_total", "rdmaloop_rpc_client_calls_failed_total"))
	problems, err := testutil.CollectAndLint(collector)
	require.NoError(t, err)
	assert.Empty(t, problems)
}
