package qpactor_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestANewBufferHoldsZerosWhateverUsedItsMemoryBefore(t *testing.T) {
	inbox := rig.NewRecorder()
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	ctx, memory, secret := testenv.Context(t), c.Memory(), bytes.Repeat([]byte{'s'}, 100_000)
	far := rig.Expose(t, server.Memory(), len(secret), qpactor.AllowRead|qpactor.AllowWrite)
	for name, get := range map[string]func(int) (qpactor.Buffer, error){
		"NewBuffer":            memory.NewBuffer,
		"NewReadBuffer":        memory.NewReadBuffer,
		"NewBufferContext":     func(size int) (qpactor.Buffer, error) { return memory.NewBufferContext(ctx, size) },
		"NewReadBufferContext": func(size int) (qpactor.Buffer, error) { return memory.NewReadBufferContext(ctx, size) },
	} {
		for _, size := range []int{8, 1000, 4096, len(secret)} {
			// The library's own copies pass through the same pools.
			require.NoError(t, c.Write(ctx, far.Remote(), 0, qpactor.Bytes(secret[:size])))
			require.NoError(t, c.Read(ctx, qpactor.Bytes(make([]byte, size)), far.Remote(), 0))
			for range 2 {
				b, err := get(size)
				require.NoError(t, err)
				all := b.Bytes()[:cap(b.Bytes())]
				require.Equal(t, len(all), bytes.Count(all, []byte{0}), "zeros in %d bytes from %s", size, name)
				copy(all, secret)
				b.Release()
			}
		}
	}
}

func TestNoSliceThatIsHandedOutReachesPastItsBytes(t *testing.T) {
	spare := make(chan int, 3)
	c, _ := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{},
		qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			kept := m.Retain()
			defer kept.Release()
			for _, data := range [][]byte{m.Data, kept.Bytes(), kept.Slice(0, 1).Bytes()} {
				spare <- cap(data) - len(data)
			}
		}})
	for _, size := range []int{3, 1500, 100_001} {
		require.NoError(t, c.Send(testenv.Pattern(1, size)))
		for range cap(spare) {
			assert.Zero(t, testenv.Receive(t, spare), "a message of %d bytes", size)
		}
	}
}
