package qpactor_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// These tests try what a loop's connections share. Their servers have timeouts that
// never strike, so a healthy peer that had to wait for the bad ones would wait for good.
const never = time.Hour

func patient(config qpactor.Config) qpactor.Config {
	config.HandshakeTimeout, config.PeerTimeout, config.StallTimeout = never, never, never
	return config
}

// badPeers is how many peers misbehave at once.
func badPeers() int { return testenv.Scale(300, 40) }

// dialBadPeers returns connections that are aborted when the test ends.
func dialBadPeers(t *testing.T, l *loop.Loop, count int, address string, config qpactor.Config) []*qpactor.Conn {
	t.Helper()
	peers := make([]*qpactor.Conn, count)
	inParallel(count, func(i int) {
		var err error
		peers[i], err = qpactor.Dial(testenv.Context(t), l, address, config, qpactor.Handler{})
		if assert.NoError(t, err) {
			t.Cleanup(func() { peers[i].Abort(nil) })
		}
	})
	require.NotContains(t, peers, (*qpactor.Conn)(nil))
	return peers
}

// requireServed connects a newcomer, has size bytes echoed, and closes.
func requireServed(t *testing.T, l *loop.Loop, address string, size int) {
	t.Helper()
	got, data := rig.NewRecorder(), testenv.Pattern(1, size)
	c := rig.Dial(t, l, address, qpactor.Config{}, got.Handler())
	require.NoError(t, c.Send(data))
	require.True(t, bytes.Equal(data, testenv.Receive(t, got.Messages, "the echo")))
	require.NoError(t, c.Close())
	require.NoError(t, testenv.Receive(t, got.Closed))
}

func TestPeersThatTakeNoRepliesHoldNoWorker(t *testing.T) {
	const requests = 12
	server, clients := rig.NewLoop(t, loop.Config{Workers: 2}), rig.NewLoop(t, loop.Config{})
	accepted := make(chan *qpactor.Conn, badPeers()+1)
	address := rig.Listen(t, server, patient(qpactor.Config{HighWater: 256}), qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) { accepted <- c }, OnMessage: rig.Echo,
	})
	for _, c := range dialBadPeers(t, clients, badPeers(), address, qpactor.Config{RecvDepth: 2, RecvSize: 128}) {
		c.Pause()
		for range requests {
			require.NoError(t, c.Send(make([]byte, 100)))
		}
	}
	for range badPeers() {
		c := testenv.Receive(t, accepted)
		testenv.Eventually(t, func() bool { return c.Stats().Receiving == qpactor.WaitReplies })
	}
	requireServed(t, clients, address, 100)
	testenv.Eventually(t, func() bool { s := server.Stats(); return s.BusyWorkers == 0 && s.Backlog == 0 })
}

func TestStuckHandlersDelayNobodyWhileAWorkerIsFree(t *testing.T) {
	workers := testenv.Scale(256, 32)
	server, clients := rig.NewLoop(t, loop.Config{Workers: workers}), rig.NewLoop(t, loop.Config{})
	release, stuck := make(chan struct{}), make(chan struct{}, workers)
	defer close(release)
	address := rig.Listen(t, server, patient(qpactor.Config{}), qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if len(m.Data) == 0 {
			stuck <- struct{}{}
			<-release
		}
		rig.Echo(c, m)
	}})
	peers := dialBadPeers(t, clients, workers, address, qpactor.Config{})
	for _, c := range peers[1:] {
		require.NoError(t, c.Send(nil))
		testenv.Receive(t, stuck)
	}
	requireServed(t, clients, address, 100)

	// With the last worker gone a newcomer still connects, and the stats say why its message waits.
	require.NoError(t, peers[0].Send(nil))
	testenv.Receive(t, stuck)
	got := rig.NewRecorder()
	require.NoError(t, rig.Dial(t, clients, address, qpactor.Config{}, got.Handler()).Send([]byte("waits")))
	testenv.Eventually(t, func() bool { s := server.Stats(); return s.BusyWorkers == workers && s.Backlog > 0 })
	assert.Empty(t, got.Messages)
	release <- struct{}{}
	assert.Equal(t, "waits", string(testenv.Receive(t, got.Messages)))
}

func TestPeersThatNeverFinishConnectingDelayNobody(t *testing.T) {
	server, clients := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	address := rig.Listen(t, server, patient(qpactor.Config{MaxHalfOpen: badPeers() + 1}), qpactor.Handler{OnMessage: rig.Echo})
	// A managed connection is half open until its first frame.
	dialBadPeers(t, clients, badPeers(), address, impostor(1, 1))
	requireServed(t, clients, address, 100)

	last := dialBadPeers(t, clients, 1, address, impostor(1, 1))[0]
	err := dialError(t, clients, address, qpactor.Config{})
	assert.ErrorIs(t, err, qpactor.ErrOverloaded)
	assert.ErrorContains(t, err, "MaxHalfOpen")
	assert.EqualValues(t, 1, server.Stats().Refused)

	last.Abort(nil)
	testenv.Eventually(t, func() bool { return server.Stats().Conns == badPeers() })
	requireServed(t, clients, address, 100)
}

func TestAPausedHandlerDoesNotHoldTheReassemblyBudget(t *testing.T) {
	const window, waiting = 32, 30
	server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: 32 << 10}), rig.NewLoop(t, loop.Config{})
	address := rig.Listen(t, server, patient(qpactor.Config{RecvDepth: window}), qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if len(m.Data) == 0 {
			c.Pause()
		} else {
			rig.Echo(c, m)
		}
	}})
	// The messages that wait leave less than half of the credits for the long one behind them.
	paused := dialBadPeers(t, clients, 1, address, qpactor.Config{})[0]
	for range waiting {
		sendAlone(t, paused, nil)
	}
	require.NoError(t, paused.Send(make([]byte, 2<<20)))
	testenv.Eventually(t, func() bool { return server.Stats().MessagesReceived >= waiting })
	testenv.Eventually(t, func() bool { s := server.Stats(); return s.ReassemblyBytes > 0 || s.MessagesReceived > waiting })
	requireServed(t, clients, address, 1<<20)
}
