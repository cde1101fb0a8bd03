//go:build linux

package interfaces

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const isolatedVariable = "RDMALOOP_TEST_ISOLATED"

func TestMain(m *testing.M) {
	if !testenv.InGuest() && os.Getenv(isolatedVariable) == "" {
		if status, err := runIsolated(); err == nil {
			os.Exit(status)
		}
	}
	testenv.Main(m,
		testenv.Role{Name: "opener", Main: openerMain},
		testenv.Role{Name: "publisher", Main: publisherMain},
		testenv.Role{Name: "self-dialler", Main: selfDiallerMain},
	)
}

// runIsolated runs the tests again in a new network namespace, and fails if there can be none.
func runIsolated() (status int, err error) {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), isolatedVariable+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if os.Getuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
	}
	err = cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	}
	return 0, err
}

func run(t testing.TB, format string, args ...any) {
	t.Helper()
	words := strings.Fields(fmt.Sprintf(format, args...))
	output, err := exec.Command(words[0], words[1:]...).CombinedOutput()
	require.NoError(t, err, "%s: %s", words, output)
}

// link is an interface with one address, on which nobody else answers.
type link struct {
	t      *testing.T
	prefix netip.Prefix
	addr   netip.Addr

	exists, up, addressed bool
}

const (
	linkName           = "roam0"
	subnet4, subnet6   = "203.0.113.1/24", "fd00:113::1/64"
	group4, group6     = "239.1.2.3", "ff15::123"
	someQP, someQPsKey = 99, 1
)

// newLink makes an interface that is up and has its address, until the test ends.
func newLink(t *testing.T, prefix string) *link {
	if !testenv.InGuest() && os.Getenv(isolatedVariable) == "" {
		t.Skip("cannot make a network namespace")
	}
	if _, err := exec.LookPath("ip"); err != nil {
		t.Skip("needs iproute2")
	}
	run(t, "ip link set lo up")
	testenv.Require(t, verbs.CapUD)
	if testenv.InGuest() {
		run(t, "modprobe 8021q")
	}
	k := &link{t: t, prefix: netip.MustParsePrefix(prefix)}
	k.addr = k.prefix.Addr()
	t.Cleanup(k.delete)
	k.restore()
	return k
}

func (k *link) create() {
	if testenv.InGuest() {
		run(k.t, "ip link add %s link eth0 arp on type vlan id 7", linkName)
	} else {
		run(k.t, "ip link add far0 up type veth peer name %s", linkName)
	}
	k.exists = true
}

func (k *link) delete() {
	if k.exists {
		run(k.t, "ip link del %s", linkName)
	}
	k.exists, k.up, k.addressed = false, false, false
}

func (k *link) setDown() {
	if k.up {
		run(k.t, "ip link set %s down", linkName)
	}
	// An IPv6 address goes with its link.
	k.up, k.addressed = false, k.addressed && k.addr.Is4()
}

func (k *link) removeAddress() {
	if k.addressed {
		run(k.t, "ip address del %s dev %s", k.prefix, linkName)
	}
	k.addressed = false
}

// restore undoes all other changes, and waits until the device has the address.
func (k *link) restore() {
	if !k.exists {
		k.create()
	}
	if !k.up {
		run(k.t, "ip link set %s up", linkName)
	}
	if !k.addressed && k.addr.Is4() {
		run(k.t, "ip address add %s dev %s", k.prefix, linkName)
	} else if !k.addressed {
		run(k.t, "ip address add %s dev %s nodad", k.prefix, linkName)
	}
	k.up, k.addressed = true, true
	device := testenv.Device(k.t)
	testenv.Eventually(k.t, func() bool {
		port, _ := device.Port(1)
		return slices.ContainsFunc(port.GIDs, func(entry verbs.GIDEntry) bool { return entry.GID.Addr() == k.addr })
	}, "the device does not get the address")
}

// neighbour returns an address of the link's subnet that no host has.
func (k *link) neighbour(n int) netip.Addr {
	addr := k.addr.Next()
	for range n {
		addr = addr.Next()
	}
	return addr
}
