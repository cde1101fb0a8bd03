package faults

import (
	"fmt"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// requireFoundDead makes an idle and a busy connection, and has silence cut both off from their peer.
func requireFoundDead(t *testing.T, l *loop.Loop, address string, silence func()) {
	t.Helper()
	config := qpactor.Config{PeerTimeout: peerTimeout()}
	idle, busy := dial(t, l, address, config), dial(t, l, address, config)
	busy.keepBusy(t)
	idle.requireWorks(t)
	silence()
	since := time.Now()
	for name, c := range map[string]*client{"idle": idle, "busy": busy} {
		require.ErrorIs(t, c.ending(t), qpactor.ErrPeerDead, name)
		// It can be much sooner, where the device sees that its link is down.
		require.Less(t, c.closedAt.Sub(since), 2*peerTimeout(), "finding the %s connection's peer dead", name)
	}
}

func TestStoppedPeerIsFoundDead(t *testing.T) {
	t.Parallel()
	l := rig.NewTidyLoop(t, loop.Config{})
	child, address := startServer(t)
	requireFoundDead(t, l, address, func() { freeze(t, child) })
	assert.EqualValues(t, 2, l.Stats().Closed.PeerDead)

	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	for range 2 {
		assert.NotContains(t, child.WaitFor("closed:"), "<nil>", "the peer must not take this for a clean end")
	}
	fresh := dial(t, l, address, qpactor.Config{})
	fresh.requireWorks(t)
	fresh.requireClosesCleanly(t)
}

func TestProcessThatWasStoppedDoesNotBlameItsPeers(t *testing.T) {
	t.Parallel()
	child, address := startServer(t, fmt.Sprint("-peer-timeout=", peerTimeout()))
	c := dial(t, rig.NewTidyLoop(t, loop.Config{}), address, qpactor.Config{PeerTimeout: -1})
	c.requireWorks(t)
	freeze(t, child)
	time.Sleep(peerTimeout() * 5 / 4)
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	c.requireWorks(t)
	c.requireClosesCleanly(t)
}

func TestIdleOrSlowPeerIsNeverFoundDead(t *testing.T) {
	t.Parallel()
	config, s, l := qpactor.Config{PeerTimeout: peerTimeout()}, newLocalServer(t), rig.NewTidyLoop(t, loop.Config{})
	idle := dial(t, l, s.listen(t, testenv.ListenAddr(), config).Addr().String(), config)

	// The slow handler holds its loop's only worker, and its peer runs out of credits.
	oneWorker, err := loop.New(loop.Config{Workers: 1})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, oneWorker.Close()) })
	handler, nap := s.handler(), sync.OnceFunc(func() { time.Sleep(2 * peerTimeout()) })
	echo := handler.OnMessage
	handler.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
		nap()
		echo(c, m)
	}
	config.RecvDepth = window / 2
	slow := dial(t, l, listen(t, oneWorker, testenv.ListenAddr(), config, handler).Addr().String(), config)

	require.NoError(t, slow.exchange(testenv.Context(t), 2*window))
	idle.requireWorks(t)
	for _, c := range []*client{idle, slow} {
		c.requireClosesCleanly(t)
		require.NoError(t, testenv.Receive(t, s.endings, "the server's OnClose"))
	}
}

func TestSilentLinkIsFoundDeadAtBothEnds(t *testing.T) {
	t.Parallel()
	s, l := newLocalServer(t), rig.NewTidyLoop(t, loop.Config{})
	link := testenv.NewRelay(t, s.listen(t, testenv.ListenAddr(), qpactor.Config{PeerTimeout: peerTimeout()}).Addr().String())
	requireFoundDead(t, l, link.Addr, link.Silence)
	for range 2 {
		require.ErrorIs(t, testenv.Receive(t, s.endings, "the server's OnClose"), qpactor.ErrPeerDead)
	}
	fresh := dial(t, l, link.Addr, qpactor.Config{})
	fresh.requireWorks(t)
	fresh.requireClosesCleanly(t)
}
