//go:build cgo && linux

package nics

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// workOut takes a managed and a raw connection through their whole life, on default settings.
func workOut(t *testing.T, n nic) {
	require.Equal(t, n.driver, device(t).Info().Driver)
	l := openLoop(t, loop.Config{})
	for _, config := range []qpactor.Config{{}, {Raw: true}} {
		c, server := connectEcho(t, l, config)
		sizes := []int{0, 1, 8, 72, 73, 80, 81, 1000, 4096}
		if !config.Raw {
			sizes = append(sizes, 20_000, 512<<10)
		}
		for _, size := range sizes {
			c.echo(t, size)
		}
		for _, size := range []int{1, 64, 300_000} {
			c.writeAndRead(t, size)
		}
		c.gatherAndScatter(t)
		require.NoError(t, c.Close())
		require.NoError(t, c.end(t))
		require.NoError(t, server.end(t))
	}
}

func (c client) writeAndRead(t *testing.T, size int) {
	t.Helper()
	// Both ends are on one loop, so they share its regions.
	region := must(c.Memory().Expose(size, qpactor.AllowRead|qpactor.AllowWrite))
	out, back := must(c.Memory().NewBuffer(size)), must(c.Memory().NewReadBuffer(size))
	copy(out.Bytes(), noise(size))
	require.NoError(t, c.Write(patient(t), region.Remote(), 0, out))
	require.Equal(t, noise(size), region.Bytes())
	require.NoError(t, c.Read(patient(t), back, region.Remote(), 0))
	require.Equal(t, noise(size), back.Bytes())
	out.Release()
	back.Release()
	require.NoError(t, region.Close())
}

// gatherAndScatter uses the caller's own memory, in more parts than some NICs have SGEs.
func (c client) gatherAndScatter(t *testing.T) {
	t.Helper()
	const parts, size = 8, 500
	source := must(c.Memory().Register(noise(parts*size), qpactor.AllowRead))
	sink := must(c.Memory().Register(make([]byte, parts*size), 0))
	var buffers []qpactor.Buffer
	var segments []qpactor.Segment
	for at := 0; at < parts*size; at += size {
		buffers = append(buffers, source.Buffer(at, size))
		segments = append(segments, qpactor.Segment{Local: sink.Buffer(at, size), Remote: source.Remote(), Offset: uint64(at)})
	}
	require.NoError(t, c.SendParts(buffers...))
	c.expect(t, source.Bytes())
	require.NoError(t, c.ReadBatch(patient(t), segments))
	require.Equal(t, source.Bytes(), sink.Bytes())
	require.NoError(t, errors.Join(c.Flush(patient(t)), source.Close(), sink.Close()))
}

func TestAConnectionWorksOnEveryNIC(t *testing.T) { on(t, workOut, withRC...) }

func TestAtomicsWorkWhereTheNICHasThem(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		region := must(c.Memory().Expose(8, qpactor.AllowAtomic))
		require.EqualValues(t, 0, must(c.FetchAdd(patient(t), region.Remote(), 0, 5)))
		require.EqualValues(t, 5, must(c.CompareSwap(patient(t), region.Remote(), 0, 5, 9)))
		require.EqualValues(t, 9, must(c.FetchAdd(patient(t), region.Remote(), 0, 0)))
		require.NoError(t, region.Close())
	}, mlx5IB, hfi1)
}

func TestAClosedPortIsToldFromARejection(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		_, err := qpactor.Dial(patient(t), l, host+":7471", qpactor.Config{}, qpactor.Handler{})
		require.ErrorIs(t, err, cmevents.ErrNoListener)
		ln := must(qpactor.Listen(l, host+":0", qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) { _ = r.Reject(nil) }}))
		_, err = dialEcho(t, l, ln, qpactor.Config{})
		require.ErrorIs(t, err, cmevents.ErrRejected)
	}, mlx5IB, cxgb4, erdma)
}

func TestLoopbackOnInfiniBandIsRefusedWithTheAddressToUse(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		require.False(t, device(t).Info().Capabilities.Has(verbs.CapLoopbackAddress))
		l := openLoop(t, loop.Config{})
		ln := must(qpactor.Listen(l, "0.0.0.0:0", qpactor.Config{}, qpactor.Handler{}))
		loopback := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), ln.Addr().Port())
		_, err := qpactor.Dial(patient(t), l, loopback.String(), qpactor.Config{}, qpactor.Handler{})
		require.ErrorContains(t, err, "do not serve loopback addresses")
		require.ErrorContains(t, err, host+" (nic0)")
	}, mlx5IB, hfi1)
}

func TestEachLoopOfAGroupHasItsOwnCompletionVector(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		const loops = 4
		g := must(loop.NewGroup(loops, loop.Config{}))
		defer g.Close()
		config := qpactor.Config{Raw: true}
		ln := must(qpactor.ListenGroup(g, host+":0", config, newInbox().echoing()))
		for range loops {
			must(dialEcho(t, g.Loops()[0], ln, config)).echo(t, 100)
		}
		require.Equal(t, loops, observe().vectors)
	}, mlx5RoCE)
}
