//go:build linux

package qpactor_test

import (
	"bytes"
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// blocksOf pairs each piece of local, of the given size, with the same bytes of remote.
func blocksOf(local qpactor.Buffer, remote qpactor.Remote, size int) (segments []qpactor.Segment) {
	for at := 0; at < local.Len(); at += size {
		segments = append(segments, qpactor.Segment{Local: local.Slice(at, at+size), Remote: remote, Offset: uint64(at)})
	}
	return segments
}

func TestABatchMixesSizesRegionsAndKindsOfMemory(t *testing.T) {
	sizes := []int{1, 64, 0, 7, 4096, 4097, 3000, 80, 70_000, 2}
	for range testenv.Scale(600, 20) {
		sizes = append(sizes, 5)
	}
	for range 10 {
		sizes = append(sizes, 4096)
	}
	total := 0
	for _, size := range sizes {
		total += size
	}
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		c, server := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{})
		const rights = qpactor.AllowRead | qpactor.AllowWrite
		far := []*qpactor.Region{rig.Expose(t, server.Memory(), total, rights), rig.Expose(t, server.Memory(), total, rights)}
		newBatch := func() (segments []qpactor.Segment) {
			region := register(t, c.Memory(), make([]byte, total), 0)
			near := []qpactor.Buffer{qpactor.Bytes(make([]byte, total)), rig.ReadBuffer(t, c, total), region.Buffer(0, total)}
			end := total
			for i, size := range sizes {
				local := near[i/2%len(near)].Slice(end-size, end)
				segments = append(segments, qpactor.Segment{Local: local, Remote: far[i/3%2].Remote(), Offset: uint64(end - size)})
				end -= size
			}
			return segments
		}
		writes, reads := newBatch(), newBatch()
		for i, s := range writes {
			copy(s.Local.Bytes(), testenv.Pattern(i, s.Local.Len()))
		}
		require.NoError(t, c.WriteBatch(testenv.Context(t), writes))
		require.NoError(t, c.ReadBatch(testenv.Context(t), reads))
		for i, s := range reads {
			want := testenv.Pattern(i, sizes[i])
			require.True(t, bytes.Equal(want, s.Local.Bytes()), "segment %d was not read", i)
			require.True(t, bytes.Equal(want, far[i/3%2].Bytes()[s.Offset:][:sizes[i]]), "segment %d was not written", i)
		}
	})
}

func TestABatchWithOneRevokedBlockFails(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		ends := rig.NewRecorder()
		c, server := rig.Connect(t, l, config, ends.Handler(), ends.Handler())
		open, revoked := rig.Expose(t, server.Memory(), 64, qpactor.AllowRead), rig.Expose(t, server.Memory(), 64, qpactor.AllowRead)
		dst := rig.ReadBuffer(t, c, 64)
		batch := blocksOf(dst, open.Remote(), 8)
		batch[5].Remote = revoked.Remote()
		require.NoError(t, revoked.Revoke())
		copy(revoked.Bytes(), testenv.Pattern(1, 64))
		require.Error(t, c.ReadBatch(testenv.Context(t), batch))
		assert.Equal(t, make([]byte, 64), dst.Bytes())
		require.Error(t, errors.Join(testenv.Receive(t, ends.Closed), testenv.Receive(t, ends.Closed)))
	})
}

func TestABatchRefusesAReleasedBufferBesideItsSuccessor(t *testing.T) {
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	remote := rig.Expose(t, server.Memory(), 64, qpactor.AllowRead).Remote()
	released := rig.ReadBuffer(t, c, 64)
	require.True(t, released.Release())
	for _, stale := range []qpactor.Buffer{released, {}} {
		for _, neighbour := range []qpactor.Buffer{rig.ReadBuffer(t, c, 64), qpactor.Bytes(make([]byte, 64))} {
			batch := []qpactor.Segment{{Local: neighbour, Remote: remote}, {Local: stale, Remote: remote}}
			require.ErrorIs(t, c.ReadBatch(testenv.Context(t), batch), qpactor.ErrReleased)
		}
	}
}

func TestABatchSurvivesTheLossOfItsPages(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapPinsMemory) {
		t.Skip("pinned pages stay")
	}
	const size, block, rights = 4096, 128, qpactor.AllowRead | qpactor.AllowWrite
	for _, name := range []string{"READ into them", "WRITE from them", "READ from them", "WRITE into them"} {
		t.Run(name, func(t *testing.T) {
			ends := rig.NewRecorder()
			c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, ends.Handler())
			mem := mapFile(t, make([]byte, size), unix.PROT_READ|unix.PROT_WRITE)
			lost, kept := register(t, c.Memory(), mem, rights), rig.Expose(t, server.Memory(), size, rights)
			require.NoError(t, unix.Mprotect(mem, unix.PROT_NONE))
			lostHere, lostThere := blocksOf(lost.Buffer(0, size), kept.Remote(), block), blocksOf(kept.Buffer(0, size), lost.Remote(), block)
			ctx := testenv.Context(t)
			switch name {
			case "READ into them":
				require.ErrorIs(t, c.ReadBatch(ctx, lostHere), syscall.EFAULT)
			case "WRITE from them":
				require.ErrorIs(t, c.WriteBatch(ctx, lostHere), syscall.EFAULT)
			case "READ from them":
				require.Error(t, c.ReadBatch(ctx, lostThere))
			case "WRITE into them":
				_ = c.WriteBatch(ctx, lostThere) // It succeeds if its bytes leave before the connection ends.
				require.Error(t, testenv.Receive(t, ends.Closed))
			}
		})
	}
}
