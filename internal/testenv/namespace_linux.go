package testenv

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// EnterNetworkNamespace locks the test's goroutine to its thread for good, and moves that thread
// into a new network namespace that has only loopback. Other goroutines stay outside.
//
// It skips the test if the process may not make a namespace. It also skips in the guest, whose
// device would have no interface in there.
func EnterNetworkNamespace(t testing.TB) {
	t.Helper()
	if InGuest() {
		t.Skip("only the embedded provider serves loopback")
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		t.Skipf("cannot make a network namespace: %v", err)
	}
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	defer unix.Close(socket) //nolint:errcheck // It was never used.
	loopback, err := unix.NewIfreq("lo")
	require.NoError(t, err)
	loopback.SetUint16(unix.IFF_UP)
	require.NoError(t, unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, loopback))
}
