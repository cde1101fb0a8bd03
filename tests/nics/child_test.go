//go:build cgo && linux

package nics

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv/cbuild"
	"github.com/rdmaloop/rdmaloop/internal/testenv/imitation"
)

// nic is a personality of the imitation, and what sysfs and the library say of it.
type nic struct {
	name, nodeType, busDriver, driver string
	// variant is empty, or names a change to the personality.
	variant string
}

const channelAdapter, rnic = "1: CA", "4: RNIC"

var (
	mlx5IB     = nic{name: "mlx5-ib", nodeType: channelAdapter, busDriver: "mlx5_core", driver: "mlx5"}
	mlx5RoCE   = nic{name: "mlx5-roce", nodeType: channelAdapter, busDriver: "mlx5_core.sf", driver: "mlx5"}
	bnxtRE     = nic{name: "bnxt_re", nodeType: channelAdapter, busDriver: "bnxt_en", driver: "bnxt_re"}
	irdmaRoCE  = nic{name: "irdma-roce", nodeType: channelAdapter, busDriver: "ice", driver: "irdma"}
	irdmaIWARP = nic{name: "irdma-iwarp", nodeType: rnic, busDriver: "ice", driver: "irdma"}
	cxgb4      = nic{name: "cxgb4", nodeType: rnic, busDriver: "cxgb4", driver: "cxgb4"}
	hfi1       = nic{name: "hfi1", nodeType: channelAdapter, busDriver: "hfi1", driver: "hfi1"}
	erdma      = nic{name: "erdma", nodeType: rnic, busDriver: "erdma", driver: "erdma"}
	siw        = nic{name: "siw", nodeType: rnic, busDriver: "siw", driver: "siw"}
	rxe        = nic{name: "rxe", nodeType: channelAdapter, busDriver: "rxe", driver: "rxe"}
	mana       = nic{name: "mana", nodeType: channelAdapter, busDriver: "mana", driver: "mana"}
	qedr       = nic{name: "qedr", nodeType: channelAdapter, busDriver: "qede", driver: "qedr"}
	efa        = nic{name: "efa", nodeType: "7: unspecified", busDriver: "efa", driver: "efa"}

	withRC = []nic{mlx5IB, mlx5RoCE, bnxtRE, irdmaRoCE, irdmaIWARP, cxgb4, hfi1, erdma, mana, qedr}
)

// host is the imitation's address. It exists only in the child's network namespace.
const host = "192.0.2.1"

// machine sets up the child's namespaces, and runs its arguments there.
const machine = `
printf '%s\n' 'link set lo up' 'link add eth0 up type veth peer name wire' 'link set wire up' 'address add ` + host + `/24 dev eth0' | ip -batch -
mount -t tmpfs none /sys/class
mkdir -p /sys/class/infiniband/nic0/device
echo "$NODE_TYPE" >/sys/class/infiniband/nic0/node_type
ln -s "../../bus/pci/drivers/$BUS_DRIVER" /sys/class/infiniband/nic0/device/driver
exec prlimit --memlock=8388608 setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock "$@"`

// built is the folder of the library, and of whatever else the tests build.
var built = os.Getenv("IMITATION_FOLDER")

func inChild() bool { return os.Getenv("IMITATE") != "" }

func TestMain(m *testing.M) {
	if !inChild() {
		built = must(os.MkdirTemp("", "nics"))
		defer func() { _ = os.RemoveAll(built) }()
	}
	m.Run()
}

func run(name string, args ...string) error {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", name, err, output)
	}
	return nil
}

var lacking = sync.OnceValue(func() error {
	return errors.Join(
		run(cbuild.Compiler(), "-E", "-include", "rdma/rdma_cma.h", "-x", "c", "-o", os.DevNull, os.DevNull),
		run("unshare", "--net", "--mount", "sh", "-ec", machine, "sh", "true"),
	)
})

