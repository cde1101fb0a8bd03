//go:build linux

package qpactor_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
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
)

// These tests try how large messages share loop.Config.ReassemblyLimit.

const (
	kib = 1 << 10
	mib = 1 << 20
	// largestFrame is what a sender brings of a message before it has a turn.
	largestFrame = 32 * kib
)

// sharedSource returns data as a buffer that any number of the loop's connections can send without a copy.
func sharedSource(t *testing.T, l *loop.Loop, data []byte) qpactor.Buffer {
	t.Helper()
	return register(t, rig.MemoryOn(t, l), data, 0).Buffer(0, len(data))
}

func sendOnEach(t *testing.T, conns []*qpactor.Conn, message qpactor.Buffer) {
	t.Helper()
	for _, c := range conns {
		require.NoError(t, c.SendBuffer(message))
	}
}

func TestACrowdOfLargeMessagesStaysNearTheReassemblyLimit(t *testing.T) {
	type form struct {
		name    string
		loops   int
		inline  bool
		handler qpactor.Handler
	}
	declines := func(*qpactor.Conn, int, []byte) qpactor.Buffer { return qpactor.Buffer{} }
	for _, f := range testenv.Forms(
		form{name: "workers", loops: 1},
		form{name: "inline", loops: 1, inline: true},
		form{name: "a group", loops: 2},
		form{name: "no place is chosen", loops: 1, handler: qpactor.Handler{OnLargeMessage: declines}},
	) {
		t.Run(f.name, func(t *testing.T) {
			senders, size := testenv.Scale(60, 20), testenv.Scale(3*mib, 512*kib)
			limit, sent := 4*size, testenv.Pattern(1, size)
			servers := rig.NewGroup(t, f.loops, loop.Config{ReassemblyLimit: int64(limit), Inline: f.inline})
			var arrived atomic.Int32
			f.handler.OnMessage = func(_ *qpactor.Conn, m qpactor.Message) {
				kept := m.Retain()
				assert.True(t, bytes.Equal(sent, kept.Bytes()))
				kept.Release()
				arrived.Add(1)
			}
			ln, err := qpactor.ListenGroup(servers, testenv.ListenAddr(), qpactor.Config{}, f.handler)
			require.NoError(t, err)
			clients := rig.NewLoop(t, loop.Config{})
			sendOnEach(t, dialBadPeers(t, clients, senders, ln.Addr().String(), qpactor.Config{}), sharedSource(t, clients, sent))

			var peak int64
			testenv.Eventually(t, func() bool {
				for _, l := range servers.Loops() {
					peak = max(peak, l.Stats().ReassemblyBytes)
				}
				return int(arrived.Load()) == senders
			})
			// Beyond the limit is what was sent without a turn, and one message. On a busy machine senders are slow, which adds more.
			unasked, ofSlowSenders := limit/4+senders*largestFrame, limit/2+2*size
			assert.LessOrEqual(t, peak, int64(limit+unasked+size+ofSlowSenders))
		})
	}
}

func TestFinishedMessagesCountUntilTheirHandlersReturn(t *testing.T) {
	const senders, room = 24, 4
	size := testenv.Scale(mib, 256*kib)
	server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: int64(room * size)}), rig.NewLoop(t, loop.Config{})
	entered, release := make(chan struct{}, senders), make(chan struct{})
	letGo := sync.OnceFunc(func() { close(release) })
	defer letGo()
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) {
		entered <- struct{}{}
		<-release
	}})
	sendOnEach(t, dialBadPeers(t, clients, senders, address, qpactor.Config{}), sharedSource(t, clients, make([]byte, size)))
	testenv.Eventually(t, func() bool {
		return len(entered) > 0 && len(entered)+int(server.Stats().ReassemblyShortages) >= senders
	})
	assert.Less(t, len(entered), senders/2)
	letGo()
	for range senders {
		testenv.Receive(t, entered)
	}
}

