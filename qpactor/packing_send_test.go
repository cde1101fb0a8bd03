package qpactor_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// spendCredit uses up a window of one, so that all that c sends waits for the peer's grant.
func spendCredit(t *testing.T, peer *scriptedPeer, c *qpactor.Conn) {
	t.Helper()
	require.NoError(t, c.Send(nil))
	require.Len(t, peer.nextMessages(), 1)
}

// requireFrames repeats an exchange until it takes at most so many frames. The first
// ones may take more, since messages go singly while memory is being registered for their packs.
func requireFrames(t *testing.T, most int, exchange func() (frames int), about ...any) {
	t.Helper()
	ctx, frames := testenv.Context(t), exchange()
	for frames > most && ctx.Err() == nil && !t.Failed() {
		frames = exchange()
	}
	require.LessOrEqual(t, frames, most, about...)
}

func sendAll(t *testing.T, c *qpactor.Conn, messages [][]byte) {
	t.Helper()
	for _, m := range messages {
		assert.NoError(t, c.Send(m))
	}
}

func TestMessagesThatWaitShareFrames(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	for name, send := range map[string]func(*qpactor.Conn, []byte) error{
		"Send":        (*qpactor.Conn).Send,
		"SendContext": func(c *qpactor.Conn, m []byte) error { return c.SendContext(t.Context(), m) },
		"SendParts":   func(c *qpactor.Conn, m []byte) error { return c.SendParts(qpactor.Bytes(m[:3]), qpactor.Bytes(m[3:])) },
		"SendBuffer": func(c *qpactor.Conn, m []byte) error {
			b, err := c.Memory().NewBuffer(len(m))
			copy(b.Bytes(), m)
			return errors.Join(err, c.SendBuffer(b))
		},
	} {
		peer, c := connectScripted(t, l, packingHello(), qpactor.Config{}, qpactor.Handler{})
		for _, size := range []int{8, 64, 200, 1000} {
			const count = 24
			messages := numberedUpTo(count, size)
			perFrame := int(packingHello().FrameSize+wire.LengthSize) / (size + wire.LengthSize)
			requireFrames(t, (count+perFrame-1)/perFrame, func() int {
				spendCredit(t, peer, c)
				before := c.Stats()
				for _, m := range messages {
					require.NoError(t, send(c, m))
				}
				stats := c.Stats()
				assert.Equal(t, count, stats.Queued)
				assert.Equal(t, count*(size+64), stats.QueuedBytes)
				assert.Equal(t, before.MessagesSent, stats.MessagesSent)

				peer.grant()
				frames := peer.take(messages)
				stats = c.Stats()
				assert.Zero(t, stats.Queued)
				assert.Zero(t, stats.QueuedBytes)
				assert.EqualValues(t, count, stats.MessagesSent-before.MessagesSent)
				assert.EqualValues(t, count*size, stats.BytesSent-before.BytesSent)
				return frames
			}, "%s of %d bytes", name, size)
		}
	}
}

func TestAPackKeepsToThePeersLimits(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	for name, c := range map[string]struct {
		change   func(*wire.Hello)
		messages [][]byte
		frames   int
	}{
		"the most messages": {func(*wire.Hello) {}, slices.Repeat([][]byte{{}}, wire.MaxPacked+1), 2},
		"a full frame":      {func(h *wire.Hello) { h.FrameSize = 64 }, numberedUpTo(6, 20), 2},
		"a byte too many":   {func(h *wire.Hello) { h.FrameSize = 65 }, numberedUpTo(3, 32), 3},
		"tiny messages":     {func(h *wire.Hello) { h.MaxMessage = 8 }, numberedUpTo(9, 8), 1},
		"no packing":        {func(h *wire.Hello) { h.Features &^= wire.Packing }, numberedUpTo(9, 8), 9},
	} {
		hello := packingHello()
		c.change(&hello)
		peer, conn := connectScripted(t, l, hello, qpactor.Config{}, qpactor.Handler{})
		requireFrames(t, c.frames, func() int {
			spendCredit(t, peer, conn)
			sendAll(t, conn, c.messages)
			peer.grant()
			frames := peer.take(c.messages)
			assert.GreaterOrEqual(t, frames, c.frames, name)
			return frames
		}, name)
	}
}

func TestNoMessageWaitsForCompany(t *testing.T) {
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		hello := packingHello()
		hello.Window = 8
		peer, c := connectScripted(t, l, hello, qpactor.Config{PeerTimeout: never}, qpactor.Handler{OnMessage: rig.Echo})
		for count := 1; count < 6; count++ {
			messages := numberedUpTo(count, 40*count)
			sendAll(t, c, messages)
			peer.take(messages)
			peer.send(packOf(messages...))
			peer.take(messages)
		}
	})
}

