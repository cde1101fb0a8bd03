//go:build linux

package qpactor_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func register(t *testing.T, m qpactor.Memory, mem []byte, rights qpactor.Rights) *qpactor.Region {
	t.Helper()
	region, err := m.Register(mem, rights)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, region.Close()) })
	return region
}

func mapFile(t *testing.T, data []byte, protection int) []byte {
	t.Helper()
	path := filepath.Join(t.TempDir(), "data")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	defer file.Close()
	mem, err := syscall.Mmap(int(file.Fd()), 0, len(data), protection, syscall.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, syscall.Munmap(mem)) })
	return mem
}

// origins returns a maker of buffers with given bytes for each place that a buffer can come from.
func origins(t *testing.T, c *qpactor.Conn) map[string]func(data []byte) qpactor.Buffer {
	pooled := func(get func(int) (qpactor.Buffer, error)) func([]byte) qpactor.Buffer {
		return func(data []byte) qpactor.Buffer {
			b, err := get(len(data))
			require.NoError(t, err)
			copy(b.Bytes(), data)
			return b
		}
	}
	part := func(m qpactor.Memory, rights qpactor.Rights) func([]byte) qpactor.Buffer {
		return func(data []byte) qpactor.Buffer {
			return register(t, m, append([]byte("odd"), data...), rights).Buffer(3, len(data))
		}
	}
	elsewhere := rig.MemoryOn(t, rig.NewLoop(t, loop.Config{}))
	return map[string]func([]byte) qpactor.Buffer{
		"NewBuffer":               pooled(c.Memory().NewBuffer),
		"NewReadBuffer":           pooled(c.Memory().NewReadBuffer),
		"another loop's buffer":   pooled(elsewhere.NewBuffer),
		"a retained copy":         func(data []byte) qpactor.Buffer { return qpactor.Message{Data: data}.Retain() },
		"ordinary bytes":          func(data []byte) qpactor.Buffer { return qpactor.Bytes(bytes.Clone(data)) },
		"a local region":          part(c.Memory(), 0),
		"a region open to writes": part(c.Memory(), qpactor.AllowWrite|qpactor.AllowRelaxedOrdering),
		"another loop's region":   part(elsewhere, 0),
	}
}

func TestAnyBufferWorksWhereverOneIsTaken(t *testing.T) {
	large := testenv.Scale(1<<20, 300<<10)
	l, inbox := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	c, server := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	far := rig.Expose(t, server.Memory(), large+1, qpactor.AllowRead|qpactor.AllowWrite)
	seed := 0
	for name, fill := range origins(t, c) {
		for _, size := range []int{16, 4096, large} {
			seed++
			ctx, want := testenv.Context(t), testenv.Pattern(seed, size)
			src, dst := fill(want), fill(make([]byte, size))
			require.NoError(t, c.Write(ctx, far.Remote(), 1, src), name)
			require.NoError(t, c.Read(ctx, dst, far.Remote(), 1), name)
			require.True(t, bytes.Equal(want, dst.Bytes()), "%d bytes written from and read into %s", size, name)
			src.Release()
			require.NoError(t, c.SendPartsContext(ctx, dst), name)
			require.True(t, bytes.Equal(want, testenv.Receive(t, inbox.Messages)), "%d bytes sent from %s", size, name)
		}
	}
}

func TestARetainedMessageOfAnySizeCanBeWritten(t *testing.T) {
	large := testenv.Scale(1<<20, 300<<10)
	l, kept := rig.NewLoop(t, loop.Config{}), make(chan qpactor.Buffer, 1)
	client, server := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{},
		qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { kept <- m.Retain() }})
	far := rig.Expose(t, client.Memory(), large, qpactor.AllowRead|qpactor.AllowWrite)
	for _, size := range []int{16, 4096, large} {
		ctx, want, got := testenv.Context(t), testenv.Pattern(size, size), make([]byte, size)
		require.NoError(t, client.SendContext(ctx, want))
		b := testenv.Receive(t, kept)
		require.NoError(t, server.Write(ctx, far.Remote(), 0, b))
		require.True(t, b.Release())
		require.NoError(t, server.Read(ctx, qpactor.Bytes(got), far.Remote(), 0))
		assert.True(t, bytes.Equal(want, got), "%d bytes", size)
	}
}

