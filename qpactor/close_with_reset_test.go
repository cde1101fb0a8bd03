package qpactor_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestAResetLeavesAPausedPeerAllThatWasSent(t *testing.T) {
	closer, peer := rig.NewRecorder(), rig.NewRecorder()
	paused := peer.Handler()
	paused.OnOpen = func(c *qpactor.Conn) { c.Pause() }
	paused.OnEOF = func(*qpactor.Conn) { t.Error("a reset must not look like the peer's end") }
	dialled, accepted := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, closer.Handler(), paused)
	// The longest takes several frames, and all of them fit the peer's window.
	sizes := []int{1, 3*dialled.FrameSize() + 1, 0, 500}
	for _, size := range sizes {
		require.NoError(t, dialled.Send(testenv.Pattern(1, size)))
	}
	require.NoError(t, dialled.CloseWithReset())
	require.NoError(t, testenv.Receive(t, closer.Closed))

	accepted.Resume()
	for _, size := range sizes {
		assert.Equal(t, string(testenv.Pattern(1, size)), string(testenv.Receive(t, peer.Messages)))
	}
	assert.ErrorIs(t, testenv.Receive(t, peer.Closed), qpactor.ErrReset)
}

func TestAResetCanBeAskedForBeforeTheConnectionOpens(t *testing.T) {
	l, peer := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		c, err := r.Accept(nil)
		if assert.NoError(t, err) {
			assert.NoError(t, c.Send([]byte("last")))
			assert.NoError(t, c.CloseWithReset())
		}
	}})
	rig.Dial(t, l, address, qpactor.Config{}, peer.Handler())
	assert.Equal(t, "last", string(testenv.Receive(t, peer.Messages)))
	assert.ErrorIs(t, testenv.Receive(t, peer.Closed), qpactor.ErrReset)
}

func TestAResetIsAPlainCloseAfterCloseWriteOrOnARawConnection(t *testing.T) {
	rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		peer := rig.NewRecorder()
		dialled, _ := rig.Connect(t, rig.NewLoop(t, loop.Config{}), config, qpactor.Handler{}, peer.Handler())
		if !config.Raw {
			require.NoError(t, dialled.CloseWrite())
		}
		require.NoError(t, dialled.CloseWithReset())
		assert.NoError(t, testenv.Receive(t, peer.Closed))
	})
}
