package qpactor_test

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// inOrder checks that each connection's messages count up from 0, and reports when one has total.
func inOrder(t *testing.T, total int, complete chan<- *qpactor.Conn) func(*qpactor.Conn, qpactor.Message) {
	type next int
	return func(c *qpactor.Conn, m qpactor.Message) {
		n := qpactor.State[next](c)
		if got := numberOf(m.Data); got != int(*n) {
			assert.Fail(t, "out of order", "got %d, want %d", got, *n)
			c.Abort(nil)
		}
		*n++
		if int(*n) == total {
			complete <- c
		}
	}
}

func TestTinyQueuesCarryEverythingBothWays(t *testing.T) {
	for name, shared := range map[string]int{"shared receives": 0, "own receives": -1} {
		t.Run(name, func(t *testing.T) {
			l, total := rig.NewLoop(t, loop.Config{}), testenv.Scale(100_000, 1000)
			complete := make(chan *qpactor.Conn, 2)
			handler := qpactor.Handler{OnMessage: inOrder(t, total, complete)}
			config := qpactor.Config{SendDepth: 4, RecvDepth: 4, SharedRecvDepth: shared, HighWater: 16 << 10}
			client, server := rig.Connect(t, l, config, handler, handler)
			remote := rig.Expose(t, server.Memory(), 512, qpactor.AllowRead|qpactor.AllowWrite).Remote()
			var senders sync.WaitGroup
			for side, c := range []*qpactor.Conn{client, server} {
				b, offset := rig.ReadBuffer(t, c, 256), uint64(256*side)
				senders.Go(func() {
					ctx := testenv.Context(t)
					for i := 0; i < total && assert.NoError(t, c.SendContext(ctx, numbered(i))); i++ {
						if i%100 == 0 {
							// The limit is on a hang, not on the whole run.
							ctx = testenv.Context(t)
							assert.NoError(t, errors.Join(c.Read(ctx, b, remote, offset), c.Write(ctx, remote, offset, b)))
						}
					}
				})
			}
			senders.Wait()
			testenv.Receive(t, complete)
			testenv.Receive(t, complete)
		})
	}
}

func TestAStuckHandlerCannotDrainTheSharedQueue(t *testing.T) {
	testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
	const flood = 1000
	server, clients := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	release, complete := make(chan struct{}), make(chan *qpactor.Conn, 1)
	check := inOrder(t, flood, complete)
	address := rig.Listen(t, server, qpactor.Config{SharedRecvDepth: 64, RecvDepth: 256}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if len(m.Data) == 0 {
				rig.Echo(c, m)
				return
			}
			<-release
			check(c, m)
		},
	})
	replies := rig.NewRecorder()
	flooder, pinger := rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{}), rig.Dial(t, clients, address, qpactor.Config{}, replies.Handler())
	for i := range flood {
		sendAlone(t, flooder, numbered(i))
		if i%10 == 0 {
			require.NoError(t, pinger.Send(nil))
			testenv.Receive(t, replies.Messages)
		}
	}
	testenv.Eventually(t, func() bool { return flooder.Stats().Sending == qpactor.WaitCredits })
	require.NoError(t, rig.Dial(t, clients, address, qpactor.Config{}, replies.Handler()).Send(nil))
	testenv.Receive(t, replies.Messages)
	assert.Positive(t, server.Stats().ReceiveShortages)
	close(release)
	testenv.Receive(t, complete)
}

func TestASlowSubscriberSlowsOnlyItself(t *testing.T) {
	const subscribers, highWater, size, window, frameSize = 20, 8 << 10, 200, 8, 1 << 10
	type published int
	total, l := testenv.Scale(5000, 200), rig.NewLoop(t, loop.Config{})
	publish := func(c *qpactor.Conn) {
		for n := qpactor.State[published](c); int(*n) < total; *n++ {
			if err := c.Send(append(numbered(int(*n)), make([]byte, size-8)...)); err != nil {
				assert.ErrorIs(t, err, qpactor.ErrWouldBlock)
				return
			}
		}
	}
	publishers, complete := make(chan *qpactor.Conn, subscribers), make(chan *qpactor.Conn, subscribers)
	address := rig.Listen(t, l, qpactor.Config{HighWater: highWater}, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) { publishers <- c }, OnWritable: publish,
	})
	handler := qpactor.Handler{OnMessage: inOrder(t, total, complete)}
	slow, toSlow := rig.Dial(t, l, address, qpactor.Config{RecvDepth: window, RecvSize: frameSize}, handler), testenv.Receive(t, publishers)
	for range subscribers - 1 {
		rig.Dial(t, l, address, qpactor.Config{}, handler)
	}

	slow.Pause()
	require.NoError(t, toSlow.Do(func() { publish(toSlow) }))
	testenv.Eventually(t, func() bool {
		return toSlow.Stats().Sending == qpactor.WaitCredits
	})
	// The queue may have drained to just above the half at which OnWritable comes.
	filled := make(chan struct{})
	require.NoError(t, toSlow.Do(func() { publish(toSlow); close(filled) }))
	testenv.Receive(t, filled)
	stuck := toSlow.Stats()
	require.GreaterOrEqual(t, stuck.QueuedBytes, highWater)
	require.LessOrEqual(t, stuck.QueuedBytes, highWater+size+64)

	// Only now do the others begin, so each gets its whole stream while that one is stopped.
	for range subscribers - 1 {
		c := testenv.Receive(t, publishers)
		require.NoError(t, c.Do(func() { publish(c) }))
	}
	for range subscribers - 1 {
		require.NotSame(t, slow, testenv.Receive(t, complete))
	}
	assert.Equal(t, stuck.QueuedBytes, toSlow.Stats().QueuedBytes)
	assert.Equal(t, stuck.MessagesSent, toSlow.Stats().MessagesSent)
	assert.LessOrEqual(t, slow.Stats().Undelivered, window*frameSize/size)
	assert.Equal(t, qpactor.WaitResume, slow.Stats().Receiving)

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, toSlow.SendContext(ctx, numbered(-1)), context.DeadlineExceeded)
	slow.Resume()
	require.Same(t, slow, testenv.Receive(t, complete))
}