func TestTransfersBetweenOwnMemoryTakeNoPoolBuffers(t *testing.T) {
	size := testenv.Scale(4<<20, 512<<10)
	l := rig.NewLoop(t, loop.Config{})
	c, server := rig.Connect(t, l, qpactor.Config{Raw: true}, qpactor.Handler{}, qpactor.Handler{})
	before, want := l.Stats().RegisteredBytes, testenv.Pattern(1, size)
	far := register(t, server.Memory(), make([]byte, size), qpactor.AllowRead|qpactor.AllowWrite)
	src, dst := register(t, c.Memory(), want, 0), register(t, c.Memory(), make([]byte, size), qpactor.AllowWrite)
	registered := l.Stats().RegisteredBytes
	require.InDelta(t, before+3*int64(size), registered, float64(3*os.Getpagesize()))

	require.NoError(t, c.Write(testenv.Context(t), far.Remote(), 0, src.Buffer(0, size)))
	require.NoError(t, c.Read(testenv.Context(t), dst.Buffer(0, size), far.Remote(), 0))
	assert.True(t, bytes.Equal(want, dst.Bytes()))
	assert.Equal(t, registered, l.Stats().RegisteredBytes)
}

func TestAReadDoesNotOpenALocalRegionToPeers(t *testing.T) {
	l, ends := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	c, server := rig.Connect(t, l, qpactor.Config{}, ends.Handler(), qpactor.Handler{})
	far, local := rig.Expose(t, server.Memory(), 4096, qpactor.AllowRead), register(t, c.Memory(), make([]byte, 4096), 0)
	require.NoError(t, c.Read(testenv.Context(t), local.Buffer(0, 4096), far.Remote(), 0))

	forged := local.Remote()
	require.Zero(t, forged.Rights)
	forged.Rights = qpactor.AllowWrite
	_ = server.Write(testenv.Context(t), forged, 0, qpactor.Bytes(bytes.Repeat([]byte{1}, 200)))
	require.Error(t, testenv.Receive(t, ends.Closed))
	assert.Equal(t, make([]byte, 4096), local.Bytes())
}

func TestAReadOnlyFileIsSentAndReadButNeverWritten(t *testing.T) {
	l, inbox, want := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), testenv.Pattern(1, 50_000)
	c, server := rig.Connect(t, l, qpactor.Config{}, inbox.Handler(), qpactor.Handler{})
	ctx, mem := testenv.Context(t), mapFile(t, want, syscall.PROT_READ)
	_, err := server.Memory().Register(mem, qpactor.AllowWrite)
	require.ErrorIs(t, err, syscall.EFAULT)
	require.ErrorContains(t, err, "ext4")

	file := register(t, server.Memory(), mem, qpactor.AllowRead)
	part := file.Buffer(100, 40_000)
	require.NoError(t, server.SendBuffer(part))
	assert.Equal(t, want[100:40_100], testenv.Receive(t, inbox.Messages))
	assert.False(t, part.Release())
	assert.Equal(t, want[100:40_100], part.Bytes(), "sending or releasing a part leaves the region alone")

	remote, err := part.RemoteOn(server.Memory())
	require.NoError(t, err)
	got := make([]byte, 40_000)
	require.NoError(t, c.Read(ctx, qpactor.Bytes(got), remote, 0))
	assert.Equal(t, want[100:40_100], got)
	require.ErrorIs(t, c.Read(ctx, qpactor.Bytes(got), remote, 1), qpactor.ErrOutOfBounds)
	require.ErrorIs(t, server.Read(ctx, part, remote, 0), os.ErrPermission)
	require.NoError(t, file.Close())
	testenv.Receive(t, file.Done())
}

func TestARegionStaysRegisteredUntilItsSendsAreDone(t *testing.T) {
	size, inbox := testenv.Scale(2<<20, 400<<10), rig.NewRecorder()
	l := rig.NewLoop(t, loop.Config{})
	handler, place := inbox.Handler(), make(chan struct{})
	handler.OnLargeMessage = func(*qpactor.Conn, int, []byte) qpactor.Buffer {
		<-place
		return qpactor.Buffer{}
	}
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, handler)
	region := rig.Expose(t, c.Memory(), size, qpactor.AllowRead)
	copy(region.Bytes(), testenv.Pattern(1, size))
	whole := region.Buffer(0, size)
	require.NoError(t, c.SendBuffer(whole))

	assert.ErrorIs(t, region.Revoke(), qpactor.ErrInUse)
	assert.NoError(t, region.Close())
	assert.Nil(t, whole.Bytes())
	select {
	case <-region.Done():
		assert.Fail(t, "the region was let go while most of it had yet to be sent")
	default:
	}
	close(place)
	assert.True(t, bytes.Equal(testenv.Pattern(1, size), testenv.Receive(t, inbox.Messages)))
	testenv.Receive(t, region.Done())
	assert.ErrorIs(t, c.SendPartsContext(testenv.Context(t), whole), qpactor.ErrReleased)
}

