//go:build linux

package qpactor_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const readAndWrite = qpactor.AllowRead | qpactor.AllowWrite

// deviceSizes lie around the limits of inline data, packs, frames and slices.
var deviceSizes = []int{0, 1, 8, 32, 72, 80, 81, 2048, 4000, 32 << 10, 70_000, 256<<10 + 1}

// registerGPU returns a region of patterned device memory. It skips the test on the embedded
// provider.
func registerGPU(t *testing.T, l *loop.Loop, size int, rights qpactor.Rights) (*rig.GPU, *qpactor.Region) {
	t.Helper()
	testenv.Require(t, verbs.CapPinsMemory)
	gpu := rig.NewGPU(t, size)
	copy(gpu.Bytes, testenv.Pattern(7, size))
	region, err := qpactor.RegisterDevice(gpu.ByAddress(), rights, l)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, region.Close()) })
	return gpu, region
}

func grantOf(t *testing.T, m qpactor.Memory, b qpactor.Buffer, rights qpactor.Rights) *qpactor.Region {
	t.Helper()
	grant, err := m.Grant(b, rights)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, grant.Close()) })
	return grant
}

func requireNextMessage(t *testing.T, inbox *rig.Recorder, want ...[]byte) {
	t.Helper()
	whole := slices.Concat(want...)
	require.True(t, bytes.Equal(whole, testenv.Receive(t, inbox.Messages)), "a message of %d bytes", len(whole))
}

func requireRefusal(t *testing.T, err error, text string) {
	t.Helper()
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorContains(t, err, "the CPU cannot copy device memory")
	require.ErrorContains(t, err, text)
}

func TestDeviceMemoryIsRefusedOnTheEmbeddedProvider(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{Provider: verbs.Soft})
	gpu := rig.NewGPU(t, 4096)
	for _, mem := range []qpactor.DeviceMemory{gpu.ByAddress(), gpu.ByDmabuf()} {
		_, err := qpactor.RegisterDevice(mem, 0, l)
		requireRefusal(t, err, "embedded provider")
	}
}

func TestDeviceMemoryMustBeWellDescribed(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	file := rig.NewGPU(t, 4096).ByDmabuf().Dmabuf
	for text, mem := range map[string]qpactor.DeviceMemory{
		"either Addr or Dmabuf": {Length: 1},
		"set either":            {Addr: 4096, Dmabuf: file, Length: 1},
		"at least 1":            {Addr: 4096},
		"within 64 bits":        {Dmabuf: file, DmabufOffset: math.MaxUint64, Length: 2},
		"needs Dmabuf":          {Addr: 4096, DmabufOffset: 1, Length: 1},
		"do not fit":            {Dmabuf: file, DmabufOffset: 1, Length: 4096},
		"not a PCI address":     {Addr: 4096, Length: 1, PCIAddress: "../gpu0"},
	} {
		_, err := qpactor.RegisterDevice(mem, 0, l)
		require.ErrorIs(t, err, syscall.EINVAL, text)
		require.ErrorContains(t, err, text)
	}
}

func TestDeviceMemoryThatTheKernelRefusesNamesTheRemedy(t *testing.T) {
	testenv.Require(t, verbs.CapPinsMemory)
	l := rig.NewLoop(t, loop.Config{})
	gpu := rig.NewGPU(t, 4096)
	gpu.Hide(t)
	_, err := qpactor.RegisterDevice(gpu.ByAddress(), 0, l)
	require.ErrorIs(t, err, syscall.EFAULT)
	require.ErrorContains(t, err, "nvidia-peermem")
	_, err = qpactor.RegisterDevice(gpu.ByDmabuf(), 0, l)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorContains(t, err, "cannot register a dmabuf")
}

