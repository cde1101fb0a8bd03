package promises

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// setUpCalls are the steps between a request and its acceptance. The first ones open the device.
var setUpCalls = []faulty.Call{faulty.NewPD, faulty.NewCompChannel, faulty.NewAsyncQueue, faulty.NewCQ, faulty.NewQP, faulty.Accept}

// attempt is a call on an actor that has ended.
type attempt struct {
	name string
	call func() error
}

// requireAllFail makes the attempts from an OnClose, where a panic would hide the later ones.
func requireAllFail(t *testing.T, attempts []attempt) {
	for _, a := range attempts {
		assert.NotPanics(t, func() { assert.Error(t, a.call(), a.name) }, a.name)
	}
}

// useMemory takes whatever an actor's Memory gives, which may be an error.
func useMemory(memory qpactor.Memory) {
	_ = memory.Device()
	if b, err := memory.NewBuffer(65); err == nil {
		b.Release()
	}
	if b, err := memory.NewReadBuffer(65); err == nil {
		b.Release()
	}
	if region, err := memory.Expose(65, qpactor.AllowRead); err == nil {
		_ = region.Close()
	}
}

func useEndedConn(ctx context.Context, t *testing.T, c *qpactor.Conn) {
	data, remote := make([]byte, 65), qpactor.Remote{Length: 1 << 20, Rights: qpactor.AllowRead | qpactor.AllowWrite | qpactor.AllowAtomic}
	b := qpactor.Message{Data: data}.Retain()
	defer b.Release()
	requireAllFail(t, []attempt{
		{"a short Send", func() error { return c.Send(data[:8]) }},
		{"Send", func() error { return c.Send(data) }},
		{"a long Send", func() error { return c.Send(make([]byte, 1<<20)) }},
		{"SendImmediate", func() error { return c.SendImmediate(data, 1) }},
		{"SendContext", func() error { return c.SendContext(ctx, data) }},
		{"SendBuffer", func() error { return c.SendBuffer(b) }},
		{"Flush", func() error { return c.Flush(ctx) }},
		{"FlushFunc", func() error { return c.FlushFunc(func(error) {}) }},
		{"Read", func() error { return c.Read(ctx, b, remote, 0) }},
		{"ReadFunc", func() error { return c.ReadFunc(b, remote, 0, func(error) {}) }},
		{"WriteFunc", func() error { return c.WriteFunc(remote, 0, b, func(error) {}) }},
		{"WriteImmediateFunc", func() error { return c.WriteImmediateFunc(remote, 0, b, 1, func(error) {}) }},
		{"FetchAddFunc", func() error { return c.FetchAddFunc(remote, 0, 1, func(uint64, error) {}) }},
		{"CompareSwapFunc", func() error { return c.CompareSwapFunc(remote, 0, 1, 2, func(uint64, error) {}) }},
		{"Do", func() error { return c.Do(func() {}) }},
	})
	assert.NotPanics(t, func() {
		_ = fmt.Sprint(c, c.Stats(), c.LocalAddr(), c.RemoteAddr(), len(c.PrivateData()), c.QP() == nil, c.ID() == nil)
		c.Pause()
		c.Resume()
		c.AfterFunc(time.Hour, func() {}).Stop()
		_, _ = c.CloseWrite(), c.Close()
		c.Abort(nil)
	})
	assert.NotPanics(t, func() { useMemory(c.Memory()) }, "Memory")
}

