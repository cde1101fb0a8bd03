//go:build cgo && linux

package nics

import (
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func limitLockedMemory(t *testing.T, bytes uint64) {
	t.Helper()
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: 8 << 20}))
}

func TestRingEstimatesCoverWhatTheDriverPins(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		d := device(t)
		info, pd, cq := handle.Get[provider.Device](d).Info(), must(d.NewPD()), must(d.NewCQ(1, nil))
		before := observe().pinned
		check := func(object io.Closer, estimate int) {
			pinned := observe().pinned - before
			assert.GreaterOrEqual(t, estimate, pinned, "%T", object)
			assert.LessOrEqual(t, estimate, 4*pinned, "%T", object)
			require.NoError(t, object.Close())
		}
		for _, depth := range []int{1, 32, 36, 127, 1023} {
			for _, inline := range []int{0, min(80, info.MaxInline)} {
				limits := verbs.QPLimits{SendDepth: depth, RecvDepth: depth, SendSGE: min(2, info.MaxSGE), RecvSGE: 1, Inline: inline}
				check(must(pd.NewQP(verbs.QPConfig{SendCQ: cq, Limits: limits})), d.RingBytes(limits))
			}
			check(must(d.NewCQ(depth, nil)), info.CQRingBytes(depth))
			if info.Capabilities.Has(provider.CapSRQ) {
				check(must(pd.NewSRQ(verbs.SRQConfig{Depth: depth})), info.SRQRingBytes(depth, 1))
			}
		}
	}, mlx5RoCE, bnxtRE, irdmaRoCE, erdma, cxgb4, hfi1)
}

func TestAShortageOfLockedMemoryAtStartIsNamedAndNotRemembered(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		limitLockedMemory(t, 4096)
		_, err := must(verbs.Open(verbs.Auto)).Devices()
		require.ErrorIs(t, err, syscall.ENOMEM)
		require.ErrorContains(t, err, "ulimit -l")
		limitLockedMemory(t, 8<<20)
		require.Positive(t, device(t).Info().MaxInline)
	}, mlx5RoCE)
}

func TestAdmittedConnectionsStillWorkAtTheLockedMemoryLimit(t *testing.T) {
	test := func(t *testing.T, _ nic) {
		limitLockedMemory(t, 4<<20)
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		var admitted []client
		for {
			c, err := dialEcho(t, l, ln, qpactor.Config{})
			if err != nil {
				require.Zero(t, observe().pinsRefused, "the kernel had to refuse, after %d connections: %v", len(admitted), err)
				break
			}
			admitted = append(admitted, c)
		}
		t.Logf("%d connections, with both ends here", len(admitted))
		require.Greater(t, len(admitted), 10)
		for _, c := range admitted {
			c.echo(t, 20_000)
		}
		require.Zero(t, observe().pinsRefused)
	}
	needs(t, provider.QuirkPinsRings, mlx5RoCE, "the kernel had to refuse", test)
	on(t, test, bnxtRE, irdmaRoCE, erdma)
}