func TestRepliesHoldBackTheNextMessageInsteadOfFailing(t *testing.T) {
	const requests = 200
	l, replies, ticked := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), make(chan struct{})
	client, server := rig.Connect(t, l, qpactor.Config{HighWater: 16 << 10, RecvDepth: 4}, replies.Handler(), qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			assert.NoError(t, c.Send(append(bytes.Clone(m.Data), make([]byte, 900)...)))
		},
	})
	client.Pause()
	for i := range requests {
		require.NoError(t, client.Send(numbered(i)))
	}
	testenv.Eventually(t, func() bool {
		stats := server.Stats()
		return stats.Receiving == qpactor.WaitReplies && stats.Sending == qpactor.WaitCredits
	})
	require.ErrorIs(t, server.Send(nil), qpactor.ErrWouldBlock, "other output stops at the mark")
	server.AfterFunc(0, func() { close(ticked) })
	testenv.Receive(t, ticked)
	client.Resume()
	for i := range requests {
		require.Equal(t, i, numberOf(testenv.Receive(t, replies.Messages)))
	}
}

// seedEchoes connects two ends that both echo, and gives each messages of the sizes before either may start.
// An empty one is answered with three times the high-water mark.
func seedEchoes(t *testing.T, config qpactor.Config, sizes ...int) (echoes *atomic.Int64, ends chan error) {
	echoes, ends = new(atomic.Int64), make(chan error, 2)
	handler := qpactor.Handler{
		OnClose: func(_ *qpactor.Conn, err error) { ends <- err },
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if len(m.Data) > 0 {
				echoes.Add(1)
				rig.Echo(c, m)
				return
			}
			for range 3 * config.HighWater / 1000 {
				assert.NoError(t, c.Send(make([]byte, 1000)))
			}
		},
	}
	client, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), config, handler, handler)
	client.Pause()
	server.Pause()
	for _, size := range sizes {
		require.NoError(t, errors.Join(client.Send(make([]byte, size)), server.Send(make([]byte, size))))
	}
	client.Resume()
	server.Resume()
	return echoes, ends
}

func TestTwoEchoingPeersMakeProgressWhileTheirWindowsHoldAllThatCirculates(t *testing.T) {
	// The second message passes the mark, and all four fit in one window.
	echoes, ends := seedEchoes(t, qpactor.Config{HighWater: 4 << 10}, 3000, 3000)
	testenv.Eventually(t, func() bool { return echoes.Load() > 200 })
	assert.Empty(t, ends)
}

func TestTwoEchoingPeersThatHoldEachOtherBackEndAsStalled(t *testing.T) {
	// Messages share frames, so only small frames keep the two windows from holding all that circulates.
	config := qpactor.Config{HighWater: 16 << 10, RecvDepth: 4, RecvSize: 4 << 10, StallTimeout: 300 * time.Millisecond}
	_, ends := seedEchoes(t, config, 0)
	require.ErrorIs(t, errors.Join(testenv.Receive(t, ends), testenv.Receive(t, ends)), qpactor.ErrStalled)
}

// Two such ends would otherwise each sit on the credit that the other needs, until a ping asked for it.
func TestAHeldBackEndReturnsItsLastCreditWithoutBeingPinged(t *testing.T) {
	const none, window = -1, 4
	config := qpactor.Config{HighWater: 1000, RecvDepth: window, PeerTimeout: none, StallTimeout: none}
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{}), packingHello(), config, qpactor.Handler{OnMessage: rig.Echo})
	// This spends the connection's only credit, so that no reply can carry a credit back.
	require.NoError(t, c.Send(nil))
	peer.nextMessages()

	for range window {
		peer.send(packOf(make([]byte, config.HighWater)))
	}
	header, _ := peer.nextFrame()
	assert.Equal(t, wire.Control, header.Kind)
	assert.EqualValues(t, 1, header.Credits, "the first message was handled, and its reply holds back the others")
}

