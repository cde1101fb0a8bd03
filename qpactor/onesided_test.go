package qpactor_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestWriteThenReadThroughASentDescriptor(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		ctx, inbox := testenv.Context(t), rig.NewRecorder()
		client, server := rig.Connect(t, l, config, inbox.Handler(), qpactor.Handler{})
		region := rig.Expose(t, server.Memory(), 200_000, qpactor.AllowRead|qpactor.AllowWrite)
		encoded, err := region.Remote().MarshalBinary()
		require.NoError(t, err)
		require.NoError(t, server.Send(encoded))
		var remote qpactor.Remote
		require.NoError(t, remote.UnmarshalBinary(testenv.Receive(t, inbox.Messages)))

		for _, size := range []int{0, 1, 80, 81, 100_000} {
			src, dst := rig.ReadBuffer(t, client, size), rig.ReadBuffer(t, client, size)
			copy(src.Bytes(), testenv.Pattern(size, size))
			require.NoError(t, client.Write(ctx, remote, 7, src))
			require.NoError(t, client.Read(ctx, dst, remote, 7))
			require.True(t, bytes.Equal(testenv.Pattern(size, size), dst.Bytes()), "%d bytes", size)
			require.True(t, bytes.Equal(testenv.Pattern(size, size), region.Bytes()[7:7+size]), "%d bytes", size)
		}
	})
}

// A region's key is revoked on siw. The other devices end the connection instead.
func TestAKeyIsOfNoUseAfterSendInvalidate(t *testing.T) {
	testenv.Require(t, verbs.CapSendInvalidate)
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		ctx := testenv.Context(t)
		client, server := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{})
		remote, dst := rig.Expose(t, server.Memory(), 8, qpactor.AllowRead).Remote(), rig.ReadBuffer(t, client, 8)
		require.NoError(t, client.Read(ctx, dst, remote, 0))
		err := client.SendInvalidateContext(ctx, []byte("done"), remote.Key)
		if !config.Raw {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.NoError(t, client.Read(ctx, dst, remote, 0))
			return
		}
		require.NoError(t, err)
		err = client.Read(ctx, dst, remote, 0)
		require.Error(t, err)
		require.NotContains(t, err.Error(), "refused a work request", "it must be the peer that objects")
		require.NoError(t, ctx.Err())
	})
}

func TestSendInvalidateIsRefusedWhereTheDeviceLacksIt(t *testing.T) {
	_, name := rig.Faulty(t, faulty.Config{Without: provider.CapSendInvalidate})
	client, _ := rig.Connect(t, rig.NewLoop(t, loop.Config{Provider: name}), qpactor.Config{Raw: true}, qpactor.Handler{}, qpactor.Handler{})
	err := client.SendInvalidate(nil, 1)
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorContains(t, err, "SEND with invalidate")
}

func TestAtomicsAndImmediatesWorkOrAreUnsupported(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		ctx, arrivals, can := testenv.Context(t), make(chan [2]int, 256), testenv.Device(t).Info().Capabilities
		client, server := rig.Connect(t, l, config, qpactor.Handler{}, qpactor.Handler{
			OnWriteImmediate: func(_ *qpactor.Conn, w qpactor.WriteNotice) { arrivals <- [2]int{int(w.Immediate), w.Length} },
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
				assert.True(t, m.HasImmediate)
				arrivals <- [2]int{int(m.Immediate), len(m.Data)}
			},
		})
		src := rig.ReadBuffer(t, client, 100)
		if !can.Has(verbs.CapAtomics | verbs.CapWriteImmediate | verbs.CapSendImmediate) {
			anywhere := qpactor.Remote{Length: 100, Rights: qpactor.AllowAtomic | qpactor.AllowWrite}
			_, addErr := client.FetchAdd(ctx, anywhere, 0, 1)
			_, exposeErr := server.Memory().Expose(8, qpactor.AllowAtomic)
			for _, err := range []error{addErr, exposeErr, client.WriteImmediate(ctx, anywhere, 0, src, 1), client.SendImmediate(nil, 1)} {
				require.ErrorIs(t, err, errors.ErrUnsupported)
			}
			return
		}
		region := rig.Expose(t, server.Memory(), 200, qpactor.AllowAtomic|qpactor.AllowWrite)
		olds := make(chan uint64, 100)
		for range 100 {
			require.NoError(t, client.FetchAddFunc(region.Remote(), 8, 2, func(old uint64, err error) {
				assert.NoError(t, err)
				olds <- old
			}))
		}
		for i := range 100 {
			require.EqualValues(t, 2*i, testenv.Receive(t, olds))
		}
		for _, step := range [][3]uint64{{1, 5, 200}, {200, 6, 200}, {0, 0, 6}} {
			old, err := client.CompareSwap(ctx, region.Remote(), 8, step[0], step[1])
			require.NoError(t, err)
			require.Equal(t, step[2], old)
		}
		assert.EqualValues(t, 6, binary.NativeEndian.Uint64(region.Bytes()[8:]))
		_, err := client.FetchAdd(ctx, region.Remote(), 3, 1)
		require.ErrorContains(t, err, "aligned")

		// More than a window of each, to show that they return their credits.
		for i := range 50 {
			require.NoError(t, client.WriteImmediate(ctx, region.Remote(), 100, src, uint32(i)))
			require.NoError(t, client.SendImmediate([]byte("abc"), uint32(1000+i)))
			require.Equal(t, [2]int{i, 100}, testenv.Receive(t, arrivals))
			require.Equal(t, [2]int{1000 + i, 3}, testenv.Receive(t, arrivals))
		}
	})
}

