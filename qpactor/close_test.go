package qpactor_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestClosingFromEverywhereAtOnceGivesOneCleanClose(t *testing.T) {
	for name, raw := range map[string]bool{"managed": false, "raw": true} {
		t.Run(name, func(t *testing.T) {
			type isClosed bool
			core, logs := observer.New(zap.WarnLevel)
			l, ends := rig.NewLoop(t, loop.Config{Logger: zap.New(core)}), make(chan error, 4)
			handler := qpactor.Handler{
				OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
					assert.False(t, bool(*qpactor.State[isClosed](c)), "a message after OnClose")
					rig.Echo(c, m)
					if c.Stats().MessagesReceived > 30 {
						assert.NoError(t, c.Close())
					}
				},
				OnClose: func(c *qpactor.Conn, err error) {
					*qpactor.State[isClosed](c) = true
					ends <- err
				},
			}
			for round := range testenv.Scale(100, 10) {
				client, server := rig.Connect(t, l, qpactor.Config{Raw: raw}, handler, handler)
				for range 4 {
					_ = client.Send(nil) // The handlers may have closed already.
				}
				testenv.Eventually(t, func() bool { return server.Stats().MessagesReceived >= uint64(min(round, 20)) })
				var closers sync.WaitGroup
				for _, c := range []*qpactor.Conn{client, server, client, server} {
					closers.Go(func() { assert.NoError(t, c.Close()) })
				}
				closers.Wait()
				for range 2 {
					// Raw ends cannot agree on an end, so one may cut off the other's last sends, and it is told.
					if err := testenv.Receive(t, ends); err != nil {
						require.True(t, raw, "%v", err)
						require.ErrorIs(t, err, qpactor.ErrReset)
						require.NotContains(t, err.Error(), "flush")
					}
				}
				require.ErrorIs(t, client.Send(nil), net.ErrClosed)
			}
			testenv.Eventually(t, func() bool { return l.Stats().Conns == 0 })
			assert.Empty(t, ends)
			assert.Empty(t, logs.All())
		})
	}
}

func TestAGracefulCloseDeliversBothWays(t *testing.T) {
	const total = 1000
	l, replies, complete := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), make(chan *qpactor.Conn, 1)
	client, _ := rig.Connect(t, l, qpactor.Config{},
		qpactor.Handler{OnMessage: inOrder(t, total, complete), OnClose: replies.Handler().OnClose},
		qpactor.Handler{OnMessage: rig.Echo, OnClose: replies.Handler().OnClose})
	for i := range total {
		require.NoError(t, client.Send(numbered(i)))
	}
	require.NoError(t, client.Close())
	require.NoError(t, errors.Join(testenv.Receive(t, replies.Closed), testenv.Receive(t, replies.Closed)))
	assert.Len(t, complete, 1)
}

func TestCloseWriteLeavesTheOtherWayOpen(t *testing.T) {
	l, client, server, eof := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), rig.NewRecorder(), make(chan int, 1)
	handler := server.Handler()
	handler.OnEOF = func(*qpactor.Conn) { eof <- len(server.Messages) }
	dialled, accepted := rig.Connect(t, l, qpactor.Config{}, client.Handler(), handler)
	require.NoError(t, dialled.Send([]byte("question")))
	require.NoError(t, dialled.CloseWrite())
	require.ErrorIs(t, dialled.Send(nil), net.ErrClosed)
	require.Equal(t, 1, testenv.Receive(t, eof))
	require.NoError(t, accepted.Send([]byte("answer")))
	require.Equal(t, "answer", string(testenv.Receive(t, client.Messages)))
	require.NoError(t, accepted.Close())
	require.NoError(t, errors.Join(testenv.Receive(t, client.Closed), testenv.Receive(t, server.Closed)))

	raw, _ := rig.Connect(t, l, qpactor.Config{Raw: true}, qpactor.Handler{}, qpactor.Handler{})
	require.ErrorIs(t, raw.CloseWrite(), errors.ErrUnsupported)
}

func TestAnAbortAnswersEveryOperationAndLooksLikeACrash(t *testing.T) {
	l, client, server := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), rig.NewRecorder()
	const window = 32
	dialled, accepted := rig.Connect(t, l, qpactor.Config{HighWater: 4096, RecvDepth: window}, client.Handler(), server.Handler())
	accepted.Pause()
	require.NoError(t, dialled.Send(make([]byte, 100)))
	testenv.Eventually(t, func() bool { return accepted.Stats().Undelivered == 1 })
	// The last of these finds no credit, so the flush cannot end before the abort.
	for range window {
		sendAlone(t, dialled, nil)
	}
	results := make(chan error, 2)
	require.NoError(t, dialled.FlushFunc(func(err error) {
		assert.Empty(t, client.Closed, "a result after OnClose")
		results <- err
	}))
	require.NoError(t, dialled.Send(make([]byte, 5000)))
	go func() { results <- dialled.SendContext(testenv.Context(t), nil) }()

	cause := errors.New("had enough")
	dialled.Abort(cause)
	dialled.Abort(errors.New("second thoughts"))
	for _, err := range []error{testenv.Receive(t, results), testenv.Receive(t, results), testenv.Receive(t, client.Closed)} {
		require.ErrorIs(t, err, cause)
		require.ErrorIs(t, err, qpactor.ErrAborted)
	}
	accepted.Resume()
	require.ErrorIs(t, testenv.Receive(t, server.Closed), qpactor.ErrReset)
	assert.NotEmpty(t, server.Messages, "what had arrived is still delivered")
}

