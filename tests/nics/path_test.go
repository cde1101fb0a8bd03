//go:build cgo && linux

package nics

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// attributesOf connects two ends with configs of their own, and returns what their QPs were given.
func attributesOf(t *testing.T, l *loop.Loop, dialling, listening qpactor.Config) (dialler, acceptor verbs.QPAttr) {
	t.Helper()
	opened, handler := make(chan *qpactor.Conn, 1), newInbox().echoing()
	handler.OnOpen = func(c *qpactor.Conn) { opened <- c }
	c, err := dialEcho(t, l, must(qpactor.Listen(l, host+":0", listening, handler)), dialling)
	require.NoError(t, err)
	c.echo(t, 1)
	return must(c.QP().Query()), must((<-opened).QP().Query())
}

func TestAListenersTypeOfServiceMarksItsOwnPackets(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		for _, c := range []struct{ dialler, listener, want uint8 }{{0, 104, 104}, {32, 104, 104}, {32, 0, 32}} {
			for _, raw := range []bool{false, true} {
				dialler, acceptor := attributesOf(t, l, qpactor.Config{Raw: raw, TOS: c.dialler}, qpactor.Config{Raw: raw, TOS: c.listener})
				require.Equal(t, c.dialler, dialler.Path.TrafficClass)
				require.Equal(t, c.want, acceptor.Path.TrafficClass)
			}
		}
	}, mlx5RoCE)
}

func TestADiallersACKTimeoutCoversTheRepliesToo(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		dialler, acceptor := attributesOf(t, l, qpactor.Config{ACKTimeout: 134 * time.Millisecond}, qpactor.Config{})
		require.Equal(t, []uint8{15, 15}, []uint8{dialler.ACKTimeout, acceptor.ACKTimeout})
		dialler, acceptor = attributesOf(t, l, qpactor.Config{ACKTimeout: 134 * time.Millisecond}, qpactor.Config{ACKTimeout: 4 * time.Second})
		require.Equal(t, []uint8{15, 20}, []uint8{dialler.ACKTimeout, acceptor.ACKTimeout}, "a listener's own comes first")
	}, mlx5RoCE)
}

func TestManagedEndsAgreeOnTheSmallerMTU(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		inject(faults{jumboDialler: true})
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{PrivateData: noise(qpactor.MaxPrivateData)})
		require.Equal(t, noise(qpactor.MaxPrivateData), c.PrivateData())
		c.echo(t, 20_000)
		c.writeAndRead(t, 20_000)
	}, mlx5RoCE, bnxtRE, irdmaRoCE)
}

func TestADiallerThatCannotAgreeOnAnMTUKeepsItsOwnAtBothEnds(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		inject(faults{jumboDialler: true})
		l, accepted := openLoop(t, loop.Config{}), make(chan *qpactor.Conn, 1)
		ln := must(qpactor.Listen(l, host+":0", qpactor.Config{}, qpactor.Handler{
			OnRequest: func(r *qpactor.Request) { accepted <- must(r.Accept(nil)) },
		}))
		hello := wire.Hello{Oldest: 1, Newest: 1, Features: wire.LongTransfers, Window: 4, FrameSize: 1024, MaxMessage: 1024}
		c := must(dialEcho(t, l, ln, qpactor.Config{Raw: true, PrivateData: hello.Encode()}))
		require.EqualValues(t, 20, c.PrivateData()[6], "the offset of the user's data")
		require.Equal(t, 4096, must(c.QP().Query()).PathMTU)
		require.Equal(t, 4096, must((<-accepted).QP().Query()).PathMTU)
	}, mlx5RoCE)
}

func TestARawConnectionAcrossUnequalMTUsFailsWithThatCause(t *testing.T) {
	const cause = "the dialler chose packets of 4096 bytes, and this port takes 1024"
	on(t, func(t *testing.T, n nic) {
		inject(faults{jumboDialler: true})
		l, config := openLoop(t, loop.Config{}), qpactor.Config{Raw: true}
		ln, server := serveEcho(t, l, config)
		c, err := dialEcho(t, l, ln, config)
		if n == bnxtRE {
			require.Error(t, err)
		} else {
			require.NoError(t, err)
			c.echo(t, 1024)
			require.NoError(t, c.Send(noise(1025)))
			server = c.inbox // Both ends have the one imitated port.
		}
		require.ErrorContains(t, server.end(t), cause)
	}, mlx5RoCE, bnxtRE)
}

func TestALostLastPacketDoesNotWaitForTheACKTimeout(t *testing.T) {
	needs(t, provider.QuirkResendsSlowly, mlx5RoCE, "never arrived", func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		// The imitation has no timeout, and no ping comes, so only a packet behind it brings the first frame.
		inject(faults{firstFrameStalls: true})
		must(dialEcho(t, l, ln, qpactor.Config{PeerTimeout: -1}))
		require.Eventually(t, func() bool { return l.Stats().Opened == 2 }, symptomWait, time.Millisecond, "the frame never arrived")
	})
}

func TestBothEndsTakeTheECEOptionsThatTheyShare(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		c.echo(t, 1)
		require.Equal(t, 2, observe().eceQPs)
	}, mlx5RoCE)
}

func TestAPromiseOfOneThreadDoesNotAbortTheProcess(t *testing.T) {
	on(t, func(t *testing.T, n nic) {
		require.NoError(t, os.Setenv("MLX5_SINGLE_THREADED", "1"))
		workOut(t, n)
	}, mlx5IB)
}

func TestASendDepthThatTheRingCannotHoldIsRefusedAtOnce(t *testing.T) {
	const deepest = 6553
	test := func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		_, err := qpactor.Listen(l, host+":0", qpactor.Config{SendDepth: deepest + 1}, qpactor.Handler{})
		var limit *verbs.LimitError
		require.ErrorAs(t, err, &limit, "the depth")
		require.EqualValues(t, deepest, limit.Limit)

		d := device(t)
		pd, cq := must(d.NewPD()), must(d.NewCQ(8, nil))
		qp, err := pd.NewQP(verbs.QPConfig{SendCQ: cq, Limits: verbs.QPLimits{SendDepth: deepest, SendSGE: 4, Inline: 80}})
		require.NoError(t, err)
		require.NoError(t, qp.Close())
		require.NoError(t, cq.Close())
	}
	needs(t, provider.QuirkSendRingIsLimited, mlx5IB, "the depth", test)
	on(t, test, mlx5RoCE)
}
