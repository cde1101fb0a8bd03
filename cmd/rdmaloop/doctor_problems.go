package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file has the words for each problem that the doctor can find. Scripts depend on the codes,
// which docs/command.md lists.

const codeLockedMemory = "locked-memory"

// unknownInterface stands in a command for the name of an interface that the user must fill in.
const unknownInterface = "INTERFACE"

// The fixes that several problems share.
var (
	containerFix = fix{
		When:    "in a container",
		Command: "docker run --device /dev/infiniband --network host --ulimit memlock=-1 ...",
	}
	embeddedFix = fix{When: "if the embedded provider is what you want", Command: "export RDMALOOP_PROVIDER=soft"}
	aptFix      = fix{When: "Debian, Ubuntu", Command: "sudo apt install libibverbs1 librdmacm1 ibverbs-providers"}
	dnfFix      = fix{When: "Fedora, RHEL", Command: "sudo dnf install libibverbs librdmacm"}
)

func newProblem(code, what string, fixes ...fix) problem {
	return problem{Code: code, What: what, Fixes: fixes}
}

// providerProblem explains err, the failure to open a provider. libraryErr says why a library could
// not be loaded, if one could not.
func providerProblem(err, libraryErr error) problem {
	switch {
	case errors.Is(err, syscall.EINVAL):
		return newProblem("provider-unknown", err.Error(), fix{Command: "unset RDMALOOP_PROVIDER"})
	case libraryErr != nil:
		return libraryProblem(libraryErr)
	default:
		return accessProblem(err)
	}
}

func libraryProblem(err error) problem {
	if errors.Is(err, errors.ErrUnsupported) {
		return newProblem("build", console.Cause(err), fix{
			When:    "on Linux, with a C compiler; build your program the same way",
			Command: "CGO_ENABLED=1 go install github.com/rdmaloop/rdmaloop/cmd/rdmaloop@latest",
		})
	}
	return newProblem("library-missing", "cannot "+console.Cause(err), aptFix, dnfFix)
}

func noDeviceProblem(withoutRC []string) problem {
	what := "this machine has no RDMA device"
	if len(withoutRC) > 0 {
		what += " with RC connections, only " + strings.Join(withoutRC, ", ")
	}
	netdev := likelyInterface(hostInterfaces())
	return newProblem("no-device", what,
		fix{
			When:    "without an RDMA adapter, add a Soft-RoCE link",
			Command: "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev " + netdev,
		},
		fix{
			When:    "with one, see whether its driver is loaded",
			Command: "lspci -k | grep -iA3 -e ethernet -e infiniband",
		},
		containerFix,
		embeddedFix,
	)
}

func onlySIWProblem(reason string) problem {
	return newProblem("siw-only", reason, embeddedFix, fix{
		When:    "to use siw all the same, where only trusted peers reach its ports",
		Command: "export RDMALOOP_PROVIDER=rdmacore",
	})
}

// singleThreadedMLX5 is read at start-up, because opening a provider removes the variable.
var singleThreadedMLX5 = os.Getenv("MLX5_SINGLE_THREADED") == "1"

func singleThreadedProblem() problem {
	const what = "MLX5_SINGLE_THREADED is 1, with which the mlx5 driver would abort any Go program. " +
		"rdmaloop removes it from its own process, so the programs that one starts do not inherit it"
	return newProblem("single-threaded", what, fix{Command: "unset MLX5_SINGLE_THREADED"})
}

func zeroGUIDProblem(device string) problem {
	return newProblem("zero-guid", device+" has a node GUID of 0, with which librdmacm cannot use it",
		fix{
			When:    "on the host, for an InfiniBand virtual function; then bind its driver again",
			Command: "sudo ip link set PF vf N node_guid GUID",
		},
		fix{When: "likewise for an Ethernet one", Command: "sudo ip link set PF vf N mac ADDRESS"},
	)
}

func unlistedDeviceProblem(device string) problem {
	what := "the kernel has " + device + ", but libibverbs cannot use it"
	return newProblem("device-unusable", what, aptFix, dnfFix, containerFix)
}

// accessProblem explains why this process cannot open the devices that the kernel has.
func accessProblem(err error) problem {
	const loadModules = "sudo modprobe -a ib_uverbs rdma_ucm"
	what := strings.TrimPrefix(console.Cause(err), "list RDMA devices: ")
	_, statErr := os.Stat("/dev/infiniband/rdma_cm")
	switch {
	case errors.Is(err, fs.ErrPermission):
		chmod := fix{When: "on the host", Command: "sudo chmod a+rw /dev/infiniband/uverbs* /dev/infiniband/rdma_cm"}
		return newProblem("device-permission", what, chmod, containerFix)
	case errors.Is(err, syscall.ENOMEM):
		return lockedMemoryProblem(what)
	case errors.Is(err, syscall.EMFILE):
		return newProblem("open-files", what, fix{Command: "ulimit -n 65536"})
	case statErr != nil || strings.Contains(what, "/dev/infiniband"):
		return newProblem("device-hidden", what, containerFix, fix{When: "on the host", Command: loadModules})
	default:
		modprobe := fix{When: "if they are installed", Command: loadModules}
		return newProblem("device-unusable", what, aptFix, dnfFix, modprobe)
	}
}

