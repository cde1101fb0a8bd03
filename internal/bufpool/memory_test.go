package bufpool_test

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

const mib = 1 << 20

// newPool also returns its budget, and the number of registrations so far.
func newPool(t *testing.T, limit int64) (*bufpool.Pool, *bufpool.Budget, *int) {
	budget, registrations := bufpool.NewBudget(limit, "ask for less"), new(int)
	pool := bufpool.NewPool(func([]byte) (uint32, io.Closer, error) {
		*registrations++
		return 1, registration(func() {}), nil
	}, bufpool.Budgets{budget}, os.Getpagesize())
	t.Cleanup(pool.Close)
	return pool, budget, registrations
}

func get(t *testing.T, pool *bufpool.Pool, size int) *bufpool.Buffer {
	t.Helper()
	b, err := pool.Get(size, bufpool.Essential)
	require.NoError(t, err)
	require.Len(t, b.Payload(size), size)
	return b
}

func TestAGrowingBufferLeavesNoSmallerOnesBehind(t *testing.T) {
	pool, budget, registrations := newPool(t, bufpool.Unlimited)
	for size := mib; size <= 16*mib; size += mib / 2 {
		get(t, pool, size).Put()
		require.Less(t, budget.Usage().Bytes, int64(size+size/4+2*mib))
	}
	assert.LessOrEqual(t, *registrations, 17, "sizes that are near each other share a buffer")
}

func TestLargeBuffersOfMixedSizesAreReused(t *testing.T) {
	pool, _, registrations := newPool(t, bufpool.Unlimited)
	for range 8 {
		for _, size := range []int{2 * mib, 3 * mib, 5 * mib} {
			get(t, pool, size).Put()
		}
	}
	assert.LessOrEqual(t, *registrations, 6)
}

func TestManyBuffersTakeLittleMoreThanTheirSize(t *testing.T) {
	for _, size := range []int{64 << 10, 64<<10 + 1, 600 << 10, mib, mib + 1} {
		pool, budget, _ := newPool(t, bufpool.Unlimited)
		for range 128 {
			get(t, pool, size)
		}
		assert.Less(t, budget.Usage().Bytes, int64(128*size*4/3+2*mib), "buffers of %d bytes", size)
	}
}

func TestPayloadsOfAPageOrMoreAreAlignedAndKeepTheirHeadroom(t *testing.T) {
	page := os.Getpagesize()
	pool, _, _ := newPool(t, bufpool.Unlimited)
	for _, size := range []int{page, page + 1, 3 * page, 100_000, mib + 1} {
		first, second := get(t, pool, size), get(t, pool, size)
		for _, b := range []*bufpool.Buffer{first, second} {
			assert.Zero(t, (b.Addr+bufpool.Headroom)%uint64(page), "a buffer of %d bytes", size)
		}
		for i := range first.Mem {
			first.Mem[i] = 1
		}
		assert.NotContains(t, second.Mem[:bufpool.Headroom], byte(1))
	}
}

func TestAnAdoptedBufferGoesBackToItsOwnerOnceFree(t *testing.T) {
	var recycled []*bufpool.Buffer
	b := bufpool.Adopt(make([]byte, 2*bufpool.Headroom), func(b *bufpool.Buffer) { recycled = append(recycled, b) })
	ticket := b.Lend()
	require.True(t, b.Hold(ticket))
	require.True(t, b.Release(ticket))
	assert.Empty(t, recycled)
	b.Drop()
	assert.Equal(t, []*bufpool.Buffer{b}, recycled)
	assert.Nil(t, b.Pool())
}

func TestWaitersForMemoryAreServedInTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, _, _ := newPool(t, 3*mib)
		held, served := get(t, pool, 2*mib), make(chan int, 4)
		// The last is small enough to be had at once, and must not overtake.
		for i, size := range []int{2 * mib, 2 * mib, mib + 1, 64} {
			go func() {
				if b, err := pool.GetContext(t.Context(), size, bufpool.Essential); assert.NoError(t, err) {
					served <- i
					b.Put()
				}
			}()
			synctest.Wait()
		}
		time.Sleep(time.Second)
		require.Empty(t, served)
		held.Put()
		assert.Equal(t, []int{0, 1}, []int{<-served, <-served})
		assert.ElementsMatch(t, []int{2, 3}, []int{<-served, <-served})
		synctest.Wait()
	})
}

func TestAWaitForMemoryEndsWithItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, _, _ := newPool(t, 3*mib)
		began := time.Now()
		_, err := pool.GetContext(t.Context(), 4*mib, bufpool.Essential)
		require.ErrorIs(t, err, syscall.ENOMEM)
		require.Zero(t, time.Since(began), "a size that can never fit must not wait")

		held := get(t, pool, 2*mib)
		defer held.Put()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err = pool.GetContext(ctx, 2*mib, bufpool.Essential)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "ask for less")

		time.AfterFunc(time.Second, pool.Close)
		_, err = pool.GetContext(t.Context(), 2*mib, bufpool.Essential)
		require.ErrorIs(t, err, net.ErrClosed)
	})
}
