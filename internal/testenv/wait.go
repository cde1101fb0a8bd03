package testenv

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Receive returns the next value of a channel, and fails the test if none comes within [Timeout].
func Receive[T any](t testing.TB, from <-chan T, msgAndArgs ...any) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(Timeout()):
		require.FailNow(t, "nothing came in time", msgAndArgs...)
	}
	return value
}

// Eventually waits until condition holds, and fails the test if it does not within [Timeout].
func Eventually(t testing.TB, condition func() bool, msgAndArgs ...any) {
	t.Helper()
	require.Eventually(t, condition, Timeout(), time.Millisecond, msgAndArgs...)
}
