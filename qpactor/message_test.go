package qpactor_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMessagesKeepTheirBytesAndBoundaries(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		sizes := []int{0, 1, 63, 64, 65, 72, 73, 80, 81, 1023, 1024, 1025, 4096}
		if !config.Raw {
			sizes = append(sizes, 8191, 8192, 8193, 32<<10, 32<<10+1, 64<<10, 64<<10+65, 3<<20+1)
		}
		client, server := rig.NewRecorder(), rig.NewRecorder()
		c, _ := rig.Connect(t, l, config, client.Handler(), qpactor.Handler{OnMessage: rig.Echo, OnClose: server.Handler().OnClose})
		for _, size := range sizes {
			sent := testenv.Pattern(size, size)
			require.NoError(t, c.Send(sent))
			require.True(t, bytes.Equal(sent, testenv.Receive(t, client.Messages)), "%d bytes, copied", size)

			b, err := c.Memory().NewBuffer(size + 3)
			require.NoError(t, err)
			copy(b.Bytes()[3:], sent)
			require.NoError(t, c.SendBuffer(b.Slice(3, b.Len())))
			require.True(t, bytes.Equal(sent, testenv.Receive(t, client.Messages)), "%d bytes, from a buffer", size)
		}
		require.NoError(t, c.Close())
		require.NoError(t, testenv.Receive(t, client.Closed))
		require.NoError(t, testenv.Receive(t, server.Closed))
	})
}