func TestACloseThatThePeerBlocksEndsByItself(t *testing.T) {
	l, client := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	dialled, accepted := rig.Connect(t, l, qpactor.Config{CloseTimeout: 200 * time.Millisecond, RecvDepth: 4}, client.Handler(), qpactor.Handler{})
	accepted.Pause()
	for range 10 {
		require.NoError(t, dialled.Send(make([]byte, dialled.FrameSize())))
	}
	require.NoError(t, dialled.Close())
	err := testenv.Receive(t, client.Closed)
	require.ErrorIs(t, err, qpactor.ErrStalled)
	assert.ErrorContains(t, err, "Config.CloseTimeout")
}

func TestIdleConnectionsCloseOnlyWhenAskedTo(t *testing.T) {
	l, ends, release := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), make(chan struct{})
	defer close(release)
	timeout := time.Duration(testenv.Scale(400, 2000)) * time.Millisecond
	stuck := ends.Handler()
	stuck.OnMessage = func(*qpactor.Conn, qpactor.Message) { <-release }
	healthy, _ := rig.Connect(t, l, qpactor.Config{PeerTimeout: timeout}, ends.Handler(), stuck)
	require.NoError(t, healthy.Send(nil))

	idler, server := rig.NewRecorder(), rig.NewRecorder()
	rig.Dial(t, l, rig.Listen(t, l, qpactor.Config{}, server.Handler()), qpactor.Config{IdleTimeout: 2 * timeout, PeerTimeout: timeout}, idler.Handler())
	require.ErrorIs(t, testenv.Receive(t, idler.Closed), qpactor.ErrIdle)
	require.NoError(t, testenv.Receive(t, server.Closed))
	assert.Empty(t, ends.Closed, "pings need neither traffic nor a free handler")
	require.NoError(t, healthy.Send(nil))
}

func TestShutdownUnderTrafficEndsEverythingAndFreesThePort(t *testing.T) {
	clients, conns, address := rig.NewLoop(t, loop.Config{}), testenv.Scale(64, 34), testenv.ListenAddr()
	for round := range testenv.Scale(100, 4) {
		server, err := loop.New(loop.Config{})
		require.NoError(t, err)
		// The deadline runs from the start of the shutdown.
		ctx, cancel := context.WithCancel(t.Context())
		var closes, fromHandler atomic.Int32
		onClose := func(_ *qpactor.Conn, err error) {
			assert.NoError(t, err)
			closes.Add(1)
		}
		ln, err := qpactor.Listen(server, address, qpactor.Config{SharedRecvDepth: -(round % 2), RecvSize: 256}, qpactor.Handler{
			OnClose: onClose,
			OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				rig.Echo(c, m)
				if fromHandler.CompareAndSwap(1, 2) {
					server.BeginShutdown(ctx)
				}
			},
		})
		require.NoError(t, err)
		address = ln.Addr().String()
		all := make([]*qpactor.Conn, conns)
		inParallel(conns, func(i int) {
			all[i] = rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo, OnClose: onClose})
		})
		for _, c := range all {
			require.NoError(t, errors.Join(c.Send(nil), c.Send(make([]byte, 600))))
		}
		deadline := time.AfterFunc(time.Duration(testenv.Scale(2, 30))*time.Second, cancel)
		if round%4 < 2 {
			require.NoError(t, server.Shutdown(ctx))
		} else {
			fromHandler.Store(1)
		}
		testenv.Receive(t, server.Done())
		deadline.Stop()
		cancel()
		testenv.Eventually(t, func() bool { return int(closes.Load()) == 2*conns })
		stats := server.Stats()
		require.EqualValues(t, conns, stats.Closed.Clean)
		require.Zero(t, stats.BuffersInUse)
		require.Zero(t, stats.RegisteredBytes)
		_, err = qpactor.Dial(t.Context(), server, address, qpactor.Config{}, qpactor.Handler{})
		require.ErrorIs(t, err, loop.ErrClosed)
	}
}

func TestShutdownAbortsWhatIsLeftAtItsDeadline(t *testing.T) {
	server, clients, ends, opened := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), make(chan *qpactor.Conn, 1)
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnClose: ends.Handler().OnClose, OnOpen: func(c *qpactor.Conn) { opened <- c }})
	rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{}).Pause()
	require.NoError(t, testenv.Receive(t, opened).Send(make([]byte, 8<<20)))
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := server.Shutdown(ctx); assert.ErrorIs(t, err, context.DeadlineExceeded) {
		err = testenv.Receive(t, ends.Closed)
		require.ErrorIs(t, err, loop.ErrClosed)
		require.ErrorIs(t, err, qpactor.ErrAborted)
	}
}
