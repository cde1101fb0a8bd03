package qpactor_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The smallest frame is smaller than the messages that wait in the send queue's own entries.
func TestEverySizeAroundTheSmallestFrameArrives(t *testing.T) {
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		got := rig.NewRecorder()
		c, _ := rig.Connect(t, l, qpactor.Config{RecvSize: 64}, got.Handler(), qpactor.Handler{OnMessage: rig.Echo})
		var messages [][]byte
		for size := range 140 {
			message := testenv.Pattern(size, size)
			require.NoError(t, c.Send(message))
			require.NoError(t, c.SendParts(qpactor.Bytes(message[:size/2]), qpactor.Bytes(message[size/2:])))
			messages = append(messages, message, message)
		}
		require.NoError(t, c.Flush(testenv.Context(t)))
		requireMessages(t, got, messages)
	})
}
