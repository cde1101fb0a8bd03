//go:build cgo && linux

package nics

import (
	"errors"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	gpuSize = 400_000
	// gpuOffset is where a region begins in its dmabuf, which is in the middle of a page.
	gpuOffset = 4096 + 24

	readAndWrite = qpactor.AllowRead | qpactor.AllowWrite
)

// registerDmabuf returns a region of noise, and its bytes as a GPU kernel would see them.
func registerDmabuf(t *testing.T, l *loop.Loop, rights qpactor.Rights) ([]byte, *qpactor.Region) {
	t.Helper()
	gpu := rig.NewGPU(t, gpuOffset+gpuSize)
	copy(gpu.Bytes, noise(len(gpu.Bytes)))
	gpu.Hide(t)
	mem := gpu.ByDmabuf()
	mem.DmabufOffset = gpuOffset
	mem.Length = gpuSize
	region, err := qpactor.RegisterDevice(mem, rights, l)
	require.NoError(t, err)
	require.NoError(t, mem.Dmabuf.Close())
	t.Cleanup(func() { require.NoError(t, region.Close()) })
	return gpu.Bytes[gpuOffset:], region
}

func TestADmabufIsUsedInPlaceAtEverySize(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		c, _ := connectEcho(t, l, qpactor.Config{})
		far := must(c.Memory().Expose(gpuSize, readAndWrite))
		defer far.Close()
		// Without rights, the device knows the memory by its offset even if it reuses keys.
		for _, rights := range []qpactor.Rights{0, readAndWrite | qpactor.AllowRelaxedOrdering} {
			inGPU, region := registerDmabuf(t, l, rights)
			// mlx5 can put up to 32 bytes in a completion, which the CPU would then copy.
			for _, size := range []int{1, 8, 32, 33, 80, 81, 5000, 300_000} {
				part := region.Buffer(7, size)
				inPart := inGPU[7:][:size]
				want := slices.Clone(inPart)
				require.NoError(t, c.SendParts(qpactor.Bytes([]byte("header")), part))
				c.expect(t, slices.Concat([]byte("header"), want))
				require.NoError(t, c.Write(patient(t), far.Remote(), 0, part))
				require.Equal(t, want, far.Bytes()[:size])
				clear(inPart)
				require.NoError(t, c.Read(patient(t), part, far.Remote(), 0))
				require.Equal(t, want, inPart)
			}
		}
		require.Zero(t, l.Stats().UnexpectedCopyBytes)
	}, mlx5IB, mlx5RoCE, bnxtRE, irdmaRoCE)
}

func TestAGrantOfADmabufOpensJustItsBytes(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		c, _ := connectEcho(t, l, qpactor.Config{})
		c.echo(t, 1)
		inGPU, region := registerDmabuf(t, l, 0)
		held := must(qpactor.Memory{}.Grant(region.Buffer(5000, 100), 0))
		defer held.Close()
		require.NoError(t, region.Close())

		pinned := observe().pinned
		grant := must(c.Memory().Grant(held.Buffer(10, 4), qpactor.AllowWrite))
		defer grant.Close()
		require.Equal(t, pinned, observe().pinned)
		require.NoError(t, c.Write(patient(t), grant.Remote(), 0, qpactor.Bytes([]byte("good"))))
		require.Equal(t, "good", string(inGPU[5010:5014]))
		wider := grant.Remote()
		wider.Length++
		require.Error(t, c.Write(patient(t), wider, 0, qpactor.Bytes([]byte("wider"))))
		require.Equal(t, "good", string(inGPU[5010:5014]))
	}, mlx5RoCE, bnxtRE)
}

func TestARevokedDescriptorDoesNotOpenTheDmabufThatGetsItsKey(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		c, _ := connectEcho(t, l, qpactor.Config{})
		c.echo(t, 1)
		_, first := registerDmabuf(t, l, qpactor.AllowWrite)
		stale := first.Remote()
		require.NoError(t, first.Close())
		inGPU, next := registerDmabuf(t, l, qpactor.AllowWrite)
		require.Equal(t, stale.Key, next.Remote().Key)
		require.Error(t, c.Write(patient(t), stale, 0, qpactor.Bytes([]byte("late"))))
		require.NotEqual(t, "late", string(inGPU[:4]))
	}, mlx5RoCE)
}

func TestAnIWARPNICReadsIntoDeviceMemoryOnlyThroughAGrant(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		c, _ := connectEcho(t, l, qpactor.Config{})
		source := must(c.Memory().Register([]byte("read"), qpactor.AllowRead))
		defer source.Close()
		inGPU, region := registerDmabuf(t, l, readAndWrite)
		err := c.ReadFunc(region.Buffer(8, 4), source.Remote(), 0, func(error) {})
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "a grant with AllowWrite")

		grant := must(c.Memory().Grant(region.Buffer(8, 4), qpactor.AllowWrite))
		defer grant.Close()
		require.NoError(t, c.Read(patient(t), grant.Buffer(0, 4), source.Remote(), 0))
		require.Equal(t, "read", string(inGPU[8:12]))
		require.Equal(t, grant.Remote().Key, lastSink(4).Key)

		// Host memory is copied whether or not it is registered, so that copy is not counted.
		require.NoError(t, c.Read(patient(t), source.Buffer(0, 4), source.Remote(), 0))
		require.Zero(t, l.Stats().UnexpectedCopyBytes)
	}, irdmaIWARP)
}

func TestANICWithOneSGESendsDeviceMemoryOnlyAsAWholeRawMessage(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		gpu := rig.NewGPU(t, 4096)
		copy(gpu.Bytes, "bytes")
		region := must(qpactor.RegisterDevice(gpu.ByAddress(), 0, l))
		defer region.Close()
		managed, _ := connectEcho(t, l, qpactor.Config{})
		err := managed.SendBuffer(region.Buffer(0, 5))
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "WRITE it")
		raw, _ := connectEcho(t, l, qpactor.Config{Raw: true})
		require.NoError(t, raw.SendBuffer(region.Buffer(0, 5)))
		raw.expect(t, []byte("bytes"))
	}, erdma)
}

func TestARefusedDmabufNamesTheCauseAndKeepsNoDescriptor(t *testing.T) {
	on(t, func(t *testing.T, n nic) {
		l := openLoop(t, loop.Config{})
		must(qpactor.MemoryOn(l, device(t)))
		notADmabuf := must(os.Open(os.DevNull))
		defer notADmabuf.Close()
		before := len(must(os.ReadDir("/proc/self/fd")))
		_, err := qpactor.RegisterDevice(qpactor.DeviceMemory{Dmabuf: notADmabuf, Length: 1}, 0, l)
		if n.driver == "mlx5" {
			require.ErrorIs(t, err, syscall.EINVAL)
			require.ErrorContains(t, err, "must be a dmabuf")
		} else {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, "the driver cannot register a dmabuf")
		}
		require.Len(t, must(os.ReadDir("/proc/self/fd")), before)
	}, mlx5RoCE, cxgb4)
}
