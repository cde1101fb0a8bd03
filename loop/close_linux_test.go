package loop_test

import (
	"runtime"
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
	least := time.Hour
	for range 20 {
		l, err := loop.New(loop.Config{})
		require.NoError(t, err)
		before := used()
		require.NoError(t, l.Close())
		least = min(least, used()-before)
	}
	assert.Less(t, least, 4*time.Millisecond, "CPU time of the cheapest Close")
}
