//go:build linux

package qpactor_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestGatheredMessagesArriveWholeFromManySenders(t *testing.T) {
	const senders = 3
	rounds := testenv.Scale(150, 12)
	for name, config := range map[string]qpactor.Config{
		"managed": {}, "small frames and no inline data": {RecvSize: 300, InlineSize: -1}, "raw": {Raw: true, RecvSize: 128 << 10, RecvDepth: 64},
	} {
		t.Run(name, func(t *testing.T) {
			l, longest := rig.NewLoop(t, loop.Config{}), min(max(config.RecvSize, 300)*20, 15_000)
			c, _ := rig.Connect(t, l, config, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				qpactor.State[[senders]chan []byte](c)[m.Data[0]] <- bytes.Clone(m.Data)
			}}, qpactor.Handler{OnMessage: rig.Echo})
			echoes, source := qpactor.State[[senders]chan []byte](c), testenv.Pattern(1, 2*longest)
			region := register(t, c.Memory(), source, 0)
			for i := range echoes {
				echoes[i] = make(chan []byte, 1)
			}
			var group sync.WaitGroup
			for sender := range senders {
				group.Go(func() {
					random := rand.New(rand.NewPCG(1, uint64(sender)))
					for range rounds {
						want := []byte{byte(sender)}
						parts := []qpactor.Buffer{qpactor.Bytes([]byte{byte(sender)})}
						for range random.IntN(8) {
							start, size := random.IntN(longest), random.IntN([]int{1, 20, 200, longest}[random.IntN(4)])
							part, data := region.Buffer(start, size), source[start:start+size]
							switch random.IntN(3) {
							case 0:
								part = qpactor.Bytes(data)
							case 1:
								var err error
								part, err = c.Memory().NewBuffer(size)
								assert.NoError(t, err)
								copy(part.Bytes(), data)
							}
							parts, want = append(parts, part), append(want, data...)
						}
						assert.NoError(t, c.SendPartsContext(testenv.Context(t), parts...))
						assert.True(t, bytes.Equal(want, testenv.Receive(t, echoes[sender])))
					}
				})
			}
			group.Wait()
		})
	}
}

func TestAGatherTakesAllItsBuffersOrNone(t *testing.T) {
	inbox := rig.NewRecorder()
	c, _ := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	good, stale := rig.ReadBuffer(t, c, 200), rig.ReadBuffer(t, c, 200)
	want := testenv.Pattern(1, 200)
	copy(good.Bytes(), want)
	stale.Release()
	require.ErrorIs(t, c.SendParts(good, stale), qpactor.ErrReleased)
	require.ErrorIs(t, c.SendParts(make([]qpactor.Buffer, qpactor.MaxParts+1)...), qpactor.ErrTooLarge)
	require.Zero(t, c.Stats().QueuedBytes)

	require.NoError(t, c.SendParts(good.Slice(100, 200), good.Slice(0, 100)))
	assert.Nil(t, good.Bytes())
	assert.Equal(t, append(want[100:200:200], want[:100]...), testenv.Receive(t, inbox.Messages))
	require.NoError(t, c.SendParts())
	assert.Empty(t, testenv.Receive(t, inbox.Messages))
}

func TestADatagramComesFromPartsOrARegion(t *testing.T) {
	l, got, want := rig.NewLoop(t, loop.Config{}), make(chan []byte, 1), testenv.Pattern(1, 900)
	from := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
	to := rig.PeerOf(t, from, rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { got <- bytes.Clone(d.Data) },
	}))
	region := register(t, from.Memory(), want, 0)
	for _, parts := range [][]qpactor.Buffer{{region.Buffer(0, 900)}, {qpactor.Bytes(want[:9]), region.Buffer(9, 891)}} {
		require.NoError(t, from.SendPartsContext(testenv.Context(t), to, parts...))
		assert.Equal(t, want, testenv.Receive(t, got))
	}
	require.NoError(t, from.SendImmediateContext(testenv.Context(t), to, want, 1))
	assert.Equal(t, want, testenv.Receive(t, got))
}