func TestBadOperationsAreRefusedLocallyAndTheConnectionLives(t *testing.T) {
	l, ctx := rig.NewLoop(t, loop.Config{}), testenv.Context(t)
	client, server := rig.Connect(t, l, qpactor.Config{MaxMessageSize: 1000}, qpactor.Handler{}, qpactor.Handler{})
	remote, b := rig.Expose(t, server.Memory(), 4096, qpactor.AllowWrite).Remote(), rig.ReadBuffer(t, client, 4096)
	require.ErrorIs(t, client.Write(ctx, remote, 1, b), qpactor.ErrOutOfBounds)
	require.ErrorIs(t, client.Write(ctx, remote, 1<<64-1, b), qpactor.ErrOutOfBounds)
	require.ErrorIs(t, client.Read(ctx, b, remote, 0), qpactor.ErrNoRight)
	require.ErrorIs(t, client.Send(make([]byte, 1001)), qpactor.ErrTooLarge)
	require.ErrorContains(t, client.WriteFunc(remote, 0, b, nil), "done is nil")

	plain, err := client.Memory().NewBuffer(8)
	require.NoError(t, err)
	require.True(t, plain.Release())
	next, err := client.Memory().NewBuffer(8)
	require.NoError(t, err)
	require.False(t, plain.Release())
	require.ErrorIs(t, client.Write(ctx, remote, 0, plain), qpactor.ErrReleased)
	require.ErrorIs(t, client.SendBuffer(plain), qpactor.ErrReleased)
	assert.Nil(t, plain.Bytes())
	require.True(t, next.Release(), "the stale release must not have freed its successor")

	require.NoError(t, client.Write(ctx, remote, 0, b))
}

func TestARevokedRegionIsNeverRead(t *testing.T) {
	rig.EachMode(t, func(t *testing.T, l *loop.Loop, config qpactor.Config) {
		ends := rig.NewRecorder()
		client, server := rig.Connect(t, l, config, ends.Handler(), ends.Handler())
		region, dst := rig.Expose(t, server.Memory(), 4096, qpactor.AllowRead), rig.ReadBuffer(t, client, 4096)
		require.NoError(t, client.Read(testenv.Context(t), dst, region.Remote(), 0))
		require.NoError(t, region.Revoke())
		copy(region.Bytes(), "secret")
		require.Error(t, client.Read(testenv.Context(t), dst, region.Remote(), 0))
		assert.Equal(t, make([]byte, 4096), dst.Bytes())
		require.Error(t, errors.Join(testenv.Receive(t, ends.Closed), testenv.Receive(t, ends.Closed)))
	})
}

func TestAnAbandonedReadNeverLandsInItsBuffersSuccessor(t *testing.T) {
	l, size := rig.NewLoop(t, loop.Config{}), testenv.Scale(32<<20, 2<<20)
	client, server := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	remote := rig.Expose(t, server.Memory(), size, qpactor.AllowRead).Remote()
	testenv.Eventually(t, func() bool {
		dst := rig.ReadBuffer(t, client, size)
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(testenv.Scale(1, 20))*time.Millisecond)
		defer cancel()
		err := client.Read(ctx, dst, remote, 0)
		underWay := client.Stats().Reads == 1
		require.True(t, dst.Release())

		next := rig.ReadBuffer(t, client, size)
		copy(next.Bytes(), bytes.Repeat([]byte{7}, size))
		require.NoError(t, client.Flush(testenv.Context(t)))
		require.Equal(t, size, bytes.Count(next.Bytes(), []byte{7}))
		require.True(t, next.Release())
		return errors.Is(err, context.DeadlineExceeded) && underWay
	})
}

func TestReadsBeyondTheAgreedDepthWaitTheirTurn(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	region := rig.Expose(t, rig.MemoryOn(t, l), 64*1000, qpactor.AllowRead)
	copy(region.Bytes(), testenv.Pattern(1, 64*1000))
	for _, depths := range [][2]int{{16, 1}, {2, 16}, {3, 5}} {
		accepted := make(chan *qpactor.Conn, 1)
		address := rig.Listen(t, l, qpactor.Config{ReadDepth: depths[1]}, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { accepted <- c }})
		client := rig.Dial(t, l, address, qpactor.Config{ReadDepth: depths[0]}, qpactor.Handler{})
		agreed := min(depths[0], depths[1])
		if !testenv.Device(t).Info().Capabilities.Has(verbs.CapWaitsForReceive) {
			agreed = depths[0] // siw raises the acceptor's depth to what the dialler asks for.
		}
		for _, c := range []*qpactor.Conn{client, testenv.Receive(t, accepted)} {
			dst, results := rig.ReadBuffer(t, c, 64*1000), make(chan error, 64)
			clear(dst.Bytes())
			for i := range 64 {
				require.NoError(t, c.ReadFunc(dst.Slice(i*1000, (i+1)*1000), region.Remote(), uint64(i*1000), func(err error) { results <- err }))
			}
			assert.LessOrEqual(t, c.Stats().Reads, agreed)
			for range 64 {
				require.NoError(t, testenv.Receive(t, results))
			}
			require.True(t, bytes.Equal(region.Bytes(), dst.Bytes()))
		}
	}
	c := rig.Dial(t, l, rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{}), qpactor.Config{ReadDepth: -1}, qpactor.Handler{})
	require.ErrorIs(t, c.Read(testenv.Context(t), rig.ReadBuffer(t, c, 8), region.Remote(), 0), errors.ErrUnsupported)
}
