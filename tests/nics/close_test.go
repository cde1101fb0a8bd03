//go:build cgo && linux

package nics

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// sendToServerThatEnds sends one raw message, whose acknowledgement does not come, to a server that then calls end.
func sendToServerThatEnds(t *testing.T, end func(*qpactor.Conn)) (c client, server *inbox) {
	t.Helper()
	l, config, server := openLoop(t, loop.Config{}), qpactor.Config{Raw: true}, newInbox()
	handler := server.handler()
	handler.OnMessage = func(c *qpactor.Conn, _ qpactor.Message) { end(c) }
	c = must(dialEcho(t, l, must(qpactor.Listen(l, host+":0", config, handler)), config))
	inject(faults{losesAcknowledgements: true})
	require.NoError(t, c.Send(noise(100)))
	return c, server
}

func TestARawCloseThatOvertakesTheLastAcknowledgementIsClean(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		c, server := sendToServerThatEnds(t, func(c *qpactor.Conn) { _ = c.Close() })
		require.NoError(t, c.end(t))
		require.NoError(t, server.end(t))
	}, rxe, mlx5IB)
}

func TestARawSendThatIsNeverAcknowledgedStillEndsInAReset(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		c, server := sendToServerThatEnds(t, func(c *qpactor.Conn) { c.Abort(nil) })
		require.ErrorIs(t, c.end(t), qpactor.ErrReset)
		require.ErrorIs(t, server.end(t), qpactor.ErrAborted)
	}, rxe)
}