func TestPausedConnectionsLeaveHalfOfTheReassemblyLimitToOthers(t *testing.T) {
	const senders = 12
	size := testenv.Scale(mib, 256*kib)
	server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: int64(4 * size)}), rig.NewLoop(t, loop.Config{})
	paused, got := make(chan *qpactor.Conn, senders), rig.NewRecorder()
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnMessage: got.Handler().OnMessage, OnOpen: func(c *qpactor.Conn) {
		c.Pause()
		paused <- c
	}})
	conns := dialBadPeers(t, clients, senders, address, qpactor.Config{})
	testenv.Eventually(t, func() bool { return len(paused) == senders })
	sendOnEach(t, conns, sharedSource(t, clients, make([]byte, size)))

	requireServed(t, clients, rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo}), size)
	assert.LessOrEqual(t, server.Stats().MessagesReceived, uint64(2+1), "two for the paused, and the echo")
	for range senders {
		(<-paused).Resume()
	}
	for range senders {
		require.Len(t, testenv.Receive(t, got.Messages), size)
	}
}

func addressSpace(t *testing.T) (pages int64) {
	t.Helper()
	text, err := os.ReadFile("/proc/self/statm")
	require.NoError(t, err)
	_, err = fmt.Sscan(string(text), &pages)
	require.NoError(t, err)
	return pages * int64(os.Getpagesize())
}

func TestMessagesThatWaitTakeNoAddressSpace(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("this cannot differ by stack")
	}
	const senders, size = 100, 33 * mib
	server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: 2 * size}), rig.NewLoop(t, loop.Config{})
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{})
	conns, source := dialBadPeers(t, clients, senders, address, qpactor.Config{}), sharedSource(t, clients, make([]byte, size))
	before, peak := addressSpace(t), int64(0)
	sendOnEach(t, conns, source)
	testenv.Eventually(t, func() bool {
		peak = max(peak, addressSpace(t))
		return server.Stats().MessagesReceived > 2
	})
	// Each new thread takes tens of megabytes too.
	assert.Less(t, peak-before, int64(senders*size/3))
}

func TestSendersBehindASlowLinkSlowOnlyThemselves(t *testing.T) {
	const limit, fastSenders, fastSize = 4 * mib, 24, 600 * kib
	type form struct{ senders, size int }
	for _, slow := range testenv.Forms(form{4, 3 * mib}, form{1, 2 * limit}) {
		t.Run(fmt.Sprintf("%d of %d MiB", slow.senders, slow.size/mib), func(t *testing.T) {
			t.Parallel()
			server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: limit}), rig.NewLoop(t, loop.Config{})
			sent := testenv.Pattern(2, slow.size)
			var slowArrived, fastArrived atomic.Int32
			// A narrow window keeps the messages that are on their way small beside the limit.
			address := rig.Listen(t, server, qpactor.Config{RecvDepth: 8}, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
				if len(m.Data) == fastSize {
					fastArrived.Add(1)
				} else if assert.True(t, bytes.Equal(sent, m.Data)) {
					slowArrived.Add(1)
				}
			}})
			link, source := testenv.NewRelay(t, address), sharedSource(t, clients, sent)
			slowConns, fastConns := dialBadPeers(t, clients, slow.senders, link.Addr, qpactor.Config{}), dialBadPeers(t, clients, fastSenders, address, qpactor.Config{})
			// The link gets worse once the slow messages have used up the limit.
			link.Throttle(mib)
			sendOnEach(t, slowConns, source)
			testenv.Eventually(t, func() bool { s := server.Stats(); return s.ReassemblyBytes >= limit || s.ReassemblyShortages > 0 })
			link.Throttle(100 * kib)

			rounds := testenv.Scale(4, 1)
			inParallel(fastSenders, func(i int) {
				for range rounds {
					assert.NoError(t, fastConns[i].SendPartsContext(testenv.Context(t), source.Slice(0, fastSize)))
				}
			})
			// A message of the slow ones' own size has to pass them too.
			requireServed(t, clients, rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo}), slow.size)
			testenv.Eventually(t, func() bool { return int(fastArrived.Load()) == rounds*fastSenders })
			assert.Zero(t, slowArrived.Load(), "the others waited for the slow link")

			link.Throttle(0)
			testenv.Eventually(t, func() bool { return int(slowArrived.Load()) == slow.senders })
			assert.Zero(t, server.Stats().Closed.Stalled)
		})
	}
}

