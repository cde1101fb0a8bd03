package rpc_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func TestMain(m *testing.M) {
	testenv.Main(m, testenv.Role{Name: "panic without a logger", Main: panicWithoutALogger})
}

const (
	opEcho rpc.Method = 1 + iota
	opHold
	opOther
)

func echo(_ context.Context, call *rpc.Call) { _ = call.Reply(call.Body) }

// held is a call of opHold, which waits for the test to answer it.
type held struct {
	*rpc.Call
	ctx context.Context
}

// service is a server with opEcho and opHold.
type service struct {
	*rpc.Server
	address string
	held    chan held
}

func newService(t testing.TB, config rpc.ServerConfig) *service {
	server, err := rpc.NewServer(config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Close()) })
	s := &service{Server: server, held: make(chan held, 1024)}
	s.Handle(opEcho, echo)
	s.Handle(opHold, func(ctx context.Context, call *rpc.Call) { s.held <- held{call, ctx} })
	return s
}

func serveAt(t testing.TB, l *loop.Loop, config rpc.ServerConfig, address string) *service {
	s := newService(t, config)
	ln, err := s.Listen(l, address)
	require.NoError(t, err)
	s.address = ln.Addr().String()
	return s
}

func serve(t testing.TB, l *loop.Loop, config rpc.ServerConfig) *service {
	return serveAt(t, l, config, testenv.ListenAddr())
}

func connect(t testing.TB, l *loop.Loop, config rpc.ClientConfig, addresses ...string) *rpc.Client {
	client, err := rpc.NewClient(l, config, addresses...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	return client
}

// pair returns a client and its server, on one loop.
func pair(t testing.TB, config rpc.ServerConfig) (*rpc.Client, *service, *loop.Loop) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, config)
	return connect(t, l, rpc.ClientConfig{}, server.address), server, l
}

type outcome struct {
	reply []byte
	err   error
}

func start(ctx context.Context, t testing.TB, client *rpc.Client, request rpc.Request) <-chan outcome {
	result := make(chan outcome, 1)
	require.NoError(t, client.Go(ctx, request, func(reply []byte, err error) { result <- outcome{reply, err} }))
	return result
}

// hold starts a call, and waits until its handler has it.
func hold(ctx context.Context, t testing.TB, client *rpc.Client, server *service, request rpc.Request) (held, <-chan outcome) {
	t.Helper()
	request.Method = opHold
	result := start(ctx, t, client, request)
	return testenv.Receive(t, server.held), result
}

func requireEcho(t testing.TB, client *rpc.Client, size int) {
	t.Helper()
	body := testenv.Pattern(size, size)
	reply, err := client.Call(testenv.Context(t), opEcho, body)
	require.NoError(t, err)
	require.True(t, string(body) == string(reply), "the echo of %d bytes differs", size) //nolint:testifylint // A diff would be huge.
}

// withBulkConn has the client open its second connection.
func withBulkConn(t testing.TB, client *rpc.Client) {
	requireEcho(t, client, 65<<10)
	testenv.Eventually(t, func() bool { return client.Stats().Conns == 2 })
	requireEcho(t, client, 65<<10)
}

func assertFailed(t testing.TB, err, cause error, mayHaveRun bool) {
	t.Helper()
	assert.ErrorIs(t, err, cause)
	assert.ErrorAs(t, err, new(*rpc.Error))
	assert.Equal(t, mayHaveRun, rpc.MayHaveRun(err), "whether it may have run: %v", err)
}

func code(c rpc.Code) error { return &rpc.StatusError{Code: c} }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
