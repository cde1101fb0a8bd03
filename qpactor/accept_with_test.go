package qpactor_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestOnRequestChoosesLoopHandlerAndQueues(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, front *loop.Loop, config qpactor.Config) {
		tenants := map[byte]*loop.Loop{'a': front, 'b': rig.NewLoop(t, loop.Config{})}
		own, ends := config, rig.NewRecorder()
		own.RecvSize, config.MaxConns = 20_000, 1
		address := rig.Listen(t, front, config, qpactor.Handler{
			OnRequest: func(r *qpactor.Request) {
				tenant := tenants[r.PrivateData()[0]]
				c, err := r.AcceptWith(qpactor.AcceptOptions{PrivateData: []byte("in"), Loop: tenant, Config: &own, Handler: &qpactor.Handler{
					OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
						assert.Same(t, tenant, c.Loop())
						assert.NoError(t, c.Send([]byte{byte(len(m.Data) / 1000)}))
					},
					OnClose: ends.Handler().OnClose,
				}})
				assert.NoError(t, err)
				assert.Equal(t, rig.MemoryOn(t, tenant), c.Memory())
				assert.Equal(t, c.Memory(), r.Memory())
				assert.NoError(t, c.Send([]byte("welcome")))
			},
			OnOpen:  func(*qpactor.Conn) { assert.Fail(t, "the listener's handler was used") },
			OnClose: func(*qpactor.Conn, error) { assert.Fail(t, "the listener's handler was used") },
		})
		clients := rig.NewLoop(t, loop.Config{})
		for name, tenant := range tenants {
			inbox := rig.NewRecorder()
			config.PrivateData = []byte{name}
			c := rig.Dial(t, clients, address, config, inbox.Handler())
			require.NoError(t, c.Send(make([]byte, 20_000)))
			assert.Equal(t, "in", string(c.PrivateData()[:2]))
			assert.Equal(t, "welcome", string(testenv.Receive(t, inbox.Messages)))
			assert.Equal(t, []byte{20}, testenv.Receive(t, inbox.Messages))
			testenv.Eventually(t, func() bool { return tenant.Stats().Conns == 1 })
			_, err := qpactor.Dial(testenv.Context(t), clients, address, config, qpactor.Handler{})
			require.ErrorIs(t, err, cmevents.ErrRejected, "the connection holds the listener's one place")

			require.NoError(t, c.Close())
			require.NoError(t, testenv.Receive(t, ends.Closed))
			testenv.Eventually(t, func() bool { return tenant.Stats().Conns == 0 })
		}
	})
}

func TestABadChoiceLeavesTheRequestOpen(t *testing.T) {
	l, other, ended := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	require.NoError(t, ended.Close())
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		refused := func(options qpactor.AcceptOptions) error {
			_, err := r.AcceptWith(options)
			return err
		}
		assert.ErrorContains(t, refused(qpactor.AcceptOptions{Config: &qpactor.Config{Raw: true}}), "Raw differs")
		assert.ErrorContains(t, refused(qpactor.AcceptOptions{Config: &qpactor.Config{SendDepth: 1 << 30}}), "Config.SendDepth")
		assert.ErrorContains(t, refused(qpactor.AcceptOptions{PrivateData: make([]byte, 33)}), "private data")
		assert.ErrorIs(t, refused(qpactor.AcceptOptions{Loop: ended}), loop.ErrClosed)
		_ = r.Memory()
		assert.ErrorContains(t, refused(qpactor.AcceptOptions{Loop: other}), "after Request.Memory")
		assert.NoError(t, refused(qpactor.AcceptOptions{}))
		assert.ErrorContains(t, refused(qpactor.AcceptOptions{}), "already been answered")
	}})
	rig.Dial(t, other, address, qpactor.Config{}, qpactor.Handler{})
}

func TestAPanicAfterAcceptWithEndsThatConnection(t *testing.T) {
	l, tenant, ends := rig.NewLoop(t, loop.Config{Logger: zap.NewNop()}), rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		_, err := r.AcceptWith(qpactor.AcceptOptions{Loop: tenant, Handler: new(ends.Handler())})
		assert.NoError(t, err)
		panic("after accepting")
	}})
	_, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{}, qpactor.Handler{})
	require.ErrorIs(t, err, cmevents.ErrRejected)
	_, panicked := errors.AsType[*qpactor.PanicError](testenv.Receive(t, ends.Closed))
	assert.True(t, panicked)
}

func TestARawListenerRefusesWithItsOwnData(t *testing.T) {
	l, config := rig.NewLoop(t, loop.Config{}), qpactor.Config{Raw: true, MaxConns: 1, RefusalData: []byte("full")}
	address := rig.Listen(t, l, config, qpactor.Handler{})
	rig.Dial(t, l, address, config, qpactor.Handler{})
	_, err := qpactor.Dial(testenv.Context(t), l, address, config, qpactor.Handler{})
	rejection, ok := errors.AsType[*cmevents.RejectError](err)
	require.True(t, ok, "%v", err)
	assert.Equal(t, "full", string(rejection.PrivateData[:4]))

	config.RefusalData = make([]byte, 256)
	_, err = qpactor.Listen(l, testenv.ListenAddr(), config, qpactor.Handler{})
	assert.ErrorContains(t, err, "Config.RefusalData")
}