func TestPeersThatDawdleInsideAMessageDoNotHoldUpTheRest(t *testing.T) {
	const limit, window, payload = mib, 24, 8 * kib
	for name, bad := range map[string]struct {
		peers, claim, frames int
		trickles             bool
	}{
		"a claim alone":           {peers: badPeers(), claim: 64 * mib},
		"the start of a message":  {peers: badPeers(), claim: 2 * limit, frames: 2},
		"more than the limit":     {peers: 8, claim: 200 * kib, frames: 20},
		"a trickle":               {peers: 8, claim: 200 * kib, frames: 20, trickles: true},
		"a trickle of a huge one": {peers: 8, claim: 64 * mib, frames: 20, trickles: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: limit}), rig.NewLoop(t, loop.Config{})
			address := rig.Listen(t, server, patient(qpactor.Config{RecvDepth: window, RecvSize: payload}), qpactor.Handler{OnMessage: rig.Echo})
			peers, offset := dialBadPeers(t, clients, bad.peers, address, impostor(1, 1)), 1
			sendMore := func(size int) {
				for _, c := range peers {
					// The server may have ended it.
					_ = c.Send(frame(wire.Header{Kind: wire.More, Value: uint32(offset)}, size))
				}
				offset += size
			}
			for _, c := range peers {
				require.NoError(t, c.Send(frame(wire.Header{Kind: wire.Begin, Value: uint32(bad.claim)}, 1)))
			}
			for range bad.frames {
				sendMore(payload)
			}
			testenv.Eventually(t, func() bool { return server.Stats().ReassemblyBytes >= int64(bad.peers*offset) })

			ctx, stop := context.WithCancel(t.Context())
			var trickle sync.WaitGroup
			defer trickle.Wait()
			defer stop()
			trickle.Go(func() {
				// Those that get a turn get credits, and the others end for want of them.
				for ; bad.trickles && ctx.Err() == nil; time.Sleep(700 * time.Millisecond) {
					sendMore(1)
				}
			})
			for _, size := range []int{100, 200 * kib, 2 * limit} {
				requireServed(t, clients, address, size)
			}
		})
	}
}

func TestASenderThatWaitsItsTurnIsNotTakenForStalled(t *testing.T) {
	const size, limit = 256 * kib, 900 * time.Millisecond
	send := func(c *qpactor.Conn) { assert.NoError(t, c.Send(make([]byte, size))) }
	for name, f := range map[string]struct {
		config qpactor.Config
		// begin makes the client send.
		begin func(client, server *qpactor.Conn)
	}{
		"it closes": {qpactor.Config{CloseTimeout: limit}, func(client, _ *qpactor.Conn) {
			send(client)
			_ = client.Close()
		}},
		"its receiver closes": {qpactor.Config{CloseTimeout: limit}, func(client, server *qpactor.Conn) {
			send(client)
			_ = server.Close()
		}},
		"it replies":   {qpactor.Config{StallTimeout: limit, HighWater: kib}, func(_, server *qpactor.Conn) { _ = server.Send(nil) }},
		"it must move": {qpactor.Config{IdleTimeout: limit}, func(client, _ *qpactor.Conn) { send(client) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// A stuck handler has the only turn, until the budget gives up on it.
			servers, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: size}), rig.NewLoop(t, loop.Config{})
			stuck := make(chan struct{})
			send(rig.Dial(t, clients, rig.Listen(t, servers, qpactor.Config{}, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) {
				stuck <- struct{}{}
				<-t.Context().Done()
			}}), qpactor.Config{}, qpactor.Handler{}))
			testenv.Receive(t, stuck)

			f.config.RecvDepth = 2
			opened, ends := make(chan *qpactor.Conn, 1), make(chan error, 2)
			arrived, onClose := make(chan error, 1), func(_ *qpactor.Conn, err error) { ends <- err }
			client := rig.Dial(t, clients, rig.Listen(t, servers, f.config, qpactor.Handler{
				OnOpen: func(c *qpactor.Conn) { opened <- c }, OnClose: onClose,
				OnMessage: func(c *qpactor.Conn, _ qpactor.Message) { arrived <- c.Close() },
			}), f.config, qpactor.Handler{OnMessage: func(c *qpactor.Conn, _ qpactor.Message) { send(c) }, OnClose: onClose})
			f.begin(client, testenv.Receive(t, opened))
			require.NoError(t, testenv.Receive(t, ends))
			require.NoError(t, testenv.Receive(t, ends))
			assert.Len(t, arrived, 1)
			assert.EqualValues(t, 1, servers.Stats().ReassemblyShortages)
		})
	}
}