func TestARegionIsLetGoWhenItsConnectionIsAborted(t *testing.T) {
	size := testenv.Scale(8<<20, 1<<20)
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		c, server := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{})
		far, near := rig.Expose(t, server.Memory(), size, qpactor.AllowRead), rig.Expose(t, c.Memory(), size, qpactor.AllowWrite)
		results := make(chan error, 8)
		for range cap(results) {
			require.NoError(t, c.ReadFunc(near.Buffer(0, size), far.Remote(), 0, func(err error) { results <- err }))
		}
		require.NoError(t, near.Close())
		c.Abort(nil)
		testenv.Receive(t, near.Done())
		for range cap(results) {
			_ = testenv.Receive(t, results)
		}
	})
}

func TestOneRegistrationServesAGroup(t *testing.T) {
	group, want := rig.NewGroup(t, 2, loop.Config{}), testenv.Pattern(1, 20_000)
	region, err := qpactor.Register(want, qpactor.AllowRead, group.Loops()...)
	require.NoError(t, err)
	defer region.Close()
	ln, err := qpactor.ListenGroup(group, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{OnOpen: func(c *qpactor.Conn) {
		remote, err := region.RemoteOn(c.Memory())
		assert.NoError(t, err)
		descriptor, _ := remote.MarshalBinary()
		assert.NoError(t, c.SendParts(qpactor.Bytes(descriptor), region.Buffer(0, len(want))))
	}})
	require.NoError(t, err)

	clients := rig.NewLoop(t, loop.Config{})
	for _, l := range group.Loops() {
		inbox, got := rig.NewRecorder(), make([]byte, len(want))
		c := rig.Dial(t, clients, ln.Addr().String(), qpactor.Config{}, inbox.Handler())
		message := testenv.Receive(t, inbox.Messages)
		var remote qpactor.Remote
		require.NoError(t, remote.UnmarshalBinary(message[:qpactor.RemoteSize]))
		require.NoError(t, c.Read(testenv.Context(t), qpactor.Bytes(got), remote, 0))
		assert.Equal(t, want, got)
		assert.Equal(t, want, message[qpactor.RemoteSize:])
		assert.GreaterOrEqual(t, l.Stats().RegisteredBytes, int64(len(want)))
	}
	_, err = region.RemoteOn(rig.MemoryOn(t, clients))
	require.ErrorContains(t, err, "not registered with that Memory")
	testenv.Eventually(t, func() bool { return region.Revoke() == nil })
	_, err = region.RemoteOn(rig.MemoryOn(t, group.Loops()[0]))
	require.ErrorIs(t, err, qpactor.ErrReleased)
}

func TestRegisteringIsCheckedAndLimited(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{MemoryLimit: 1 << 20})
	memory := rig.MemoryOn(t, l)
	_, err := memory.Register(make([]byte, 1<<20), 0)
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorContains(t, err, "loop.Config.MemoryLimit")
	_, err = memory.Register(nil, 0)
	require.ErrorContains(t, err, "the size must be from 1")
	_, err = memory.Register(make([]byte, 1), 8)
	require.ErrorContains(t, err, "unknown rights")
	_, err = qpactor.Register(make([]byte, 1), 0)
	require.ErrorContains(t, err, "at least one loop")
	assert.Zero(t, l.Stats().RegisteredBytes)
}

func TestABufferCanBeWaitedFor(t *testing.T) {
	memory := rig.MemoryOn(t, rig.NewLoop(t, loop.Config{MemoryLimit: 1 << 20}))
	first, err := memory.NewBufferContext(testenv.Context(t), 512<<10)
	require.NoError(t, err)
	assert.Zero(t, uintptr(unsafe.Pointer(&first.Bytes()[0]))%uintptr(os.Getpagesize()))
	_, err = memory.NewBuffer(512 << 10)
	require.ErrorIs(t, err, syscall.ENOMEM)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = memory.NewBufferContext(cancelled, 512<<10)
	require.ErrorIs(t, err, context.Canceled)

	got := make(chan error, 1)
	go func() {
		second, err := memory.NewReadBufferContext(testenv.Context(t), 512<<10)
		second.Release()
		got <- err
	}()
	first.Release()
	require.NoError(t, testenv.Receive(t, got))
}