func TestDeviceMemoryHasNoBytes(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	gpu, region := registerGPU(t, l, 4096, 0)
	gpu.Hide(t)
	part := region.Buffer(8, 100)
	held := grantOf(t, qpactor.Memory{}, part, 0)
	assert.Nil(t, region.Bytes())
	assert.Nil(t, held.Bytes())
	for _, b := range []qpactor.Buffer{part, part.Slice(100, 100), held.Buffer(1, 2)} {
		assert.True(t, b.OnDevice())
		assert.Nil(t, b.Bytes())
		assert.NotEmpty(t, fmt.Sprintf("%+v", b))
	}
	assert.True(t, part.Slice(2, 4).Equal(region.Buffer(10, 2)))
	assert.False(t, part.Equal(region.Buffer(9, 100)))
	assert.Zero(t, l.Stats().RegisteredBytes)
}

func TestDeviceMemoryIsWrittenFromAndReadIntoAtEverySize(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	gpu, region := registerGPU(t, l, 300_000, readAndWrite)
	gpu.Hide(t)
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	far := rig.Expose(t, c.Memory(), 300_000, readAndWrite)
	ctx := testenv.Context(t)
	for _, size := range deviceSizes {
		inGPU := gpu.Bytes[3 : 3+size]
		inHost := far.Bytes()[:size]
		for name, move := range map[string]func() error{
			"write from":    func() error { return c.Write(ctx, far.Remote(), 0, region.Buffer(3, size)) },
			"read into":     func() error { return c.Read(ctx, region.Buffer(3, size), far.Remote(), 0) },
			"peer's WRITE":  func() error { return c.Write(ctx, region.Remote(), 3, far.Buffer(0, size)) },
			"peer's READ":   func() error { return c.Read(ctx, far.Buffer(0, size), region.Remote(), 3) },
			"batch of both": func() error { return c.WriteBatch(ctx, halves(region.Buffer(3, size), far.Remote())) },
		} {
			copy(inGPU, testenv.Pattern(1, size))
			copy(inHost, testenv.Pattern(2, size))
			require.NoError(t, move(), "%s, %d bytes", name, size)
			// On iWARP only a READ proves that an earlier WRITE has landed.
			require.NoError(t, c.Read(ctx, qpactor.Bytes(make([]byte, 1)), far.Remote(), 0))
			require.True(t, bytes.Equal(inGPU, inHost), "%s, %d bytes", name, size)
		}
	}
}

func halves(b qpactor.Buffer, remote qpactor.Remote) []qpactor.Segment {
	half := b.Len() / 2
	return []qpactor.Segment{
		{Local: b.Slice(0, half), Remote: remote},
		{Local: b.Slice(half, b.Len()), Remote: remote, Offset: uint64(half)},
	}
}

func TestDeviceMemoryIsSentAtEverySize(t *testing.T) {
	rig.EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		l := rig.NewLoop(t, loop.Config{})
		gpu, region := registerGPU(t, l, 300_000, 0)
		gpu.Hide(t)
		inbox := rig.NewRecorder()
		c, _ := rig.Connect(t, l, config, qpactor.Handler{}, inbox.Handler())
		header := []byte("header")
		for _, size := range deviceSizes {
			if config.Raw && size > 4000 {
				break
			}
			part := region.Buffer(5, size)
			want := gpu.Bytes[5 : 5+size]
			require.NoError(t, c.SendBuffer(part))
			requireNextMessage(t, inbox, want)
			require.NoError(t, c.SendParts(qpactor.Bytes(header), part))
			requireNextMessage(t, inbox, header, want)
			require.NoError(t, c.SendParts(qpactor.Bytes(header), qpactor.Bytes(header), part, qpactor.Bytes(header)))
			requireNextMessage(t, inbox, header, header, want, header)
		}
		assert.Zero(t, l.Stats().UnexpectedCopyBytes)
	})
}

func TestDeviceMemoryNeitherJoinsAPackNorIsJoined(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{Inline: true})
	gpu, region := registerGPU(t, l, 4096, 0)
	gpu.Hide(t)
	inbox := rig.NewRecorder()
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	small := []byte("small")
	// On an inline loop nothing leaves the outbox before the func returns.
	require.NoError(t, c.Do(func() {
		for i := range 10 {
			assert.NoError(t, c.SendParts(qpactor.Bytes(small)))
			assert.NoError(t, c.SendBuffer(region.Buffer(i, 10)))
			assert.NoError(t, c.Send(small))
		}
	}))
	for i := range 10 {
		requireNextMessage(t, inbox, small)
		requireNextMessage(t, inbox, gpu.Bytes[i:i+10])
		requireNextMessage(t, inbox, small)
	}
}

