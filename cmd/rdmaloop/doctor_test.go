package main

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// consult runs the doctor under wrapper, and checks its status, its first problem and that problem's fix.
func consult(t *testing.T, wrapper []string, status int, code, fix string) doctorReport {
	t.Helper()
	child := testenv.StartUnder(t, wrapper, "rdmaloop", "doctor", "--json", "--timeout", testenv.Timeout().String())
	assert.Equal(t, status, child.Wait())
	// libibverbs may have warned on stderr first.
	_, body, _ := strings.Cut(child.Output(), "{")
	report := decode[doctorReport](t, "{"+body)
	require.NotEmpty(t, report.Problems)
	assert.Equal(t, code, report.Problems[0].Code)
	var text strings.Builder
	report.print(&text)
	t.Log("\n" + text.String())
	assert.Contains(t, text.String(), fix)
	return report
}

func TestDoctorFindsAWorkingMachineUsable(t *testing.T) {
	testenv.CheckLeaks(t)
	status, out, _ := command(t, "doctor", "--json")
	require.Equal(t, exitOK, status, out)
	report := decode[doctorReport](t, out)
	assert.Equal(t, usable, report.Verdict)
	assert.Equal(t, testenv.ProviderName(), report.Provider.Name)
	assert.Empty(t, report.Problems)
	require.Len(t, report.Devices, 1)
	assert.Equal(t, report.Devices[0].Name, report.Devices[0].Driver+"0")
	assert.Zero(t, report.Devices[0].RingBytes)
	assert.Equal(t, "active", report.Devices[0].Ports[0].State)
	assert.Contains(t, report.Devices[0].Ports[0].Addresses, testenv.Host())
	require.Len(t, report.Connections, 1)
	assert.Equal(t, testenv.Host(), report.Connections[0].Address)
	assert.Positive(t, report.Connections[0].RoundTrip)

	status, out, _ = command(t, "doctor")
	t.Log("\n" + out)
	assert.Equal(t, exitOK, status)
	assert.Contains(t, out, "to "+testenv.Host().String()+": connected in")
}

func TestDoctorTellsTheEmbeddedProviderFromADevice(t *testing.T) {
	report := consult(t, testenv.WithoutDevices(t), exitEmbeddedOnly, "no-device", "rdma link add rxe0 type rxe netdev")
	assert.Equal(t, providerReport{Name: verbs.Soft, Reason: "this machine has no RDMA device"}, report.Provider)
	require.Len(t, report.Connections, 1)
	assert.True(t, report.Connections[0].Address.IsLoopback())
}

func TestDoctorRefusesAProviderThatDoesNotExist(t *testing.T) {
	consult(t, []string{"env", "RDMALOOP_PROVIDER=fast"}, exitFailed, "provider-unknown", "unset RDMALOOP_PROVIDER")
}

func TestDoctorFindsHiddenDeviceFiles(t *testing.T) {
	report := consult(t, testenv.After(t, "mount -t tmpfs none /dev/infiniband"), exitFailed, "device-hidden", "--device /dev/infiniband")
	assert.Equal(t, []string{testenv.Device(t).String()}, report.KernelDevices)
}

func TestDoctorFindsAMissingLibrary(t *testing.T) {
	testenv.RequireGuest(t)
	hide := "mount --bind /dev/null " + verbs.Installed().Libraries[1].Path
	report := consult(t, testenv.After(t, hide), exitFailed, "library-missing", "apt install libibverbs1 librdmacm1")
	assert.Empty(t, report.Libraries[0].Error)
	assert.Contains(t, report.Libraries[1].Error, "librdmacm")
}

func TestDoctorFindsAMissingDriver(t *testing.T) {
	consult(t, testenv.After(t, "mount -t tmpfs none /etc/libibverbs.d"), exitFailed, "device-unusable", "ibverbs-providers")
}

func asNobody(memlock string) []string {
	return strings.Fields("prlimit --memlock=" + memlock + " setpriv --reuid 65534 --regid 65534 --clear-groups")
}

func TestDoctorFindsDeviceFilesThatTheUserMayNotOpen(t *testing.T) {
	private := testenv.After(t, "cp -a /dev/infiniband /tmp/private; chmod 600 /tmp/private/*; "+
		"mount --bind /tmp/private /dev/infiniband; mount -o remount,bind,dev /dev/infiniband")
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll("/tmp/private")) })
	consult(t, append(private, asNobody("8388608")...), exitFailed, "device-permission", "chmod a+rw")
}

