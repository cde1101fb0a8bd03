//go:build cgo && linux

package nics

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// These are the quirks of a whole transport. Most come from siw or Soft-RoCE, whose habit is injected here.

func TestEveryBufferSentOverIWARPGetsItsOwnCompletion(t *testing.T) {
	needs(t, provider.QuirkSendsCompleteOutOfOrder, cxgb4, "buffers without a completion", func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		c.echo(t, 256<<10)
		require.Zero(t, observe().unsignalledBuffers, "buffers without a completion")
	})
}

func TestAFlushOnIWARPIsBlamedOnThePeerAndNotTheLink(t *testing.T) {
	needs(t, provider.QuirkConnectionIsQP, cxgb4, "stopped without giving a reason", func(t *testing.T, _ nic) {
		c, server := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		c.echo(t, 1)
		inject(faults{lateDisconnects: true})
		c.Abort(nil)
		require.ErrorIs(t, server.end(t), qpactor.ErrReset)
	})
}

func TestASendIntoAResetSocketIsBlamedOnThePeer(t *testing.T) {
	needs(t, provider.QuirkResetIsQPOperationError, erdma, "local QP operation", func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		c.echo(t, 1)
		inject(faults{sendsMeetReset: true})
		_ = c.Send(nil) // A credit may have met the reset first.
		require.ErrorIs(t, c.end(t), qpactor.ErrReset)
	})
}

// A raw peer's end has no frame of its own, so only the lost request keeps this from being a clean close.
func TestARawRequestIntoAResetSocketIsNoCleanEnd(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l, data := openLoop(t, loop.Config{}), qpactor.Bytes(noise(8))
		for name, request := range map[string]func(c *qpactor.Conn, region qpactor.Remote) error{
			"send":  func(c *qpactor.Conn, _ qpactor.Remote) error { return c.Send(data.Bytes()) },
			"write": func(c *qpactor.Conn, region qpactor.Remote) error { return c.Write(patient(t), region, 0, data) },
			"read":  func(c *qpactor.Conn, region qpactor.Remote) error { return c.Read(patient(t), data, region, 0) },
		} {
			inject(faults{})
			c, _ := connectEcho(t, l, qpactor.Config{Raw: true})
			c.echo(t, 1)
			region := must(c.Memory().Expose(8, qpactor.AllowRead|qpactor.AllowWrite))
			defer region.Close()
			inject(faults{sendsMeetReset: true})
			_ = request(c.Conn, region.Remote()) // A send is accepted before it fails.
			require.ErrorIs(t, c.end(t), qpactor.ErrReset, name)
		}
	}, siw)
}

func TestAnAnswerIntoAResetSocketIsBlamedOnThePeer(t *testing.T) {
	needs(t, provider.QuirkResetIsRequestError, siw, "invalid request", func(t *testing.T, _ nic) {
		c, server := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		c.echo(t, 1)
		source := must(c.Memory().Register(noise(8), qpactor.AllowRead))
		defer source.Close()
		inject(faults{answersMeetReset: true})
		require.Error(t, c.Read(patient(t), qpactor.Bytes(make([]byte, 8)), source.Remote(), 0))
		require.ErrorIs(t, server.end(t), qpactor.ErrReset)
	})
}

func TestAServerOpensThoughTheFirstFrameStalls(t *testing.T) {
	needs(t, provider.QuirkFirstFrameCanStall, erdma, "the server never opened", func(t *testing.T, _ nic) {
		inject(faults{firstFrameStalls: true})
		l, config, opened := openLoop(t, loop.Config{}), qpactor.Config{PeerTimeout: -1}, make(chan bool, 1)
		ln := must(qpactor.Listen(l, host+":0", config, qpactor.Handler{OnOpen: func(*qpactor.Conn) { opened <- true }}))
		must(dialEcho(t, l, ln, config))
		require.Eventually(t, func() bool { return len(opened) == 1 }, symptomWait, time.Millisecond, "the server never opened")
	})
}

func TestARawMessageArrivesThoughTheFirstFrameStalls(t *testing.T) {
	needs(t, provider.QuirkSendsNoRTR, siw, "the message never arrived", func(t *testing.T, _ nic) {
		inject(faults{firstFrameStalls: true})
		l, config, arrived := openLoop(t, loop.Config{}), qpactor.Config{Raw: true}, make(chan string, 2)
		ln := must(qpactor.Listen(l, host+":0", config, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { arrived <- string(m.Data) }}))
		c := must(dialEcho(t, l, ln, config))
		require.NoError(t, c.Send([]byte("first")))
		require.Eventually(t, func() bool { return len(arrived) > 0 }, symptomWait, time.Millisecond, "the message never arrived")
		require.NoError(t, c.Close())
		require.NoError(t, c.end(t))
		require.Equal(t, "first", <-arrived)
		require.Empty(t, arrived, "the peer's software sees no more than was sent")
	})
}

func TestConnectsThatBlockInTheKernelHoldUpNoOther(t *testing.T) {
	needs(t, provider.QuirkCMCallsWaitForPeer, cxgb4, "the connects queue", func(t *testing.T, _ nic) {
		const silent = 40
		l := openLoop(t, loop.Config{})
		var dials sync.WaitGroup
		defer dials.Wait()
		defer inject(faults{})
		inject(faults{silentPort: 7471})
		for range silent {
			dials.Go(func() { _, _ = qpactor.Dial(t.Context(), l, host+":7471", qpactor.Config{}, qpactor.Handler{}) })
		}
		require.Eventually(t, func() bool { return observe().blockedConnects == silent }, symptomWait, time.Millisecond, "the connects queue")
		c, _ := connectEcho(t, l, qpactor.Config{})
		c.echo(t, 1)
	})
}

func TestAnSRQOutlivesTheReceivesThatFailedQPsTakeWithThem(t *testing.T) {
	needs(t, provider.QuirkLosesPartialReceive, mlx5RoCE, "the SRQ has run dry", func(t *testing.T, _ nic) {
		l, config := openLoop(t, loop.Config{}), qpactor.Config{SharedRecvDepth: 8, PeerTimeout: -1}
		ln, server := serveEcho(t, l, config)
		keeper := must(dialEcho(t, l, ln, config))
		keeper.echo(t, 1)
		// These have twice as many QPs as the SRQ has receives, since a loss can miss one that is on its way back.
		var doomed []client
		for range config.SharedRecvDepth {
			c := must(dialEcho(t, l, ln, config))
			c.echo(t, 1)
			doomed = append(doomed, c)
		}
		inject(faults{losesSharedReceive: true})
		for _, c := range doomed {
			c.Abort(nil)
			require.Error(t, c.end(t))
			require.Error(t, server.end(t))
		}
		require.NoError(t, keeper.Send(nil))
		require.Eventually(t, func() bool { return len(keeper.messages) == 1 }, symptomWait, time.Millisecond, "the SRQ has run dry")
	})
}
