package testenv

import (
	"net/netip"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// RequireGuest skips the test unless it runs in the guest. A test must call it before it changes
// the machine's mounts, links or devices.
func RequireGuest(t testing.TB) {
	t.Helper()
	if !InGuest() {
		t.Skip("needs the kernel's RDMA stack; see scripts/test-kernel")
	}
}

// After returns a wrapper for [StartUnder] that gives the child a mount namespace of its own, and
// runs a shell script there first. The child makes the default choice of provider, except on siw:
// the default would pass siw over, so there the child still asks for the kernel's stack. After
// skips the test outside the guest.
func After(t testing.TB, script string) []string {
	t.Helper()
	RequireGuest(t)
	if Device(t).Info().Driver != "siw" {
		script += "; unset RDMALOOP_PROVIDER"
	}
	return []string{"unshare", "--mount", "sh", "-ec", script + `; exec "$@"`, "sh"}
}

// WithoutDevices returns a wrapper for [StartUnder] under which the child sees no RDMA device, and
// makes the default choice of provider.
func WithoutDevices(t testing.TB) []string {
	t.Helper()
	if InGuest() {
		const hideDevices = "for d in /sys/class/infiniband* /dev/infiniband; do mount -t tmpfs none $d; done"
		return After(t, hideDevices+"; unset RDMALOOP_PROVIDER")
	}
	if present := verbs.Installed().KernelDevices; len(present) > 0 {
		t.Skipf("this machine has %v", present)
	}
	return []string{"env", "-u", "RDMALOOP_PROVIDER"}
}

// AddDevice gives the guest a second device, on a dummy link, until the test ends. Only child
// processes should use the device, because a process keeps descriptors for each device that it has
// seen, and those would count as leaked.
func AddDevice(t testing.TB) (device, netdev string, addr netip.Addr) {
	t.Helper()
	RequireGuest(t)
	driver := strings.TrimSuffix(Device(t).String(), "0")
	device = driver + "9"
	netdev = "dummy9"
	addr = netip.MustParseAddr("198.51.100.9")
	Configure(t, "ip link add "+netdev+" up type dummy")
	t.Cleanup(func() { Configure(t, "ip link del "+netdev) })
	Configure(t, "ip address add "+addr.String()+"/24 dev "+netdev)
	Configure(t, "rdma link add "+device+" type "+driver+" netdev "+netdev)
	t.Cleanup(func() { Configure(t, "rdma link del "+device) })
	return device, netdev, addr
}

// AddDownDevice adds a device with [AddDevice], and then takes its link down.
func AddDownDevice(t testing.TB) (device, netdev string, addr netip.Addr) {
	t.Helper()
	device, netdev, addr = AddDevice(t)
	Configure(t, "ip link set "+netdev+" down")
	return device, netdev, addr
}

// Configure runs a command that changes the guest. The line is split at spaces, with no quoting.
func Configure(t testing.TB, line string) {
	t.Helper()
	RequireGuest(t)
	words := strings.Fields(line)
	output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	require.NoError(t, err, "%s: %s", line, output)
}