func TestDoctorFindsALockedMemoryLimitThatIsTooLow(t *testing.T) {
	testenv.RequireGuest(t)
	report := consult(t, asNobody("16384"), exitFailed, codeLockedMemory, "ulimit -l unlimited")
	assert.Equal(t, lockedMemory{Limit: 16384}, report.LockedMemory)
	assert.Len(t, report.Problems, 1)
}

func TestDoctorWarnsOfALockedMemoryLimitThatAllowsLittle(t *testing.T) {
	testenv.RequireGuest(t)
	consult(t, asNobody("2097152"), exitOK, codeLockedMemory, "ulimit -l unlimited")
}

func TestDoctorFindsAPortThatIsDown(t *testing.T) {
	device, netdev, _ := testenv.AddDownDevice(t)
	report := consult(t, nil, exitOK, "port-down", "ip link set "+netdev+" up")
	assert.Equal(t, "port 1 of "+device+" is down", report.Problems[0].What)
	assert.Len(t, report.Connections, 1)
}

func TestPortsThatNoGuestHasGetTheirOwnFixes(t *testing.T) {
	for want, port := range map[string]portReport{
		"sudo systemctl start opensm":                 {state: verbs.PortInit, link: verbs.LinkInfiniBand},
		"sudo modprobe ib_ipoib":                      {state: verbs.PortActive, link: verbs.LinkInfiniBand},
		"sudo ip address add ADDRESS/PREFIX dev ens1": {state: verbs.PortActive, link: verbs.LinkEthernet, Interface: "ens1"},
	} {
		p, found := portProblem("mlx5_0", port)
		assert.True(t, found)
		assert.True(t, slices.ContainsFunc(p.Fixes, func(f fix) bool { return f.Command == want }), "%v", p)
	}
}

func TestDoctorFindsTwoDevicesThatAnswerARPForEachOther(t *testing.T) {
	_, netdev, _ := testenv.AddDevice(t)
	testenv.Configure(t, "ip address add 192.0.2.99/24 metric 100 dev "+netdev)
	report := consult(t, nil, exitOK, "arp", "arp_ignore=1 net.ipv4.conf.all.arp_announce=2")
	assert.Contains(t, report.Problems[0].What, "both on 192.0.2.0/24")

	for setting, value := range map[string]string{"arp_ignore": "1", "arp_announce": "2"} {
		path := "/proc/sys/net/ipv4/conf/all/" + setting
		require.NoError(t, os.WriteFile(path, []byte(value), 0))
		t.Cleanup(func() { assert.NoError(t, os.WriteFile(path, []byte("0"), 0)) })
	}
	cured := testenv.Start(t, "rdmaloop", "doctor")
	assert.Equal(t, exitOK, cured.Wait())
	assert.NotContains(t, cured.Output(), "Problem")
}

func TestDoctorAdvisesSoftRoCEOnAnInterfaceThatHasAnAddress(t *testing.T) {
	testenv.RequireGuest(t)
	const links = `for d in /sys/class/infiniband* /dev/infiniband; do mount -t tmpfs none $d; done; unset RDMALOOP_PROVIDER
		ip link set lo up; ip link add bare0 up type dummy; ip link add used0 up type dummy; ip address add 198.51.100.1/24 dev used0
		exec "$@"`
	consult(t, []string{"unshare", "--mount", "--net", "sh", "-ec", links, "sh"}, exitEmbeddedOnly, "no-device", "type rxe netdev used0")
}

func TestDoctorSaysWhySIWIsPassedOver(t *testing.T) {
	if testenv.Device(t).Info().Driver != "siw" {
		t.Skip("needs siw")
	}
	report := consult(t, []string{"env", "-u", "RDMALOOP_PROVIDER"}, exitEmbeddedOnly, "siw-only", "export RDMALOOP_PROVIDER=rdmacore")
	assert.Equal(t, verbs.Soft, report.Provider.Name)
}

func TestDoctorNamesTheSettingThatWouldAbortMLX5(t *testing.T) {
	testenv.RequireGuest(t)
	consult(t, []string{"env", "MLX5_SINGLE_THREADED=1"}, exitOK, "single-threaded", "unset MLX5_SINGLE_THREADED")
}

func TestOnlyASoftRoCELinkIsAdvisedToBeMadeAgain(t *testing.T) {
	advice := func(driver string) (commands []string) {
		for _, f := range connectionProblem(connectionReport{Device: "dev0"}, driver, "eth3", os.ErrDeadlineExceeded).Fixes {
			commands = append(commands, f.Command)
		}
		return commands
	}
	assert.Contains(t, advice("rxe"), "sudo rdma link del dev0 && sudo rdma link add dev0 type rxe netdev eth3")
	assert.NotContains(t, strings.Join(advice("mlx5"), "\n"), "link del")
}
