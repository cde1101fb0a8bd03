package bufpool_test

import (
	"flag"
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

type registration func()

func (r registration) Close() error { r(); return nil }

func TestBuffersNeverOverlapNorPassTheBudget(t *testing.T) {
	const limit = 4 << 20
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		require.NoError(t, seed.Set("1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		budget, registered := bufpool.NewBudget(limit, "ask for less"), 0
		pool := bufpool.NewPool(func(mem []byte) (uint32, io.Closer, error) {
			registered += len(mem)
			return 1, registration(func() { registered -= len(mem) }), nil
		}, bufpool.Budgets{budget}, 4096)
		var held []*bufpool.Buffer
		t.Repeat(map[string]func(*rapid.T){
			"get": func(t *rapid.T) {
				size := rapid.IntRange(0, 3<<19).Draw(t, "size")
				b, err := pool.Get(size, bufpool.Essential)
				if err != nil {
					require.ErrorIs(t, err, syscall.ENOMEM)
					require.ErrorContains(t, err, "ask for less")
					require.NotEmpty(t, held, "idle slabs must make room")
					return
				}
				require.Len(t, b.Payload(size), size)
				for _, other := range held {
					require.True(t, b.Addr+uint64(len(b.Mem)) <= other.Addr || other.Addr+uint64(len(other.Mem)) <= b.Addr)
				}
				held = append(held, b)
			},
			"put": func(t *rapid.T) {
				if len(held) == 0 {
					t.Skip()
				}
				held[0].Put()
				held = held[1:]
			},
			"trim": func(*rapid.T) { pool.Trim() },
			"": func(t *rapid.T) {
				usage := budget.Usage()
				require.EqualValues(t, registered, usage.Bytes)
				require.LessOrEqual(t, registered, limit)
				require.Len(t, held, usage.InUse)
			},
		})
		pool.Close()
		require.Zero(t, registered)
		for _, b := range held {
			b.Mem[len(b.Mem)-1] = 1 // It must still be mapped.
			b.Put()
		}
		require.Zero(t, budget.Usage())
	})
}