func TestTheReceiverChoosesWhereALargeMessageGoes(t *testing.T) {
	// Some fit the window, and so have all arrived before their place is chosen.
	sizes := []int{8193, 100, 100_000, testenv.Scale(3<<20, 600<<10), 20_000, 20_001, 400_000}
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		l, seen := rig.NewLoop(t, config), make(chan int, len(sizes))
		region, next := register(t, rig.MemoryOn(t, l), make([]byte, 3<<20), 0), 0
		c, _ := rig.Connect(t, l, qpactor.Config{RecvSize: 8192}, qpactor.Handler{}, qpactor.Handler{
			OnLargeMessage: func(_ *qpactor.Conn, size int, first []byte) qpactor.Buffer {
				assert.Equal(t, sizes[next], size)
				assert.Equal(t, testenv.Pattern(next, size)[:8192], first)
				if size == 20_001 {
					return qpactor.Buffer{}
				}
				return region.Buffer(0, 3<<20)
			},
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
				assert.True(t, bytes.Equal(testenv.Pattern(next, sizes[next]), m.Data), "message %d", next)
				assert.Equal(t, len(m.Data) > 8192 && len(m.Data) != 20_001, &m.Data[0] == &region.Bytes()[0], "message %d", next)
				seen <- next
				next++
			},
		})
		for i, size := range sizes {
			require.NoError(t, c.SendContext(testenv.Context(t), testenv.Pattern(i, size)))
		}
		for i := range sizes {
			require.Equal(t, i, testenv.Receive(t, seen))
		}
		testenv.Eventually(t, func() bool { return region.Revoke() == nil })
	})
}

func TestAPlaceIsGivenBackBeforeOnClose(t *testing.T) {
	const size = 4 << 20
	for want, length := range map[string]int{"aborted": size, "it has 9 bytes, and the message": 9} {
		l, closed := rig.NewLoop(t, loop.Config{}), make(chan error, 1)
		region := register(t, rig.MemoryOn(t, l), make([]byte, size), 0)
		c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{
			OnLargeMessage: func(c *qpactor.Conn, _ int, _ []byte) qpactor.Buffer {
				assert.NoError(t, c.Do(func() { c.Abort(nil) }))
				return region.Buffer(0, length)
			},
			OnClose: func(_ *qpactor.Conn, err error) {
				assert.NoError(t, region.Revoke())
				closed <- err
			},
		})
		require.NoError(t, c.Send(make([]byte, size)))
		assert.ErrorContains(t, testenv.Receive(t, closed), want)
	}
}

func TestTheRepliesOfOneCallAreTakenUpToMaxMessageSize(t *testing.T) {
	size, replies := testenv.Scale(4<<20, 128<<10), rig.NewRecorder()
	config := qpactor.Config{MaxMessageSize: 8 * size, HighWater: size / 4}
	taken, reply := make(chan int, 2), make([]byte, size)
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{Inline: true}), config, replies.Handler(), qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, _ qpactor.Message) {
			n := 0
			for n < 100 && c.Send(reply) == nil {
				n++
			}
			taken <- n
		},
	})
	c.Pause()
	require.NoError(t, c.Send(nil))
	require.NoError(t, c.Send(nil))
	require.Equal(t, 8, testenv.Receive(t, taken))
	testenv.Eventually(t, func() bool { return server.Stats().Undelivered == 1 && server.Stats().Receiving == qpactor.WaitReplies })
	require.Empty(t, taken)
	c.Resume()
	require.Equal(t, 8, testenv.Receive(t, taken))
	for range 16 {
		require.Len(t, testenv.Receive(t, replies.Messages), size)
	}
}

func TestThoseWhoWaitForRoomAreServedInTurn(t *testing.T) {
	const bulkSenders = 4
	size := testenv.Scale(2<<20, 64<<10)
	// A narrow window makes each turn long beside the delays of the scheduler.
	config := qpactor.Config{HighWater: size / 2, RecvSize: 8 << 10, RecvDepth: 4}
	c, _ := rig.Connect(t, rig.NewLoop(t, loop.Config{}), config, qpactor.Handler{}, qpactor.Handler{})
	ctx, bulk := testenv.Context(t), make([]byte, size)
	var accepted atomic.Int64
	var stop atomic.Bool
	var group sync.WaitGroup
	for range bulkSenders {
		group.Go(func() {
			for !stop.Load() && assert.NoError(t, c.SendContext(ctx, bulk)) {
				accepted.Add(1)
				assert.Less(t, c.Stats().QueuedBytes, 2*size, "a waiter took room that was not there")
			}
		})
	}
	// A send that is in line is passed by nobody. The test's own goroutine can be late on either side of it.
	rounds, overtaken := testenv.Scale(21, 7), []int64{}
	for range rounds {
		before := accepted.Load()
		require.NoError(t, c.SendContext(ctx, bulk[:64]))
		overtaken = append(overtaken, accepted.Load()-before)
	}
	slices.Sort(overtaken)
	assert.LessOrEqual(t, overtaken[rounds*3/4], int64(bulkSenders+1), "%v", overtaken)

	// A send that cannot wait gets its turn too.
	testenv.Eventually(t, func() bool { return c.Send(nil) == nil })
	stop.Store(true)
	group.Wait()
}
