package bufpool_test

import (
	"io"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

func TestCallersThatFindThePoolEmptyTogetherShareOneSlab(t *testing.T) {
	var registrations atomic.Int32
	pool := bufpool.NewPool(func([]byte) (uint32, io.Closer, error) {
		registrations.Add(1)
		// A device is slow, so the other callers arrive meanwhile.
		time.Sleep(5 * time.Millisecond)
		return 1, registration(func() {}), nil
	}, bufpool.Budgets{bufpool.NewBudget(bufpool.Unlimited, "")}, os.Getpagesize())
	defer pool.Close()
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			if b, err := pool.Get(100, bufpool.Newcomer); assert.NoError(t, err) {
				b.Put()
			}
		})
	}
	callers.Wait()
	assert.EqualValues(t, 1, registrations.Load())
}