func TestABatchMovesScatteredBlocksWithOneResult(t *testing.T) {
	const block = 1000
	blocks := testenv.Scale(500, 60)
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		c, server := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{})
		ctx, want := testenv.Context(t), testenv.Pattern(1, blocks*block)
		far := rig.Expose(t, server.Memory(), 2*len(want), qpactor.AllowRead|qpactor.AllowWrite)
		scatter := func(near *qpactor.Region) (segments []qpactor.Segment) {
			for i := range blocks {
				segments = append(segments, qpactor.Segment{Local: near.Buffer(i*block, block), Remote: far.Remote(), Offset: uint64(2 * (blocks - 1 - i) * block)})
			}
			return segments
		}
		src, dst := register(t, c.Memory(), want, 0), register(t, c.Memory(), make([]byte, len(want)), 0)
		bad := scatter(src)
		bad[blocks-1].Offset = uint64(2 * len(want))
		require.ErrorIs(t, c.WriteBatch(ctx, bad), qpactor.ErrOutOfBounds)
		require.NoError(t, c.ReadBatch(ctx, scatter(dst)))
		require.Equal(t, make([]byte, len(want)), dst.Bytes(), "a batch that is refused does nothing")

		results := make(chan error, 2)
		require.NoError(t, c.WriteBatchFunc(scatter(src), func(err error) { results <- err }))
		require.NoError(t, c.ReadBatchFunc(scatter(dst), func(err error) { results <- err }))
		require.NoError(t, testenv.Receive(t, results))
		require.NoError(t, testenv.Receive(t, results))
		assert.Equal(t, want, dst.Bytes())
		require.NoError(t, c.ReadBatch(ctx, nil))
		require.ErrorIs(t, c.ReadBatch(ctx, make([]qpactor.Segment, qpactor.MaxParts+1)), qpactor.ErrTooLarge)
	})
}

func TestOrdinaryBytesAreTheCallersAgainWhenItsContextEnds(t *testing.T) {
	size := testenv.Scale(16<<20, 1<<20)
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	far := rig.Expose(t, server.Memory(), size, qpactor.AllowRead|qpactor.AllowWrite)
	// cutShort reports whether op was cancelled, which it is as soon as it is under way.
	cutShort := func(op func(context.Context) error) bool {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() {
			for ctx.Err() == nil && c.Stats().InFlight == 0 {
				runtime.Gosched()
			}
			cancel()
		}()
		return op(ctx) != nil
	}
	mem, ones, twos := make([]byte, size), bytes.Repeat([]byte{1}, size), bytes.Repeat([]byte{2}, size)
	testenv.Eventually(t, func() bool {
		copy(mem, ones)
		cancelled := cutShort(func(ctx context.Context) error { return c.Write(ctx, far.Remote(), 0, qpactor.Bytes(mem)) })
		copy(mem, twos)
		assert.NoError(t, c.Read(testenv.Context(t), qpactor.Bytes(mem), far.Remote(), 0))
		assert.Zero(t, bytes.Count(mem, []byte{2}), "a WRITE took bytes after it had returned")
		return cancelled && bytes.Equal(mem, ones)
	})
	testenv.Eventually(t, func() bool {
		cancelled := cutShort(func(ctx context.Context) error { return c.Read(ctx, qpactor.Bytes(mem), far.Remote(), 0) })
		copy(mem, twos)
		assert.NoError(t, c.Flush(testenv.Context(t)))
		assert.True(t, bytes.Equal(mem, twos), "a READ landed after it had returned")
		return cancelled
	})
}

func TestALongWriteFromOrdinaryBytesKeepsItsNotice(t *testing.T) {
	testenv.Require(t, verbs.CapWriteImmediate)
	const size = 300_000
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		notices, want := make(chan qpactor.WriteNotice, 1), testenv.Pattern(1, size)
		c, server := rig.Connect(t, l, config, qpactor.Handler{},
			qpactor.Handler{OnWriteImmediate: func(_ *qpactor.Conn, w qpactor.WriteNotice) { notices <- w }})
		far := rig.Expose(t, server.Memory(), size, qpactor.AllowWrite)
		require.NoError(t, c.WriteImmediate(testenv.Context(t), far.Remote(), 0, qpactor.Bytes(want), 7))
		assert.Equal(t, qpactor.WriteNotice{Immediate: 7, Length: size}, testenv.Receive(t, notices))
		assert.True(t, bytes.Equal(want, far.Bytes()))
	})
}
