package testenv

import (
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// RequireGuest skips a test that changes the machine's mounts, links or devices, unless that is the guest.
func RequireGuest(t testing.TB) {
	t.Helper()
	if !InGuest() {
		t.Skip("needs the kernel's RDMA stack; see scripts/test-kernel")
	}
}

// After is a wrapper for [StartUnder]: the child has the default choice of
// provider, and mounts of its own, which a shell script changes first. On siw, which
// the default would pass over, it asks for the kernel's stack.
func After(t testing.TB, script string) []string {
	t.Helper()
	RequireGuest(t)
	if Device(t).Info().Driver != "siw" {
		script += "; unset RDMALOOP_PROVIDER"
	}
	return []string{"unshare", "--mount", "sh", "-ec", script + `; exec "$@"`, "sh"}
}

// WithoutDevices is a wrapper for [StartUnder]: the child has the default choice of provider, and sees no RDMA device.
func WithoutDevices(t testing.TB) []string {
	t.Helper()
	if InGuest() {
		return After(t, "for d in /sys/class/infiniband* /dev/infiniband; do mount -t tmpfs none $d; done; unset RDMALOOP_PROVIDER")
	}
	if present := verbs.Installed().KernelDevices; len(present) > 0 {
		t.Skipf("this machine has %v", present)
	}
	return []string{"env", "-u", "RDMALOOP_PROVIDER"}
}

// AddDevice gives the guest a second device until the test ends, on a dummy link.
// Use it only from children: a process keeps descriptors for each device that it has seen.
func AddDevice(t testing.TB) (device, netdev string, addr netip.Addr) {
	t.Helper()
	RequireGuest(t)
	driver := strings.TrimSuffix(Device(t).String(), "0")
	device, netdev, addr = driver+"9", "dummy9", netip.MustParseAddr("198.51.100.9")
	Configure(t, "ip link add "+netdev+" up type dummy")
	t.Cleanup(func() { Configure(t, "ip link del "+netdev) })
	Configure(t, "ip address add "+addr.String()+"/24 dev "+netdev)
	Configure(t, "rdma link add "+device+" type "+driver+" netdev "+netdev)
	t.Cleanup(func() { Configure(t, "rdma link del "+device) })
	return device, netdev, addr
}

// AddDownDevice is [AddDevice] with the link down.
func AddDownDevice(t testing.TB) (device, netdev string, addr netip.Addr) {
	t.Helper()
	device, netdev, addr = AddDevice(t)
	Configure(t, "ip link set "+netdev+" down")
	return device, netdev, addr
}

// Configure runs a command that changes the guest, given as words with spaces between them.
func Configure(t testing.TB, line string) {
	t.Helper()
	RequireGuest(t)
	words := strings.Fields(line)
	output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	require.NoError(t, err, "%s: %s", line, output)
}
