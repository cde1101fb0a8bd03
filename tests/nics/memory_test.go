//go:build cgo && linux

package nics

import (
	"io"
	"os"
	"path/filepath"
	"runtime"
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

func TestPoolsAskForRelaxedOrderingAndRegionsOnlyWhenTold(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		memory := must(qpactor.MemoryOn(openLoop(t, loop.Config{}), device(t)))
		must(memory.NewBuffer(100)).Release()
		must(memory.NewReadBuffer(100)).Release()
		require.Equal(t, 2, observe().relaxedRegions)
		pd := must(device(t).NewPD())
		require.NoError(t, must(pd.NewMR(4096, verbs.AccessLocalWrite)).Close())
		require.NoError(t, must(memory.Expose(4096, qpactor.AllowWrite)).Close())
		require.Equal(t, 2, observe().relaxedRegions)
		require.NoError(t, must(pd.NewMR(4096, verbs.AccessLocalWrite|verbs.AccessRelaxedOrdering)).Close())
		require.NoError(t, must(memory.Expose(4096, qpactor.AllowWrite|qpactor.AllowRelaxedOrdering)).Close())
		require.Equal(t, 4, observe().relaxedRegions)
	}, mlx5RoCE)
}

func TestGoMemoryIsPinnedForAsLongAsItIsRegistered(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		mem := make([]byte, 4096)
		mr := must(must(device(t).NewPD()).Register(mem, verbs.AccessLocalWrite))
		require.True(t, isPinned(&mem[0]))
		require.NoError(t, mr.Close())
		require.False(t, isPinned(&mem[0]))
	}, mlx5RoCE)
}

// The imitation pins whatever it is given, as kernels did before 6.5.
func TestAnOldKernelIsNotAskedToLetADeviceWriteToAFile(t *testing.T) {
	var fs unix.Statfs_t
	require.NoError(t, unix.Statfs(os.TempDir(), &fs))
	if fs.Type == unix.TMPFS_MAGIC {
		t.Skip("needs a temporary folder on a disk")
	}
	on(t, func(t *testing.T, _ nic) {
		memory := must(qpactor.MemoryOn(openLoop(t, loop.Config{}), device(t)))
		file := must(os.Create(filepath.Join(t.TempDir(), "data")))
		defer file.Close()
		require.NoError(t, file.Truncate(4096))
		mapping := func(fd, flags int) []byte { return must(unix.Mmap(fd, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, flags)) }
		// This personality has the thread see Linux 2.6. The thread ends with the test.
		const uname26 = 0x20000
		runtime.LockOSThread()
		_, _, errno := unix.Syscall(unix.SYS_PERSONALITY, uname26, 0, 0)
		if errno != 0 {
			t.Skipf("cannot pretend to be an old kernel: %v", errno)
		}

		shared := mapping(int(file.Fd()), unix.MAP_SHARED)
		_, err := memory.Register(shared, qpactor.AllowWrite)
		require.ErrorIs(t, err, syscall.EFAULT)
		require.ErrorContains(t, err, "tmpfs")
		region := must(memory.Register(shared, 0))
		require.Equal(t, qpactor.AllowRead, region.Buffer(0, 1).Rights(), "it is registered only for reading")
		require.NoError(t, region.Close())
		for _, mem := range [][]byte{mapping(int(file.Fd()), unix.MAP_PRIVATE), mapping(-1, unix.MAP_SHARED|unix.MAP_ANON), make([]byte, 4096)} {
			require.NoError(t, must(memory.Register(mem, qpactor.AllowWrite)).Close())
		}
	}, mlx5RoCE)
}