func TestAMessageShowsNothingOfTheOneThatHadItsMemoryBefore(t *testing.T) {
	l, checked := rig.NewLoop(t, loop.Config{}), make(chan struct{})
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
		kept := m.Retain()
		for _, data := range [][]byte{m.Data, kept.Bytes()} {
			assert.Equal(t, cap(data), bytes.Count(data[:cap(data)], data[:1]))
		}
		kept.Release()
		checked <- struct{}{}
	}})
	for i, size := range []int{64 * kib, 40 * kib, 256 * kib, 230 * kib} {
		require.NoError(t, rig.Dial(t, l, address, qpactor.Config{}, qpactor.Handler{}).Send(bytes.Repeat([]byte{byte(1 + i)}, size)))
		testenv.Receive(t, checked)
	}
}

// Were their messages let in one after the other, the last in line would wait for a minute.
func TestConnectionsThatArePausedInLineLetOthersPass(t *testing.T) {
	const senders, size = 32, 80 * kib
	server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: size}), rig.NewLoop(t, loop.Config{})
	opened, got, release := make(chan *qpactor.Conn, senders), rig.NewRecorder(), make(chan struct{})
	letGo := sync.OnceFunc(func() { close(release) })
	defer letGo()
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) { opened <- c },
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			got.Handler().OnMessage(c, m)
			<-release
		},
	})
	sendOnEach(t, dialBadPeers(t, clients, senders, address, qpactor.Config{}), sharedSource(t, clients, make([]byte, size)))
	testenv.Eventually(t, func() bool { return len(got.Messages)+int(server.Stats().ReassemblyShortages) >= senders })
	var paused []*qpactor.Conn
	for range senders {
		c := testenv.Receive(t, opened)
		c.Pause()
		paused = append(paused, c)
	}
	letGo()

	requireServed(t, clients, rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo}), size)
	for _, c := range paused {
		c.Resume()
	}
	for range senders {
		require.Len(t, testenv.Receive(t, got.Messages), size)
	}
}

func TestHandlersThatPauseAndGoOnWorkingStayWithinTheReassemblyLimit(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("this cannot differ by stack")
	}
	t.Parallel()
	const senders, size = 16, 256 * kib
	server, clients := rig.NewLoop(t, loop.Config{ReassemblyLimit: size}), rig.NewLoop(t, loop.Config{})
	var entered atomic.Int32
	address := rig.Listen(t, server, qpactor.Config{}, qpactor.Handler{OnMessage: func(c *qpactor.Conn, _ qpactor.Message) {
		c.Pause()
		entered.Add(1)
		<-t.Context().Done()
		c.Resume()
	}})
	sendOnEach(t, dialBadPeers(t, clients, senders, address, qpactor.Config{}), sharedSource(t, clients, make([]byte, size)))
	assert.Never(t, func() bool { return entered.Load() > senders/2 }, time.Second, 10*time.Millisecond)
}
