package qpactor_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestTheWindowBoundsTheBytesInFlight(t *testing.T) {
	const size = 6 << 20
	// A slice has 256 KiB, or half of a smaller window, or an eighth of a larger one.
	for window, slices := range map[int]int{0: 8, 64 << 10: 2, 1 << 20: 4, 4 << 20: 8} {
		l := rig.NewLoop(t, loop.Config{})
		memory := rig.MemoryOn(t, l)
		theirs := rig.Expose(t, memory, size, qpactor.AllowRead)
		ours := rig.Expose(t, memory, size, qpactor.AllowRead)
		relay := testenv.NewRelay(t, rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{}))
		c := rig.Dial(t, l, relay.Addr, qpactor.Config{TransferWindow: window}, qpactor.Handler{})
		require.NoError(t, c.Flush(testenv.Context(t)))
		copy(theirs.Bytes(), testenv.Pattern(window, size))

		release := relay.Hold(0)
		t.Cleanup(release)
		done := make(chan error, 1)
		require.NoError(t, c.ReadFunc(ours.Buffer(0, size), theirs.Remote(), 0, func(err error) { done <- err }))
		testenv.Eventually(t, func() bool { return c.Stats().InFlight >= slices })
		stats := c.Stats()
		assert.Equal(t, slices, stats.InFlight, "a window of %d", window)
		assert.Equal(t, qpactor.WaitDevice, stats.Sending)
		release()
		require.NoError(t, testenv.Receive(t, done))
		assert.True(t, string(theirs.Bytes()) == string(ours.Bytes())) //nolint:testifylint // A diff would be huge.
		if window > 0 {
			assert.Equal(t, window, c.Stats().TransferWindow)
		}
		c.Abort(nil)
	}
}

func TestANegativeWindowIsRefused(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	_, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{TransferWindow: -1}, qpactor.Handler{})
	assert.ErrorAs(t, err, new(*verbs.LimitError))
}