var buildImitation = sync.OnceValue(func() error { return imitation.NIC.Build(context.Background(), built) })

// runChild runs the calling test again, on the NIC.
func runChild(t *testing.T, n nic) (output string, err error) {
	t.Helper()
	if err := lacking(); err != nil {
		require.NotEqual(t, "1", os.Getenv("RDMALOOP_REQUIRE_HEADERS"), "%v", err)
		t.Skipf("needs root, iproute2, a C compiler, libibverbs-dev and librdmacm-dev: %v", err)
	}
	require.NoError(t, buildImitation())
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.CommandContext(t.Context(), "unshare", "--net", "--mount", "sh", "-ec", machine, "sh",
		must(os.Executable()), "-test.v", "-test.timeout=2m", "-test.run="+only)
	child.Env = append(os.Environ(), "IMITATE="+n.name, "IMITATE_VARIANT="+n.variant,
		"NODE_TYPE="+n.nodeType, "BUS_DRIVER="+n.busDriver,
		"IMITATION_FOLDER="+built, "LD_LIBRARY_PATH="+built, "RDMALOOP_PROVIDER=", "GORACE=atexit_sleep_ms=0")
	text, err := child.CombinedOutput()
	require.Contains(t, string(text), "=== RUN   "+t.Name()+"\n")
	return string(text), err
}

// on runs test on each of the NICs.
func on(t *testing.T, test func(*testing.T, nic), nics ...nic) {
	t.Helper()
	for _, n := range nics {
		t.Run(n.name, func(t *testing.T) {
			if inChild() {
				test(t, n)
			} else if output, err := runChild(t, n); err != nil {
				t.Fatalf("%v\n%s", err, output)
			}
		})
	}
}

// symptomWait bounds a wait that, without the quirk, would never end. It is short in the run that
// is meant to fail.
var symptomWait = 30 * time.Second

// without returns a NIC that has the same habits, but that the quirk does not help. As a rule it
// reports a driver or a transport to which the table does not give the quirk.
func (n nic) without(quirk provider.Quirks) nic {
	drivenBy := func(driver string) nic {
		n.variant, n.busDriver, n.driver = "no-vendor", driver, driver
		return n
	}
	switch quirk {
	case provider.QuirkReadNeedsRemoteWrite, provider.QuirkSendsCompleteOutOfOrder, provider.QuirkConnectionIsQP,
		provider.QuirkFirstFrameCanStall, provider.QuirkResetIsQPOperationError, provider.QuirkNoInlineWrite,
		provider.QuirkCMCallsWaitForPeer, provider.QuirkEmptyReadMisanswered, provider.QuirkResendsSlowly:
		// The table gives these to iWARP or to RoCE, whatever the driver.
		n.variant = "infiniband"
		return n
	case provider.QuirkLosesPartialReceive:
		// Every device whose connections use an SRQ gets this quirk, which makes up for one lost
		// receive. Losing two leaves the SRQ as short as losing one would without the quirk.
		n.variant = "loses-two-receives"
		return n
	case provider.QuirkPinsRings:
		// An unknown driver gets this quirk too.
		return drivenBy("hfi1")
	case provider.QuirkPollWritesBuffers:
		// The symptom needs the device addresses that come with QuirkReusesKeys.
		return drivenBy("qedr")
	default:
		return drivenBy("unknown")
	}
}

// needs shows that test passes on the NIC, and that it fails with the symptom without the quirk.
func needs(t *testing.T, quirk provider.Quirks, n nic, symptom string, test func(*testing.T, nic)) {
	t.Helper()
	on(t, test, n)
	t.Run(n.name+"-without-the-quirk", func(t *testing.T) {
		if inChild() {
			symptomWait = 500 * time.Millisecond
			test(t, n.without(quirk))
			return
		}
		output, err := runChild(t, n.without(quirk))
		require.Error(t, err, "it passed without the quirk")
		require.Contains(t, output, symptom)
	})
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