func TestRepliesToAPackShareFrames(t *testing.T) {
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		hello := packingHello()
		hello.Window = 64
		peer, _ := connectScripted(t, l, hello, qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo})
		messages := numberedUpTo(60, 64)
		requireFrames(t, 2, func() int {
			peer.send(packOf(messages...))
			return peer.take(messages)
		})
	})
}

func TestPackedMessagesCountAgainstTheHighWaterMark(t *testing.T) {
	const size, fit = 36, 10
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{}), packingHello(), qpactor.Config{HighWater: fit * (size + 64)}, qpactor.Handler{})
	spendCredit(t, peer, c)
	messages := numberedUpTo(fit, size)
	sendAll(t, c, messages)
	require.ErrorIs(t, c.Send(nil), qpactor.ErrWouldBlock)
	peer.grant()
	peer.take(messages)
	require.NoError(t, c.Send(nil))
}

func TestAPackGoesMessageByMessageIfNoMemoryCanBeRegistered(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{Provider: name}), packingHello(), qpactor.Config{}, qpactor.Handler{})
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.Register {
			return syscall.ENOMEM
		}
		return nil
	})
	messages := numberedUpTo(40, 64)
	spendCredit(t, peer, c)
	sendAll(t, c, messages)
	peer.grant()
	assert.Equal(t, len(messages), peer.take(messages))
	stats := c.Stats()
	assert.Zero(t, stats.Queued)
	assert.Zero(t, stats.QueuedBytes)
	assert.EqualValues(t, 40*64, stats.BytesSent)
}

// TestPackingKeepsTheOrderOfEverything has a goroutine send at random, and a callback send the same back.
func TestPackingKeepsTheOrderOfEverything(t *testing.T) {
	capabilities := testenv.Device(t).Info().Capabilities
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		type event struct {
			data      string
			immediate uint32
		}
		count := testenv.Scale(3000, 300)
		echoes := make(chan event, count)
		client, server := rig.Connect(t, l, qpactor.Config{RecvDepth: 4, RecvSize: 2 << 10}, qpactor.Handler{
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { echoes <- event{string(m.Data), m.Immediate} },
		}, qpactor.Handler{
			OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				if m.HasImmediate {
					assert.NoError(t, c.SendImmediate(m.Data, m.Immediate))
				} else {
					rig.Echo(c, m)
				}
			},
			OnWriteImmediate: func(c *qpactor.Conn, w qpactor.WriteNotice) {
				assert.NoError(t, c.Send(fmt.Append(nil, "write ", w.Immediate)))
			},
		})
		ctx, random := testenv.Context(t), rand.New(rand.NewPCG(1, 2))
		remote, local := rig.Expose(t, server.Memory(), 8, qpactor.AllowWrite).Remote(), rig.ReadBuffer(t, client, 8)
		var sent []event
		for i := range count {
			sizes := []int{0, 1, 8, 64, 72, 73, 80, 81, random.IntN(100), random.IntN(1100), random.IntN(5000)}
			data := testenv.Pattern(i, sizes[random.IntN(len(sizes))])
			e := event{data: string(data)}
			kind := random.IntN(40)
			switch {
			case kind == 0 && capabilities.Has(verbs.CapSendImmediate):
				e.immediate = uint32(i)
				require.NoError(t, client.SendImmediateContext(ctx, data, e.immediate))
			case kind == 1 && capabilities.Has(verbs.CapWriteImmediate):
				e.data = fmt.Sprint("write ", i)
				require.NoError(t, client.WriteImmediate(ctx, remote, 0, local, uint32(i)))
			case kind < 8:
				half := len(data) / 2
				require.NoError(t, client.SendPartsContext(ctx, qpactor.Bytes(data[:half]), qpactor.Bytes(data[half:])))
			case kind == 8:
				require.NoError(t, client.FlushFunc(func(err error) { assert.NoError(t, err) }))
				fallthrough
			default:
				require.NoError(t, client.SendContext(ctx, data))
			}
			sent = append(sent, e)
		}
		for i, want := range sent {
			require.Equal(t, want, testenv.Receive(t, echoes), "message %d", i)
		}
	})
}

func TestAnAbortGivesBackThePacksThatWait(t *testing.T) {
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{}), packingHello(), qpactor.Config{}, qpactor.Handler{})
	spendCredit(t, peer, c)
	sendAll(t, c, numberedUpTo(500, 64))
	c.Abort(nil)
	testenv.Eventually(t, func() bool { return c.Stats().Stage.String() == "closed" })
	assert.Zero(t, c.Stats().Queued+c.Stats().QueuedBytes)
}
