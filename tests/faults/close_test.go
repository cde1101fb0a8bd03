package faults

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

const (
	closeTimeout = 2 * time.Second
	// disconnectWait is how long a shutdown waits for a peer to answer the disconnect.
	disconnectWait = time.Second

	farewellCount, farewellSize = 1000, 200
)

func inBackground(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

// requireBlocked fails if any of the calls returns soon.
func requireBlocked(t *testing.T, calls map[string]<-chan error) {
	t.Helper()
	time.Sleep(200 * time.Millisecond)
	for name, result := range calls {
		if len(result) > 0 {
			require.FailNow(t, "not blocked", "%s returned %v", name, <-result)
		}
	}
}

// requireFailAtOnce fails unless each call gives net.ErrClosed before the close's own limit could have ended it.
func requireFailAtOnce(t *testing.T, calls map[string]<-chan error, closed time.Time) {
	t.Helper()
	for name, result := range calls {
		require.ErrorIs(t, testenv.Receive(t, result, name), net.ErrClosed, name)
	}
	require.Less(t, time.Since(closed), closeTimeout*3/4)
}

// fillUntil keeps the send queue full until the connection is stuck.
func fillUntil(t *testing.T, c *client, stuck func(qpactor.ConnStats) bool) {
	t.Helper()
	data := message(0, 4096)
	require.Eventually(t, func() bool {
		for stats := c.Stats(); ; {
			if err := c.Send(data); err != nil {
				return assert.ErrorIs(t, err, qpactor.ErrWouldBlock) && stuck(stats)
			}
		}
	}, testenv.Timeout(), pollEvery)
}

func TestCloseTowardsStoppedPeerFailsWaitersAndEndsAlone(t *testing.T) {
	t.Parallel()
	l, ctx := rig.NewTidyLoop(t, loop.Config{}), testenv.Context(t)
	child, address := startServer(t)
	c := dial(t, l, address, qpactor.Config{CloseTimeout: closeTimeout})
	c.requireWorks(t)
	buffer, err := c.Memory().NewReadBuffer(4096)
	require.NoError(t, err)
	freeze(t, child)

	// One READ and one WRITE are accepted behind messages that have no credits, and the next find the queue full.
	for range 2 * c.Stats().SendCredits {
		require.NoError(t, c.Send(nil))
		// Messages that waited together would share a credit.
		testenv.Eventually(t, func() bool { s := c.Stats(); return s.Queued == 0 || s.SendCredits == 0 })
	}
	accepted := make(chan error, 2)
	require.NoError(t, c.ReadFunc(buffer, c.region, 0, func(err error) { accepted <- err }))
	require.NoError(t, c.WriteFunc(c.region, 0, buffer, func(err error) { accepted <- err }))
	fillUntil(t, c, func(stats qpactor.ConnStats) bool { return stats.SendCredits == 0 })
	waiters := map[string]<-chan error{
		"SendContext": inBackground(func() error { return c.SendContext(ctx, nil) }),
		"Read":        inBackground(func() error { return c.Read(ctx, buffer, c.region, 0) }),
		"Write":       inBackground(func() error { return c.Write(ctx, c.region, 0, buffer) }),
	}
	requireBlocked(t, waiters)

	closed := time.Now()
	require.NoError(t, c.Close())
	requireFailAtOnce(t, waiters, closed)
	require.ErrorIs(t, c.ending(t), qpactor.ErrStalled)
	assert.ErrorContains(t, c.cause, "Config.CloseTimeout")
	requireEndedBy(t, closeTimeout, c.closedAt.Sub(closed), "the close")
	require.Len(t, accepted, 2, "results come before OnClose")
	for range 2 {
		assert.ErrorIs(t, <-accepted, qpactor.ErrStalled)
	}
	require.True(t, buffer.Release())
	require.NoError(t, l.Close())
	assert.Zero(t, l.Stats().BuffersInUse)
}

func TestStreamCloseTowardsStoppedPeerFailsReadAndWriteAndEndsAlone(t *testing.T) {
	t.Parallel()
	l := rig.NewTidyLoop(t, loop.Config{})
	child, address := startServer(t)
	dialer := rdmanet.Dialer{Loop: l, Linger: closeTimeout, Config: qpactor.Config{CloseTimeout: closeTimeout}}
	stream, err := dialer.DialContext(testenv.Context(t), "rdma", address)
	require.NoError(t, err)
	defer stream.Close()
	_, err = stream.Write([]byte{1})
	require.NoError(t, err)
	_, err = stream.Read(make([]byte, 1))
	require.NoError(t, err)
	freeze(t, child)

	waiters := map[string]<-chan error{
		"Read":  inBackground(func() error { _, err := stream.Read(make([]byte, 1)); return err }),
		"Write": inBackground(func() error { _, err := stream.Write(make([]byte, 16<<20)); return err }),
	}
	require.Eventually(t, func() bool { return stream.(*rdmanet.Conn).Stats().SendCredits == 0 }, testenv.Timeout(), pollEvery)
	requireBlocked(t, waiters)

	closed := time.Now()
	result := inBackground(stream.Close)
	requireFailAtOnce(t, waiters, closed)
	require.ErrorIs(t, testenv.Receive(t, result, "Close"), rdmanet.ErrUndelivered)
	require.NoError(t, l.Shutdown(testenv.Context(t)))
	requireEndedBy(t, closeTimeout+disconnectWait, time.Since(closed), "the close and the shutdown")
	assert.Zero(t, l.Stats().BuffersInUse)
}

func TestShutdownTowardsStoppedPeerEndsAtItsDeadline(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, raw bool) {
		l, err := loop.New(loop.Config{})
		require.NoError(t, err)
		defer l.Close()
		child, address := startServer(t, fmt.Sprint("-raw=", raw))
		c := dial(t, l, address, qpactor.Config{Raw: raw, CloseTimeout: -1})
		c.requireWorks(t)
		freeze(t, child)
		// The kernel's socket buffers may take a lot first.
		var sent uint64
		var since time.Time
		fillUntil(t, c, func(stats qpactor.ConnStats) bool {
			if stats.MessagesSent != sent {
				sent, since = stats.MessagesSent, time.Now()
			}
			return time.Since(since) > 300*time.Millisecond
		})

		const deadline = 200 * time.Millisecond
		ctx, cancel := context.WithTimeout(t.Context(), deadline)
		defer cancel()
		began := time.Now()
		require.ErrorIs(t, l.Shutdown(ctx), context.DeadlineExceeded)
		require.Less(t, time.Since(began), deadline+2*disconnectWait, "the shutdown")
		assert.ErrorIs(t, c.ending(t), qpactor.ErrAborted)
		assert.Zero(t, l.Stats().BuffersInUse)
	})
}

