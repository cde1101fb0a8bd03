package qpactor_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func sendStream(t *testing.T, c *qpactor.Conn, data []byte) {
	t.Helper()
	n, err := c.SendStream(testenv.Context(t), data)
	require.NoError(t, err)
	require.Equal(t, len(data), n)
}

func TestAStreamsWritesThatWaitFillWholeMessages(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	hello := packingHello()
	hello.FrameSize = 8 << 10
	peer, c := connectScripted(t, l, hello, qpactor.Config{}, qpactor.Handler{})
	data := testenv.Pattern(0, 20000)
	for _, size := range []int{1, 50, 512, 3000, len(data)} {
		spendCredit(t, peer, c)
		for piece := range slices.Chunk(data, size) {
			sendStream(t, c, piece)
		}
		assert.Equal(t, len(data)+3*64, c.Stats().QueuedBytes, size)
		peer.grant()
		peer.take(slices.Collect(slices.Chunk(data, 8<<10)))
		assert.Zero(t, c.Stats().QueuedBytes, size)
	}
}

func TestAStreamsBytesNeverJoinAnotherMessage(t *testing.T) {
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{}), packingHello(), qpactor.Config{}, qpactor.Handler{})
	spendCredit(t, peer, c)
	require.NoError(t, c.Send([]byte("a")))
	sendStream(t, c, []byte("b"))
	sendStream(t, c, []byte("c"))
	require.NoError(t, c.Send([]byte("d")))
	sendStream(t, c, nil)
	sendStream(t, c, []byte("e"))
	peer.grant()
	peer.take(bytes.Fields([]byte("a bc d e")))
}

func TestAStreamArrivesWholeWithinAnyLimits(t *testing.T) {
	for name, config := range map[string]qpactor.Config{
		"the defaults":    {},
		"small frames":    {RecvSize: 1 << 10, RecvDepth: 2},
		"small messages":  {MaxMessageSize: 1000},
		"a short queue":   {HighWater: 3000},
		"a short request": {SendDepth: 2},
	} {
		t.Run(name, func(t *testing.T) {
			l := rig.NewTidyLoop(t, loop.Config{})
			arrived := make(chan []byte, 1)
			var stream []byte
			address := rig.Listen(t, l, config, qpactor.Handler{
				OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { stream = append(stream, m.Data...) },
				OnClose:   func(*qpactor.Conn, error) { arrived <- stream },
			})
			c := rig.Dial(t, l, address, config, qpactor.Handler{})
			data := testenv.Pattern(0, testenv.Scale(4<<20, 512<<10))
			for rest := data; len(rest) > 0; {
				size := min(rand.N(2<<rand.N(19)), len(rest))
				sendStream(t, c, rest[:size])
				rest = rest[size:]
			}
			require.NoError(t, c.Close())
			assert.True(t, bytes.Equal(data, testenv.Receive(t, arrived, "the stream")))
		})
	}
}

func TestSendStreamSaysHowMuchItSentBeforeItFailed(t *testing.T) {
	config := qpactor.Config{HighWater: 20000}
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{}), packingHello(), config, qpactor.Handler{})
	spendCredit(t, peer, c)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	n, err := c.SendStream(ended, make([]byte, 1<<20))
	require.ErrorIs(t, err, context.Canceled)
	stats := c.Stats()
	assert.Positive(t, n)
	assert.Equal(t, stats.QueuedBytes-64*stats.Queued, n)

	c.Abort(nil)
	n, err = c.SendStream(t.Context(), []byte("x"))
	require.ErrorIs(t, err, net.ErrClosed)
	assert.Zero(t, n)
}

func TestARawConnectionCarriesNoStream(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	raw := qpactor.Config{Raw: true}
	c := rig.Dial(t, l, rig.Listen(t, l, raw, qpactor.Handler{}), raw, qpactor.Handler{})
	_, err := c.SendStream(t.Context(), []byte("x"))
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}
