//go:build linux

package bufpool

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLargePagesCostBuffersNeitherTheirAlignmentNorAPageEach(t *testing.T) {
	defer func(size int) { pageSize = size }(pageSize)
	pageSize = 64 << 10
	for _, size := range []int{4 << 10, 32 << 10, 64 << 10} {
		const total = 16 << 20
		budget := NewBudget(Unlimited, "")
		pool := NewPool(func([]byte) (uint32, io.Closer, error) { return 1, io.NopCloser(nil), nil }, Budgets{budget}, Alignment)
		defer pool.Close()
		for range total / size {
			b, err := pool.Get(size, Essential)
			require.NoError(t, err)
			defer b.Put()
			require.Zero(t, (b.Addr+Headroom)%Alignment)
		}
		assert.Less(t, budget.Usage().Bytes, int64(total/size*(size+Alignment)+4<<20), "buffers of %d bytes", size)
	}
}