func TestRepliesThatAreNeverTakenEndAsStalled(t *testing.T) {
	l, ends := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	client, _ := rig.Connect(t, l, qpactor.Config{HighWater: 4 << 10, RecvDepth: 32, StallTimeout: 200 * time.Millisecond},
		qpactor.Handler{OnOpen: (*qpactor.Conn).Pause}, qpactor.Handler{
			OnMessage: func(c *qpactor.Conn, _ qpactor.Message) { _ = c.Send(make([]byte, 1<<20)) },
			OnClose:   ends.Handler().OnClose,
		})
	require.NoError(t, errors.Join(client.Send(nil), client.Send(nil)))
	require.ErrorIs(t, testenv.Receive(t, ends.Closed), qpactor.ErrStalled)
	assert.EqualValues(t, 1, l.Stats().Closed.Stalled)
}

func TestLargeMessagesAllArriveUnderASmallerReassemblyLimit(t *testing.T) {
	const senders = 8
	size := testenv.Scale(64<<20, 1<<20)
	server := rig.NewLoop(t, loop.Config{ReassemblyLimit: int64(size / 4), MemoryLimit: 8 << 20})
	clients, sent, arrived := rig.NewLoop(t, loop.Config{MemoryLimit: 8 << 20}), testenv.Pattern(1, size), make(chan bool, senders)
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { arrived <- bytes.Equal(sent, m.Data) },
	})
	inParallel(senders, func(int) {
		assert.NoError(t, rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{}).Send(sent))
	})
	// Beyond the limit: one message, two more if senders count as slow, and what the others bring unasked.
	bound := int64(size/4 + 3*size + senders*min(size/8, 2<<20))
	testenv.Eventually(t, func() bool {
		assert.LessOrEqual(t, server.Stats().ReassemblyBytes, bound)
		return len(arrived) == senders
	})
	for range senders {
		require.True(t, <-arrived)
	}
}

func TestRetainedMessagesOutliveTheirCallbackAndTheirLoop(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, _ *loop.Loop, config qpactor.Config) {
		l, err := loop.New(loop.Config{})
		require.NoError(t, err)
		kept, late := make(chan qpactor.Buffer, 1), make(chan qpactor.Message, 100)
		replies := rig.NewRecorder()
		client, server := rig.Connect(t, l, config, replies.Handler(), qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			kept <- m.Retain()
			late <- m
		}})
		var all []qpactor.Buffer
		for i := range 100 {
			require.NoError(t, client.Send(testenv.Pattern(i, 10*i)))
			all = append(all, testenv.Receive(t, kept))
		}
		require.NoError(t, server.SendBuffer(all[99]))
		require.Equal(t, testenv.Pattern(99, 990), testenv.Receive(t, replies.Messages))
		require.NoError(t, l.Shutdown(testenv.Context(t)))
		assert.Panics(t, func() { (<-late).Retain() })
		for i, b := range all[:99] {
			require.Equal(t, testenv.Pattern(i, 10*i), b.Bytes())
			require.True(t, b.Release())
		}
		assert.Zero(t, l.Stats().BuffersInUse)
	})
}

func TestAMessageMadeByHandCanBeRetained(t *testing.T) {
	data := []byte("for a unit test")
	for _, b := range []qpactor.Buffer{qpactor.Message{Data: data}.Retain(), qpactor.Datagram{Data: data}.Retain()} {
		assert.Equal(t, data, b.Bytes())
		assert.True(t, b.Release())
	}
}

func TestARawPeerIsHeldBackOrToldOfItsOverrun(t *testing.T) {
	const total = 100
	l, complete, ends := rig.NewLoop(t, loop.Config{}), make(chan *qpactor.Conn, 1), rig.NewRecorder()
	client, server := rig.Connect(t, l, qpactor.Config{Raw: true, RecvDepth: 4}, qpactor.Handler{},
		qpactor.Handler{OnMessage: inOrder(t, total, complete), OnClose: ends.Handler().OnClose})
	server.Pause()
	for i := 0; i < total && client.Send(numbered(i)) == nil; i++ {
	}
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapWaitsForReceive) {
		testenv.Eventually(t, func() bool { return server.Stats().Undelivered == 4 })
		server.Resume()
		testenv.Receive(t, complete)
		return
	}
	testenv.Eventually(t, func() bool { return server.Send(nil) != nil && l.Stats().Conns == 1 })
	server.Resume()
	require.ErrorContains(t, testenv.Receive(t, ends.Closed), "receive overrun")
}

func TestARawMessageLargerThanTheReceiveSaysSo(t *testing.T) {
	l, ends := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	client, _ := rig.Connect(t, l, qpactor.Config{Raw: true, RecvSize: 100}, qpactor.Handler{}, ends.Handler())
	require.NoError(t, client.Send(make([]byte, 101)))
	err := testenv.Receive(t, ends.Closed)
	require.ErrorIs(t, err, qpactor.ErrTooLarge)
	assert.ErrorContains(t, err, "Config.RecvSize")
}
