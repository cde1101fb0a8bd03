package networks

import (
	"fmt"
	"os"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const fileServerDescriptors = 256

// fileServerMain has few descriptors, and holds many of them itself. Its two RC listeners answer a message with the result of opening a file.
func fileServerMain() {
	must(0, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: fileServerDescriptors, Max: fileServerDescriptors}))
	for range fileServerDescriptors / 3 {
		must(syscall.Dup(0))
	}
	l := must(loop.New(loop.Config{}))
	for range 2 {
		ln := must(qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{OnMessage: func(c *qpactor.Conn, _ qpactor.Message) {
			_, err := os.ReadFile(os.DevNull)
			_ = c.Send(fmt.Append(nil, err))
		}}))
		fmt.Println("listening on", ln.Addr())
	}
	ln := must(qpactor.ListenEndpoints(l, testenv.ListenAddr(), qpactor.EndpointConfig{PerRequest: true}, qpactor.EndpointHandler{}))
	fmt.Println("endpoints at", ln.Addr())
	<-l.Done()
}

// dialUntilRefused leaks connections to the addresses in turn.
func dialUntilRefused(t *testing.T, l *loop.Loop, addresses ...string) (conns []*qpactor.Conn, refusal error) {
	for range fileServerDescriptors {
		c, err := qpactor.Dial(testenv.Context(t), l, addresses[len(conns)%len(addresses)], qpactor.Config{}, qpactor.Handler{})
		if err != nil {
			return conns, err
		}
		conns = append(conns, c)
	}
	return conns, nil
}

func TestAClientThatLeaksConnectionsLeavesTheServerSomeDescriptors(t *testing.T) {
	requireSockets(t)
	l, server, answers := rig.NewLoop(t, loop.Config{}), testenv.Start(t, "file server"), rig.NewRecorder()
	first, second := server.WaitFor("listening on"), server.WaitFor("listening on")
	established := rig.Dial(t, l, first, qpactor.Config{}, answers.Handler())
	requireFileOpens := func() {
		require.NoError(t, established.Send(nil))
		require.Equal(t, "<nil>", string(testenv.Receive(t, answers.Messages)))
	}

	leaked, refusal := dialUntilRefused(t, l, first, second)
	require.ErrorIs(t, refusal, qpactor.ErrOverloaded)
	assert.ErrorContains(t, refusal, "ulimit -n")
	assert.Greater(t, len(leaked), fileServerDescriptors/4)
	requireFileOpens()

	var crowd sync.WaitGroup
	for range fileServerDescriptors / 2 {
		crowd.Go(func() {
			// One may get the place of a descriptor that was in use a moment ago.
			if _, err := qpactor.Dial(testenv.Context(t), l, first, qpactor.Config{}, qpactor.Handler{}); err != nil {
				assert.ErrorIs(t, err, qpactor.ErrOverloaded)
			}
		})
	}
	requireFileOpens()
	crowd.Wait()

	for _, c := range leaked {
		c.Abort(nil)
	}
	testenv.Eventually(t, func() bool {
		_, err := qpactor.Dial(testenv.Context(t), l, second, qpactor.Config{}, qpactor.Handler{})
		return err == nil
	})
}

func TestAClientThatLeaksEndpointsLeavesTheServerSomeDescriptors(t *testing.T) {
	requireSockets(t)
	l, server, answers := rig.NewLoop(t, loop.Config{}), testenv.Start(t, "file server"), rig.NewRecorder()
	established := rig.Dial(t, l, server.WaitFor("listening on"), qpactor.Config{}, answers.Handler())
	address := server.WaitFor("endpoints at")
	asker := must(qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: testenv.Host()}, qpactor.EndpointHandler{}))
	var refusal error
	for asked := 0; refusal == nil && asked < fileServerDescriptors; asked++ {
		_, _, refusal = asker.Resolve(testenv.Context(t), address, nil)
	}
	require.ErrorIs(t, refusal, cmevents.ErrRejected)
	require.NoError(t, established.Send(nil))
	assert.Equal(t, "<nil>", string(testenv.Receive(t, answers.Messages)))
}

func TestListenersLeaveTheirProcessSomeQPs(t *testing.T) {
	const qps = 16
	_, name := rig.Faulty(t, faulty.Config{MaxQP: qps})
	servers, clients := rig.NewLoop(t, loop.Config{Provider: name}), rig.NewLoop(t, loop.Config{})
	// The second listener's connections change hands, and must still give their places back.
	first := rig.Listen(t, servers, qpactor.Config{}, qpactor.Handler{})
	second := rig.Listen(t, servers, qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		_, _ = r.AcceptWith(qpactor.AcceptOptions{}) // The dial shows a failure.
	}})
	for range 2 {
		leaked, refusal := dialUntilRefused(t, clients, first, second)
		require.ErrorIs(t, refusal, qpactor.ErrOverloaded)
		assert.ErrorContains(t, refusal, "leaves its device some QPs")
		assert.Len(t, leaked, qps-qps/8)

		own := rig.Dial(t, servers, rig.Listen(t, clients, qpactor.Config{}, qpactor.Handler{}), qpactor.Config{}, qpactor.Handler{})
		for _, c := range append(leaked, own) {
			require.NoError(t, c.Close())
		}
		testenv.Eventually(t, func() bool { return servers.Stats().Conns == 0 })
	}
}
