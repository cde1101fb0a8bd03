package loop_test

import (
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
)

// With one P, a goroutine that spins for another keeps it waiting for a whole time slice of 10 ms or more.
func TestCloseDoesNotSpin(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("emulation costs more CPU than the spin would")
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	used := func() time.Duration {
		var usage syscall.Rusage
		require.NoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	var costs []time.Duration
	for range 21 {
		l, err := loop.New(loop.Config{})
		require.NoError(t, err)
		ran := make(chan struct{})
		require.NoError(t, l.Do(func() { close(ran) }))
		<-ran
		before := used()
		require.NoError(t, l.Close())
		costs = append(costs, used()-before)
	}
	slices.Sort(costs)
	assert.Less(t, costs[len(costs)/2], 5*time.Millisecond, "CPU time of each Close: %v", costs)
}