func TestAManagedMessageTakesAnyNumberOfDeviceParts(t *testing.T) {
	// With the larger frames, a message that would fit one is cut, and so becomes a large message.
	for _, recvSize := range []int{0, 256 << 10} {
		t.Run(fmt.Sprint(recvSize), func(t *testing.T) {
			l := rig.NewLoop(t, loop.Config{})
			gpu, region := registerGPU(t, l, 1<<20, 0)
			gpu.Hide(t)
			inbox := rig.NewRecorder()
			c, _ := rig.Connect(t, l, qpactor.Config{RecvSize: recvSize}, qpactor.Handler{}, inbox.Handler())
			for _, shape := range [][2]int{{qpactor.MaxParts, 20}, {9, 20_000}, {9, 20_000}, {7, 1}, {1, 1 << 20}} {
				count, size := shape[0], shape[1]
				var parts []qpactor.Buffer
				for i := range count {
					parts = append(parts, region.Buffer(i*size, size))
					if i%5 == 4 {
						parts[i] = qpactor.Bytes(gpu.Bytes[i*size:][:size])
					}
				}
				require.NoError(t, c.SendParts(parts...))
				requireNextMessage(t, inbox, gpu.Bytes[:count*size])
			}
		})
	}
}

func TestDeviceMemoryIsGrantedAtEverySize(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	gpu, region := registerGPU(t, l, 300_000, 0)
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	held := grantOf(t, qpactor.Memory{}, region.Buffer(1000, 299_000), 0)
	require.NoError(t, region.Close())
	var grants []*qpactor.Region
	for _, size := range deviceSizes {
		grants = append(grants, grantOf(t, c.Memory(), held.Buffer(11, size), readAndWrite))
	}
	gpu.Hide(t)
	for i, size := range deviceSizes {
		want := testenv.Pattern(i, size)
		got := make([]byte, size)
		require.NoError(t, c.Write(testenv.Context(t), grants[i].Remote(), 0, qpactor.Bytes(want)))
		require.NoError(t, c.Read(testenv.Context(t), qpactor.Bytes(got), grants[i].Remote(), 0))
		require.True(t, bytes.Equal(want, got), size)
		require.True(t, bytes.Equal(want, gpu.Bytes[1011:][:size]), size)
	}
}

func TestDeviceMemoryIsOneDatagramsOnlyPart(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	l := rig.NewLoop(t, loop.Config{})
	gpu, region := registerGPU(t, l, 4096, 0)
	gpu.Hide(t)
	got := make(chan []byte, 1)
	e := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { got <- bytes.Clone(d.Data) },
	})
	for _, size := range []int{1, 80, 81, e.MTU()} {
		require.NoError(t, e.SendBuffer(rig.PeerOf(t, e, e), region.Buffer(1, size)))
		require.Equal(t, gpu.Bytes[1:1+size], testenv.Receive(t, got))
	}
	requireRefusal(t, e.SendParts(rig.PeerOf(t, e, e), qpactor.Bytes([]byte{1}), region.Buffer(0, 1)), "only part")
	testenv.Eventually(t, func() bool { return region.Revoke() == nil })
	requireRefusal(t, e.SendBuffer(rig.PeerOf(t, e, e), region.Buffer(0, 1)), "revoked")
}