// portProblem says why no connection can be tried on a port, if none can.
func portProblem(device string, port portReport) (_ problem, found bool) {
	name := fmt.Sprintf("port %d of %s", port.Number, device)
	netdev := cmp.Or(port.Interface, unknownInterface)
	switch {
	case port.Error != "":
		dmesg := fix{When: "see what its driver says", Command: "sudo dmesg | grep " + device}
		return newProblem("port-query", port.Error, dmesg), true
	case port.state != verbs.PortActive && port.link == verbs.LinkInfiniBand:
		return newProblem("port-down", name+" is "+port.State,
			fix{When: "if it is down, check the cable and the switch", Command: "ibstat " + device},
			fix{
				When:    "if it stays initializing, the fabric needs a subnet manager",
				Command: "sudo systemctl start opensm",
			},
		), true
	case port.state != verbs.PortActive:
		return newProblem("port-down", name+" is "+port.State,
			fix{Command: "sudo ip link set " + netdev + " up"},
			fix{When: "if it stays down, check the cable and the switch", Command: "ethtool " + netdev},
		), true
	case len(port.Addresses) == 0:
		fixes := []fix{{Command: "sudo ip address add ADDRESS/PREFIX dev " + netdev}, containerFix}
		if port.link == verbs.LinkInfiniBand && port.Interface == "" {
			ipoib := fix{When: "give the port an interface, and that an address", Command: "sudo modprobe ib_ipoib"}
			fixes = slices.Insert(fixes, 0, ipoib)
		}
		return newProblem("no-address", name+" has no IP address", fixes...), true
	default:
		return problem{}, false
	}
}

// connectionProblem explains err, the failure of a port's connection to itself.
func connectionProblem(c connectionReport, driver, netdev string, err error) problem {
	what := fmt.Sprintf("%s cannot connect to itself: %v", c.Device, err)
	if errors.Is(err, syscall.ENOMEM) || strings.Contains(what, "registered memory") {
		return lockedMemoryProblem(what)
	}
	if strings.Contains(what, "RDMALOOP_SOFT_SHM") {
		return newProblem("shm-unknown", what, fix{Command: "unset RDMALOOP_SOFT_SHM"})
	}
	fixes := []fix{
		{
			When:    "check that the address belongs to the link",
			Command: "rdma link && ip route get " + c.Address.WithZone("").String(),
		},
		{When: "a firewall must pass UDP port 4791 for RoCE, and TCP for iWARP", Command: "sudo nft list ruleset"},
	}
	if driver == "rxe" {
		fixes = append(fixes, fix{
			When: "Soft-RoCE can stay dead once its interface has been down or has lost an address",
			Command: fmt.Sprintf("sudo rdma link del %s && sudo rdma link add %[1]s type rxe netdev %s",
				c.Device, cmp.Or(netdev, unknownInterface)),
		})
	}
	return newProblem("connection", what, fixes...)
}

func sharedSubnetProblem(own, other string, subnet netip.Prefix) problem {
	what := fmt.Sprintf("%s and %s are both on %s, and %[2]s may answer ARP for the address of %[1]s. "+
		"Peers then send to the wrong port, and their dials time out", own, other, subnet)
	return newProblem("arp", what,
		fix{
			When:    "and put both in /etc/sysctl.d, to keep them",
			Command: "sudo sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2",
		},
		fix{When: "then on each peer", Command: "sudo ip neigh flush to " + subnet.String()},
	)
}

func lockedMemoryProblem(what string) problem {
	// The library's errors advise raising the limit. The fixes below replace that advice.
	what, _, _ = strings.Cut(what, ": raise ")
	return newProblem(codeLockedMemory, what,
		fix{When: "in this shell, if the hard limit allows", Command: "ulimit -l unlimited"},
		fix{
			When:    "from the next login on",
			Command: `echo "$USER - memlock unlimited" | sudo tee /etc/security/limits.d/rdma.conf`,
		},
		fix{When: "for a service, add LimitMEMLOCK=infinity under [Service]", Command: "sudo systemctl edit SERVICE"},
		fix{When: "in a container", Command: "docker run --ulimit memlock=-1 ..."},
	)
}