func useEndedEndpoint(ctx context.Context, t *testing.T, e *qpactor.Endpoint, address string) {
	data, peer := make([]byte, 65), qpactor.Peer{QPNumber: 17}
	b := qpactor.Message{Data: data}.Retain()
	defer b.Release()
	requireAllFail(t, []attempt{
		{"a short Send", func() error { return e.Send(peer, data[:8]) }},
		{"Send", func() error { return e.Send(peer, data) }},
		{"SendImmediate", func() error { return e.SendImmediate(peer, data, 1) }},
		{"SendContext", func() error { return e.SendContext(ctx, peer, data) }},
		{"SendBuffer", func() error { return e.SendBuffer(peer, b) }},
		{"FlushFunc", func() error { return e.FlushFunc(func(error) {}) }},
		{"Listen", func() error { _, err := e.Listen(0); return err }},
		{"Resolve", func() error { _, _, err := e.Resolve(ctx, address, nil); return err }},
		{"Do", func() error { return e.Do(func() {}) }},
	})
	assert.NotPanics(t, func() {
		_ = fmt.Sprint(e, e.Stats(), e.LocalAddr(), e.MTU(), e.QKey(), e.QPNumber(), e.Peer(), e.QP() == nil, e.ID() == nil)
		_ = e.Flush(ctx) // It has nothing to wait for, which is no error once the endpoint has been open.
		e.AfterFunc(time.Hour, func() {}).Stop()
		_ = e.Close()
		e.Abort(nil)
	})
	assert.NotPanics(t, func() { _, _ = e.PeerAt(testenv.Host(), 17, 1) }, "PeerAt")
	assert.NotPanics(t, func() { useMemory(e.Memory()) }, "Memory")
}

// eachSetUpFailure runs test with a server on which one step of setting up fails once.
func eachSetUpFailure(t *testing.T, test func(t *testing.T, server *loop.Loop, arm func())) {
	for _, call := range testenv.Forms(setUpCalls...) {
		t.Run(string(call), func(t *testing.T) {
			eachDispatch(t, func(t *testing.T, config loop.Config) {
				var stack *faulty.Provider
				stack, config.Provider = rig.Faulty(t, faulty.Config{})
				test(t, rig.NewLoop(t, config), func() { stack.FailNth(call, 1, syscall.EIO) })
			})
		})
	}
}

func TestAConnectionThatNeverOpenedRefusesEveryUse(t *testing.T) {
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		eachSetUpFailure(t, func(t *testing.T, server *loop.Loop, arm func()) {
			clients, closed := rig.NewLoop(t, loop.Config{}), make(chan error, 2)
			address := rig.Listen(t, server, config, qpactor.Handler{OnMessage: rig.Echo, OnClose: func(c *qpactor.Conn, err error) {
				useEndedConn(context.Background(), t, c)
				closed <- err
			}})
			arm()
			require.Error(t, abortingDial(t, clients, address, config)())
			assert.ErrorIs(t, testenv.Receive(t, closed, "the end of OnClose"), syscall.EIO)

			replies := rig.NewRecorder()
			require.NoError(t, rig.Dial(t, clients, address, config, replies.Handler()).Send([]byte("next")))
			assert.Equal(t, "next", string(testenv.Receive(t, replies.Messages)))
		})
	})
}

func TestAnEndpointThatNeverOpenedRefusesEveryUse(t *testing.T) {
	eachSetUpFailure(t, func(t *testing.T, server *loop.Loop, arm func()) {
		clients, closed := rig.NewLoop(t, loop.Config{}), make(chan error, 2)
		config := qpactor.EndpointConfig{PerRequest: true, RecvDepth: 8}
		elsewhere := rig.ListenEndpoints(t, clients, config, qpactor.EndpointHandler{})
		address := rig.ListenEndpoints(t, server, config, qpactor.EndpointHandler{OnClose: func(e *qpactor.Endpoint, err error) {
			useEndedEndpoint(context.Background(), t, e, elsewhere)
			closed <- err
		}})
		arm()
		_, err := qpactor.DialEndpoint(testenv.Context(t), clients, address, config, qpactor.EndpointHandler{})
		require.Error(t, err)
		assert.ErrorIs(t, testenv.Receive(t, closed, "the end of OnClose"), syscall.EIO)
		rig.DialEndpoint(t, clients, address, config, qpactor.EndpointHandler{})
	})
}