func TestDeviceMemoryThatWouldNeedACopyIsRefusedByTheCall(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	gpu, region := registerGPU(t, l, 4096, 0)
	gpu.Hide(t)
	part := region.Buffer(0, 8)
	refusesAll := func(c *qpactor.Conn, text string) {
		far := rig.Expose(t, c.Memory(), 8, readAndWrite).Remote()
		never := func(error) { t.Error("a refused operation got a result") }
		requireRefusal(t, c.SendParts(qpactor.Bytes([]byte{1}), part), text)
		requireRefusal(t, c.WriteFunc(far, 0, part, never), text)
		requireRefusal(t, c.ReadFunc(part, far, 0, never), text)
		require.NoError(t, c.Write(testenv.Context(t), far, 0, qpactor.Bytes([]byte{1})))
	}
	elsewhere, _ := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	refusesAll(elsewhere, "give its loop")

	raw, _ := rig.Connect(t, l, qpactor.Config{Raw: true}, qpactor.Handler{}, qpactor.Handler{})
	requireRefusal(t, raw.SendParts(part, part, part, part, part), "managed connection")
	require.NoError(t, raw.SendParts(part, part, part, part))

	testenv.Eventually(t, func() bool { return region.Revoke() == nil })
	refusesAll(raw, "revoked")
	require.NoError(t, region.Close())
	require.ErrorIs(t, raw.SendBuffer(part), qpactor.ErrReleased)
}

func TestDeviceMemoryCannotTakeALargeMessage(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	gpu, region := registerGPU(t, l, 100_000, 0)
	gpu.Hide(t)
	inbox := rig.NewRecorder()
	server := inbox.Handler()
	server.OnLargeMessage = func(_ *qpactor.Conn, size int, _ []byte) qpactor.Buffer { return region.Buffer(0, size) }
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, server)
	require.NoError(t, c.Send(make([]byte, 100_000)))
	requireRefusal(t, testenv.Receive(t, inbox.Closed), "READ")
}

func TestDeviceMemoryIsPinnedAtItsFirstUse(t *testing.T) {
	testenv.Require(t, verbs.CapPinsMemory)
	stack, name := rig.Faulty(t, faulty.Config{SpareDevice: true})
	l := rig.NewLoop(t, loop.Config{Provider: name, Inline: true})
	gpu, region := registerGPU(t, l, 4096, 0)
	require.Zero(t, stack.Open()["MR"])
	inbox := rig.NewRecorder()
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	require.NoError(t, c.Do(func() {
		assert.NoError(t, c.SendBuffer(region.Buffer(1, 2)))
		assert.ErrorIs(t, region.Revoke(), qpactor.ErrInUse)
		assert.NoError(t, region.Close())
	}))
	requireNextMessage(t, inbox, gpu.Bytes[1:3])
	testenv.Receive(t, region.Done())
}

func TestDeviceMemoryThatCannotBePinnedFailsItsFirstUse(t *testing.T) {
	testenv.Require(t, verbs.CapPinsMemory)
	_, name := rig.Faulty(t, faulty.Config{SpareDevice: true})
	l := rig.NewLoop(t, loop.Config{Provider: name})
	unpinnable := func() qpactor.Buffer {
		gpu, region := registerGPU(t, l, 4096, 0)
		gpu.Hide(t)
		return region.Buffer(0, 8)
	}
	inbox := rig.NewRecorder()
	c, _ := rig.Connect(t, l, qpactor.Config{}, inbox.Handler(), qpactor.Handler{})
	far := rig.Expose(t, c.Memory(), 8, readAndWrite).Remote()

	part := unpinnable()
	requireRefusal(t, c.Write(testenv.Context(t), far, 0, part), "nvidia-peermem")
	requireRefusal(t, c.SendBuffer(part), "nvidia-peermem")
	requireRefusal(t, c.Read(testenv.Context(t), unpinnable(), far, 0), "nvidia-peermem")

	require.NoError(t, c.SendBuffer(unpinnable()))
	requireRefusal(t, testenv.Receive(t, inbox.Closed), "nvidia-peermem")

	testenv.Require(t, verbs.CapUD)
	e := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
	require.NoError(t, e.SendBuffer(rig.PeerOf(t, e, e), unpinnable()))
	requireRefusal(t, e.Flush(testenv.Context(t)), "nvidia-peermem")
	require.NoError(t, e.Send(rig.PeerOf(t, e, e), []byte{1}))
	require.NoError(t, e.Flush(testenv.Context(t)))
}
