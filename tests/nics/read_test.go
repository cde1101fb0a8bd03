//go:build cgo && linux

package nics

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// destinations returns makers of each kind of buffer that a READ can be given.
func destinations(t *testing.T, m qpactor.Memory, size int) map[string]func() qpactor.Buffer {
	return map[string]func() qpactor.Buffer{
		"ordinary bytes": func() qpactor.Buffer { return qpactor.Bytes(make([]byte, size)) },
		"a pooled buffer": func() qpactor.Buffer {
			b := must(m.NewReadBuffer(size))
			t.Cleanup(func() { b.Release() })
			return b
		},
		"a region": func() qpactor.Buffer {
			region := must(m.Expose(size, qpactor.AllowWrite))
			t.Cleanup(func() { _ = region.Close() })
			return region.Buffer(0, size)
		},
	}
}

func lastSink(size int) qpactor.Remote {
	seen := observe()
	return qpactor.Remote{Addr: uint64(seen.lastSinkAddress), Key: uint32(seen.lastSinkKey), Length: uint64(size), Rights: qpactor.AllowWrite}
}

func TestNoPeerLearnsAKeyToWhereAnothersReadLands(t *testing.T) {
	const size = 4096
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		one, other := must(dialEcho(t, l, ln, qpactor.Config{})), must(dialEcho(t, l, ln, qpactor.Config{}))
		source := must(one.Memory().Register(noise(size), qpactor.AllowRead))
		defer source.Close()
		for name, destination := range destinations(t, one.Memory(), size) {
			dst := destination()
			require.NoError(t, one.Read(patient(t), dst, source.Remote(), 0))
			told := lastSink(size)
			require.NoError(t, other.Read(patient(t), dst, source.Remote(), 0))
			require.NotEqual(t, told.Key, lastSink(size).Key, "the key for %s", name)
			// All ends share one loop, so this WRITE can do all that one from the first peer could.
			require.NoError(t, one.Write(patient(t), told, 0, qpactor.Bytes([]byte("late"))))
			require.Equal(t, noise(size), dst.Bytes(), name)
		}
	}, irdmaIWARP, cxgb4, erdma)
}

func TestAReadThatLosesAPacketNeverSucceeds(t *testing.T) {
	const size = 8192
	needs(t, provider.QuirkReadCompletesEarly, rxe, "succeeded with bytes missing", func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		for _, config := range []qpactor.Config{{}, {Raw: true}} {
			ln, _ := serveEcho(t, l, config)
			memory := must(qpactor.MemoryOn(l, device(t)))
			source := must(memory.Register(noise(size), qpactor.AllowRead))
			defer source.Close()
			for name, destination := range destinations(t, memory, size) {
				c := must(dialEcho(t, l, ln, config))
				inject(faults{})
				require.NoError(t, c.Read(patient(t), destination(), source.Remote(), 0))
				inject(faults{readLosesPacket: true})
				err := c.Read(patient(t), destination(), source.Remote(), 0)
				require.Error(t, err, "a READ into %s succeeded with bytes missing", name)
				require.Error(t, c.end(t))
			}
		}
	})
}

func TestAReadDoesNotWaitForTheMessageBehindIt(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l, config := openLoop(t, loop.Config{Inline: true}), qpactor.Config{Raw: true, RecvDepth: 1}
		ln := must(qpactor.Listen(l, host+":0", config, qpactor.Handler{OnOpen: (*qpactor.Conn).Pause}))
		c := must(dialEcho(t, l, ln, config))
		source := must(c.Memory().Register(noise(8192), qpactor.AllowRead))
		defer source.Close()
		dst, result := must(c.Memory().NewReadBuffer(8192)), make(chan error, 4)
		defer dst.Release()
		require.NoError(t, c.Send([]byte("takes the one receive")))
		require.NoError(t, c.Flush(patient(t)))
		// On an inline loop the two share a batch.
		require.NoError(t, c.Do(func() {
			result <- c.ReadFunc(dst, source.Remote(), 0, func(err error) { result <- err })
			result <- c.Send([]byte("waits for a receive"))
		}))
		for range 3 {
			select {
			case err := <-result:
				require.NoError(t, err)
			case <-patient(t).Done():
				t.Fatal("the READ got no result")
			}
		}
		c.Abort(nil)
	}, rxe)
}

func TestAnEmptyReadIsNeverSentToAnIWARPPeer(t *testing.T) {
	needs(t, provider.QuirkEmptyReadMisanswered, siw, "bad response", func(t *testing.T, _ nic) {
		c, _ := connectEcho(t, openLoop(t, loop.Config{}), qpactor.Config{})
		region := must(c.Memory().Expose(16, qpactor.AllowRead))
		defer region.Close()
		require.NoError(t, c.Read(patient(t), qpactor.Bytes(nil), region.Remote(), 16))
		require.NoError(t, c.Read(patient(t), qpactor.Bytes(nil), qpactor.Remote{Rights: qpactor.AllowRead}, 0))
		c.echo(t, 1)
	})
}
