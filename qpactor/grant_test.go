//go:build linux

package qpactor_test

import (
	"bytes"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func grant(t *testing.T, m qpactor.Memory, b qpactor.Buffer, rights qpactor.Rights) *qpactor.Region {
	t.Helper()
	g, err := m.Grant(b, rights)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Close()) })
	return g
}

func regionIsDone(r *qpactor.Region) bool {
	select {
	case <-r.Done():
		return true
	default:
		return false
	}
}

func TestAnyBufferCanBeGranted(t *testing.T) {
	const size = 5000
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	for name, fill := range origins(t, c) {
		ctx, before, after, got := testenv.Context(t), testenv.Pattern(1, size), testenv.Pattern(2, size-7), make([]byte, size-7)
		b := fill(before)
		g := grant(t, c.Memory(), b.Slice(7, size), qpactor.AllowRead|qpactor.AllowWrite)
		require.NoError(t, server.Read(ctx, qpactor.Bytes(got), g.Remote(), 0), name)
		require.Equal(t, before[7:], got, name)
		require.NoError(t, server.Write(ctx, g.Remote(), 0, qpactor.Bytes(after)), name)
		require.NoError(t, server.Read(ctx, qpactor.Bytes(got), g.Remote(), 0), name)
		require.NoError(t, g.Close())
		require.True(t, regionIsDone(g), name)
		assert.Equal(t, append(before[:7], after...), b.Bytes(), name)
		b.Release()
	}
}

func TestAGrantOpensNothingElse(t *testing.T) {
	const rights = qpactor.AllowRead | qpactor.AllowWrite
	for name, misuse := range map[string]struct {
		rights qpactor.Rights
		change func(*qpactor.Region, *qpactor.Remote)
	}{
		"the byte before": {rights, func(_ *qpactor.Region, r *qpactor.Remote) { r.Addr-- }},
		"the byte after":  {rights, func(_ *qpactor.Region, r *qpactor.Remote) { r.Addr++ }},
		"another right":   {qpactor.AllowRead, func(_ *qpactor.Region, r *qpactor.Remote) { r.Rights = rights }},
		"once closed":     {rights, func(g *qpactor.Region, _ *qpactor.Remote) { _ = g.Close() }},
	} {
		t.Run(name, func(t *testing.T) {
			ends := rig.NewRecorder()
			c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, ends.Handler())
			region := rig.Expose(t, c.Memory(), 4096, rights)
			g := grant(t, c.Memory(), region.Buffer(1000, 200), misuse.rights)
			remote := g.Remote()
			misuse.change(g, &remote)
			// On iWARP a WRITE succeeds once it has left, so the connection's end is what tells.
			_ = server.Write(testenv.Context(t), remote, 0, qpactor.Bytes(bytes.Repeat([]byte{1}, 200)))
			require.Error(t, testenv.Receive(t, ends.Closed))
			assert.Equal(t, make([]byte, 4096), region.Bytes())
		})
	}
}

func TestAGrantHoldsItsBuffer(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	memory := rig.MemoryOn(t, l)
	for _, rights := range []qpactor.Rights{0, qpactor.AllowWrite} {
		region := rig.Expose(t, memory, 4096, qpactor.AllowRead)
		copy(region.Bytes(), "held")
		part := region.Buffer(0, 4)
		g := grant(t, memory, part, rights)
		require.ErrorIs(t, region.Revoke(), qpactor.ErrInUse)
		require.NoError(t, region.Close())
		require.False(t, regionIsDone(region))
		require.Equal(t, "held", string(g.Bytes()))
		require.NoError(t, g.Close())
		testenv.Receive(t, region.Done())
		_, err := memory.Grant(part, rights)
		require.ErrorIs(t, err, qpactor.ErrReleased)

		pooled, err := memory.NewBuffer(100)
		require.NoError(t, err)
		g = grant(t, memory, pooled, rights)
		require.True(t, pooled.Release())
		require.Equal(t, 1, l.Stats().BuffersInUse)
		require.NoError(t, g.Close())
		require.Zero(t, l.Stats().BuffersInUse)
	}
}

func TestAGrantThatIsRefusedHoldsNothing(t *testing.T) {
	memory := rig.MemoryOn(t, rig.NewLoop(t, loop.Config{}))
	mem := mapFile(t, make([]byte, 4096), syscall.PROT_READ)
	file := register(t, memory, mem, 0)
	_, err := memory.Grant(file.Buffer(0, 10), qpactor.AllowWrite)
	require.ErrorIs(t, err, os.ErrPermission)
	_, err = memory.Grant(qpactor.Bytes(mem), qpactor.AllowWrite)
	require.ErrorIs(t, err, syscall.EFAULT)
	_, err = qpactor.Memory{}.Grant(file.Buffer(0, 10), qpactor.AllowRead)
	require.ErrorContains(t, err, "there is no device")
	require.NoError(t, file.Revoke())
}

func TestAGrantOfAGrantOutlivesTheClosingOfTheirRegion(t *testing.T) {
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	want, got := testenv.Pattern(1, 1000), make([]byte, 1000)
	region := register(t, c.Memory(), mapFile(t, want, syscall.PROT_READ), 0)
	part := region.Buffer(0, len(want))
	held := grant(t, qpactor.Memory{}, part, 0)
	require.NoError(t, region.Close())
	assert.Equal(t, qpactor.AllowRead, part.Rights())
	assert.Zero(t, qpactor.Bytes(want).Rights())

	g := grant(t, c.Memory(), held.Buffer(0, len(want)), qpactor.AllowRead)
	require.NoError(t, held.Close())
	require.NoError(t, server.Read(testenv.Context(t), qpactor.Bytes(got), g.Remote(), 0))
	assert.Equal(t, want, got)
	require.False(t, regionIsDone(region))
	require.NoError(t, g.Close())
	testenv.Receive(t, region.Done())
}

func TestThePartsOfAGrantAreBuffersLikeAnyOther(t *testing.T) {
	const size = 5000
	inbox := rig.NewRecorder()
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	want, far := testenv.Pattern(1, size), rig.Expose(t, server.Memory(), size, qpactor.AllowRead)
	copy(far.Bytes(), want)
	for _, rights := range []qpactor.Rights{0, qpactor.AllowRead, qpactor.AllowWrite} {
		part := grant(t, c.Memory(), qpactor.Bytes(make([]byte, size+1)), rights).Buffer(1, size)
		require.NoError(t, c.Read(testenv.Context(t), part, far.Remote(), 0))
		require.NoError(t, c.SendBuffer(part))
		assert.Equal(t, want, testenv.Receive(t, inbox.Messages))
	}
}

func BenchmarkGrant(b *testing.B) {
	memory := rig.MemoryOn(b, rig.NewLoop(b, loop.Config{}))
	pooled, err := memory.NewBuffer(1 << 20)
	require.NoError(b, err)
	defer pooled.Release()
	for _, c := range []struct {
		name   string
		buffer qpactor.Buffer
		rights qpactor.Rights
	}{{"hold", pooled, 0}, {"pooled", pooled, qpactor.AllowWrite}, {"bytes", qpactor.Bytes(make([]byte, 1<<20)), qpactor.AllowWrite}} {
		b.Run(c.name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				g, err := memory.Grant(c.buffer, c.rights)
				if err != nil || g.Close() != nil {
					b.Fatal("could not grant a buffer, and close that:", err)
				}
			}
		})
	}
}