// rawClientOfAFrozenServer returns a connection that has worked, and its loop.
func rawClientOfAFrozenServer(t *testing.T) (*loop.Loop, *client) {
	t.Helper()
	l := rig.NewTidyLoop(t, loop.Config{})
	child, address := startServer(t, "-raw=true")
	c := dial(t, l, address, qpactor.Config{Raw: true})
	c.requireWorks(t)
	freeze(t, child)
	return l, c
}

func TestUnansweredDisconnectFailsNeitherTheCloseNorTheShutdown(t *testing.T) {
	t.Parallel()
	l, c := rawClientOfAFrozenServer(t)
	c.requireClosesCleanly(t)

	// The connection has left the loop only once its OnClose has returned.
	testenv.Eventually(t, func() bool { return l.Stats().Conns == 0 })
	ctx, cancel := context.WithTimeout(t.Context(), disconnectWait)
	defer cancel()
	require.NoError(t, l.Shutdown(ctx))
}

func TestUnansweredDisconnectDoesNotFailTheLoopsClose(t *testing.T) {
	t.Parallel()
	l, c := rawClientOfAFrozenServer(t)
	require.NoError(t, l.Close())
	require.NoError(t, c.ending(t))
}

// senderMain sends its messages, and then closes and exits or, with -linger, waits to be killed.
func senderMain() {
	flags := flag.NewFlagSet("sender", flag.ExitOnError)
	raw, linger := flags.Bool("raw", false, ""), flags.Bool("linger", false, "")
	must(flags.Parse(os.Args[1:]))
	ctx, closed := context.Background(), make(chan error, 1)
	l, err := loop.New(loop.Config{})
	must(err)
	c, err := qpactor.Dial(ctx, l, flags.Arg(0), qpactor.Config{Raw: *raw},
		qpactor.Handler{OnClose: func(_ *qpactor.Conn, err error) { closed <- err }})
	must(err)
	for number := range uint64(farewellCount) {
		must(c.SendContext(ctx, message(number, farewellSize)))
	}
	if !*linger {
		must(c.Close())
	}
	must(<-closed)
}

// lateReader takes one sender's messages, starting a while after its connection has opened.
type lateReader struct {
	address string
	// all is closed when the last message has come.
	all    chan struct{}
	ending chan error
	count  uint64
}

func newLateReader(t *testing.T, raw bool, delay time.Duration) *lateReader {
	r := &lateReader{all: make(chan struct{}), ending: make(chan error, 1)}
	r.address = listen(t, rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), qpactor.Config{Raw: raw}, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			c.Pause()
			time.AfterFunc(delay, c.Resume)
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if !bytes.Equal(m.Data, message(r.count, farewellSize)) {
				c.Abort(errors.New("a message is out of order or damaged"))
				return
			}
			r.count++
			if r.count == farewellCount {
				close(r.all)
			}
		},
		OnClose: func(_ *qpactor.Conn, err error) { r.ending <- err },
	}).Addr().String()
	return r
}

func TestAllThatWasSentBeforeCloseAndExitReachesALateReader(t *testing.T) {
	onBothProtocols(t, func(t *testing.T, raw bool) {
		reader := newLateReader(t, raw, time.Second)
		require.Zero(t, testenv.Start(t, "sender", fmt.Sprint("-raw=", raw), reader.address).Wait())
		require.NoError(t, testenv.Receive(t, reader.ending, "OnClose"))
		assert.EqualValues(t, farewellCount, reader.count)
	})
}

func TestKilledSenderIsNotACleanEnd(t *testing.T) {
	t.Parallel()
	// With every message delivered, only the missing close tells the two apart.
	reader := newLateReader(t, false, 0)
	sender := testenv.Start(t, "sender", "-linger", reader.address)
	testenv.Receive(t, reader.all, "the last message")
	require.NoError(t, sender.Process.Kill())
	require.ErrorIs(t, testenv.Receive(t, reader.ending, "OnClose"), qpactor.ErrReset)
}

func TestKilledServerResetsIdleAndBusyConnections(t *testing.T) {
	t.Parallel()
	l := rig.NewTidyLoop(t, loop.Config{})
	child, address := startServer(t)
	idle, busy := dial(t, l, address, qpactor.Config{}), dial(t, l, address, qpactor.Config{})
	idle.requireWorks(t)
	busy.keepBusy(t)
	require.NoError(t, child.Process.Kill())
	assert.ErrorIs(t, idle.ending(t), qpactor.ErrReset)
	assert.ErrorIs(t, busy.ending(t), qpactor.ErrReset)
}
