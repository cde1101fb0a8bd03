package faults

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// transfer is one kind of traffic, which a client repeats.
type transfer func(ctx context.Context, c *qpactor.Conn, buffer qpactor.Buffer, region qpactor.Remote) error

var transfers = map[string]transfer{
	"sends": func(ctx context.Context, c *qpactor.Conn, buffer qpactor.Buffer, _ qpactor.Remote) error {
		return c.SendContext(ctx, buffer.Bytes())
	},
	"writes": func(ctx context.Context, c *qpactor.Conn, buffer qpactor.Buffer, region qpactor.Remote) error {
		return c.Write(ctx, region, 0, buffer)
	},
	"reads": func(ctx context.Context, c *qpactor.Conn, buffer qpactor.Buffer, region qpactor.Remote) error {
		return c.Read(ctx, buffer, region, 0)
	},
}

// A device that is transmitting when its peer vanishes reports that in other ways than an idle one does.
func TestAPeerThatVanishesDuringATransferIsAReset(t *testing.T) {
	t.Parallel()
	for name, repeated := range transfers {
		for _, vanishing := range []string{"client", "server"} {
			t.Run(name+"-"+vanishing, func(t *testing.T) {
				l, s := rig.NewTidyLoop(t, loop.Config{}), newLocalServer(t)
				accepted, handler := make(chan *qpactor.Conn, 1), s.handler()
				handler.OnOpen = func(c *qpactor.Conn) { accepted <- c }
				handler.OnMessage = func(*qpactor.Conn, qpactor.Message) {}
				address := listen(t, s.loop, testenv.ListenAddr(), qpactor.Config{}, handler).Addr().String()
				for range 4 {
					c, served := dial(t, l, address, qpactor.Config{}), testenv.Receive(t, accepted, "OnOpen")
					stopped := c.keepTransferring(t, repeated)
					if vanishing == "client" {
						c.Abort(nil)
						require.ErrorIs(t, testenv.Receive(t, s.endings, "OnClose"), qpactor.ErrReset)
					} else {
						served.Abort(nil)
						require.ErrorIs(t, c.ending(t), qpactor.ErrReset)
						require.ErrorIs(t, testenv.Receive(t, s.endings, "OnClose"), qpactor.ErrAborted)
					}
					stopped.Wait()
				}
			})
		}
	}
}

// keepTransferring returns once transfers overlap, which they do until the connection ends.
func (c *client) keepTransferring(t *testing.T, repeated transfer) (stopped *sync.WaitGroup) {
	t.Helper()
	var done atomic.Int64
	ctx, stopped := t.Context(), new(sync.WaitGroup)
	for range window {
		buffer, err := c.Memory().NewReadBuffer(regionSize)
		require.NoError(t, err)
		stopped.Go(func() {
			defer buffer.Release()
			for repeated(ctx, c.Conn, buffer, c.region) == nil {
				done.Add(1)
			}
		})
	}
	require.Eventually(t, func() bool { return done.Load() > 2*window }, testenv.Timeout(), pollEvery)
	return stopped
}
