package slots_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/slots"
)

func TestAStaleKeyFindsAndRemovesNothing(t *testing.T) {
	var table slots.Table[int]
	stale, _ := table.Add(-1)
	table.Remove(stale)
	for i := range 1<<16 - 1 {
		key, _ := table.Add(i)
		table.Remove(stale)
		_, foundStale := table.Get(stale)
		value, found := table.Get(key)
		if foundStale || !found || value != i || key>>slots.KeyBits != 0 {
			require.FailNow(t, "wrong routing", "reuse %d has key %#x, and gives %d, %v; the stale key gives %v", i, key, value, found, foundStale)
		}
		table.Remove(key)
	}
	_, found := table.Get(12345)
	assert.False(t, found, "a key that was never given out")
}

func TestAFullTableRefusesUntilAnEntryLeaves(t *testing.T) {
	var table slots.Table[struct{}]
	var last slots.Key
	for range slots.Capacity {
		last, _ = table.Add(struct{}{})
	}
	_, added := table.Add(struct{}{})
	require.False(t, added)
	table.Remove(last)
	_, added = table.Add(struct{}{})
	assert.True(t, added)
}
