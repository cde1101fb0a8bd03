package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/verbs"
)

const codeLockedMemory = "locked-memory"

var containerFix = fix{"docker run --device /dev/infiniband --network host --ulimit memlock=-1 ...", "in a container"}

func driverFixes() []fix {
	return []fix{
		{"sudo apt install libibverbs1 librdmacm1 ibverbs-providers", "Debian, Ubuntu"},
		{"sudo dnf install libibverbs librdmacm", "Fedora, RHEL"},
	}
}

func providerProblem(err, libraryErr error) problem {
	switch {
	case errors.Is(err, syscall.EINVAL):
		return problem{"provider-unknown", err.Error(), []fix{{Command: "unset RDMALOOP_PROVIDER"}}}
	case libraryErr != nil:
		return libraryProblem(libraryErr)
	}
	return accessProblem(err)
}

func libraryProblem(err error) problem {
	if errors.Is(err, errors.ErrUnsupported) {
		return problem{"build", causeIn(err), []fix{
			{"CGO_ENABLED=1 go install github.com/rdmaloop/rdmaloop/cmd/rdmaloop@latest", "on Linux, with a C compiler; build your program the same way"},
		}}
	}
	return problem{"library-missing", "cannot " + causeIn(err), driverFixes()}
}

func noDeviceProblem(withoutRC []string) problem {
	what := "this machine has no RDMA device"
	if len(withoutRC) > 0 {
		what += " with RC connections, only " + strings.Join(withoutRC, ", ")
	}
	return problem{"no-device", what, []fix{
		{"sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev " + likelyInterface(hostInterfaces()), "without an RDMA adapter, add a Soft-RoCE link"},
		{"lspci -k | grep -iA3 -e ethernet -e infiniband", "with one, see whether its driver is loaded"},
		containerFix,
		{"export RDMALOOP_PROVIDER=soft", "if the embedded provider is what you want"},
	}}
}

func onlySIWProblem(reason string) problem {
	return problem{"siw-only", reason, []fix{
		{"export RDMALOOP_PROVIDER=soft", "if the embedded provider is what you want"},
		{"export RDMALOOP_PROVIDER=rdmacore", "to use siw all the same, where only trusted peers reach its ports"},
	}}
}

// singleThreadedMLX5 is read before a provider is opened, since that removes the variable.
var singleThreadedMLX5 = os.Getenv("MLX5_SINGLE_THREADED") == "1"

func singleThreadedProblem() problem {
	const what = "MLX5_SINGLE_THREADED is 1, with which the mlx5 driver would abort any Go program. " +
		"rdmaloop removes it from its own process, so the programs that one starts do not inherit it"
	return problem{"single-threaded", what, []fix{{Command: "unset MLX5_SINGLE_THREADED"}}}
}

func zeroGUIDProblem(device string) problem {
	return problem{"zero-guid", device + " has a node GUID of 0, with which librdmacm cannot use it", []fix{
		{"sudo ip link set PF vf N node_guid GUID", "on the host, for an InfiniBand virtual function; then bind its driver again"},
		{"sudo ip link set PF vf N mac ADDRESS", "likewise for an Ethernet one"},
	}}
}

// accessProblem is for devices that the kernel has, and that this process cannot open.
func accessProblem(err error) problem {
	what := strings.TrimPrefix(causeIn(err), "list RDMA devices: ")
	_, nodeErr := os.Stat("/dev/infiniband/rdma_cm")
	switch {
	case errors.Is(err, fs.ErrPermission):
		return problem{"device-permission", what, []fix{{"sudo chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm", "on the host"}, containerFix}}
	case errors.Is(err, syscall.ENOMEM):
		what, _, _ = strings.Cut(what, ": raise ")
		return lockedMemoryProblem(what)
	case errors.Is(err, syscall.EMFILE):
		return problem{"open-files", what, []fix{{Command: "ulimit -n 65536"}}}
	case nodeErr != nil || strings.Contains(what, "/dev/infiniband"):
		return problem{"device-hidden", what, []fix{containerFix, {"sudo modprobe -a ib_uverbs rdma_ucm", "on the host"}}}
	}
	return problem{"device-unusable", what, append(driverFixes(), fix{"sudo modprobe -a ib_uverbs rdma_ucm", "if they are installed"})}
}

// portProblem says why no connection can be tried on a port.
func portProblem(device string, port portReport) (p problem, found bool) {
	name, netdev := fmt.Sprintf("port %d of %s", port.Number, device), cmp.Or(port.Interface, "INTERFACE")
	switch {
	case port.Error != "":
		return problem{"port-query", port.Error, []fix{{"sudo dmesg | grep " + device, "see what its driver says"}}}, true
	case port.state != verbs.PortActive && port.link == verbs.LinkInfiniBand:
		return problem{"port-down", name + " is " + port.State, []fix{
			{"ibstat " + device, "if it is down, check the cable and the switch"},
			{"sudo systemctl start opensm", "if it stays initializing, the fabric needs a subnet manager"},
		}}, true
	case port.state != verbs.PortActive:
		return problem{"port-down", name + " is " + port.State, []fix{
			{Command: "sudo ip link set " + netdev + " up"}, {"ethtool " + netdev, "if it stays down, check the cable and the switch"},
		}}, true
	case len(port.Addresses) == 0:
		p = problem{"no-address", name + " has no IP address", []fix{{Command: "sudo ip address add ADDRESS/PREFIX dev " + netdev}, containerFix}}
		if port.link == verbs.LinkInfiniBand && port.Interface == "" {
			p.Fixes = append([]fix{{"sudo modprobe ib_ipoib", "give the port an interface, and that an address"}}, p.Fixes...)
		}
		return p, true
	}
	return problem{}, false
}

func connectionProblem(test selfTest, driver, netdev string, err error) problem {
	what := fmt.Sprintf("%s cannot connect to itself: %v", test.Device, err)
	if errors.Is(err, syscall.ENOMEM) || strings.Contains(what, "registered memory") {
		what, _, _ = strings.Cut(what, ": raise ")
		return lockedMemoryProblem(what)
	}
	fixes := []fix{
		{"rdma link && ip route get " + test.Address.WithZone("").String(), "check that the address belongs to the link"},
		{"sudo nft list ruleset", "a firewall must pass UDP port 4791 for RoCE, and TCP for iWARP"},
	}
	if driver == "rxe" {
		remake := fmt.Sprintf("sudo rdma link del %s && sudo rdma link add %[1]s type rxe netdev %s", test.Device, cmp.Or(netdev, "INTERFACE"))
		fixes = append(fixes, fix{remake, "Soft-RoCE stays dead once its interface has been down"})
	}
	return problem{"connection", what, fixes}
}

func lockedMemoryProblem(what string) problem {
	return problem{codeLockedMemory, what, []fix{
		{"ulimit -l unlimited", "in this shell, if the hard limit allows"},
		{`echo "$USER - memlock unlimited" | sudo tee /etc/security/limits.d/rdma.conf`, "from the next login on"},
		{"sudo systemctl edit SERVICE", "for a service, add LimitMEMLOCK=infinity under [Service]"},
		{"docker run --ulimit memlock=-1 ...", "in a container"},
	}}
}
