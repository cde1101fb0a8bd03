//go:build linux

package onehost

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// peersDescriptors lists what the peer's descriptors stand for. It leaves out the kinds that a
// loop opens when it first needs them.
func (s *session) peersDescriptors() (targets []string) {
	links, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", s.peer.Process.Pid))
	require.NoError(s.t, err)
	for _, link := range links {
		target, err := os.Readlink(link)
		if err == nil && !strings.HasPrefix(target, "anon_inode:[event") {
			targets = append(targets, target)
		}
	}
	return targets
}

func TestAConnectionHasRingsOnlyWhileItIsBusy(t *testing.T) {
	t.Parallel()
	eachRole(t, setup{}, func(t *testing.T, setup setup) {
		t.Parallel()
		s := setup.connect(t)
		for range 20 {
			own, peers := s.carriers()
			require.Equal(t, verbs.CarrierTCPUntilBusy, own)
			require.Equal(t, verbs.CarrierTCPUntilBusy, peers)
		}
		assert.Zero(t, s.peersRings())
		before := s.peersDescriptors()

		s.keepBusyUntil(verbs.CarrierSharedMemory)
		assert.Equal(t, 1, s.peersRings())
		// No file has a name, so none can be left behind.
		doorbells := []string{"anon_inode:[timerfd]", "anon_inode:[timerfd]"}
		assert.ElementsMatch(t, append(doorbells, before...), s.peersDescriptors())

		testenv.Eventually(t, func() bool { return s.Stats().Carrier == verbs.CarrierTCPUntilBusy })
		testenv.Eventually(t, func() bool { return s.peersRings() == 0 })
		s.carriers()
		assert.ElementsMatch(t, before, s.peersDescriptors())

		s.keepBusyUntil(verbs.CarrierSharedMemory)
	})
}

// The receiver has no bytes of its own for its steps to go with.
func TestAOneWayStreamGetsRings(t *testing.T) {
	t.Parallel()
	eachRole(t, setup{config: qpactor.Config{Raw: true}}, func(t *testing.T, setup setup) {
		s := setup.connect(t)
		deadline := time.Now().Add(testenv.Timeout())
		for s.Stats().Carrier != verbs.CarrierSharedMemory {
			require.True(t, time.Now().Before(deadline), "the carrier is still %q", s.Stats().Carrier)
			s.tell("a message that the peer ignores")
			require.NoError(t, s.Flush(t.Context()))
		}
	})
}

func TestWhereRingsCannotBeHadAConnectionStaysOnTCP(t *testing.T) {
	t.Parallel()
	forbid := func(call string) setup { return setup{args: []string{"-forbid", call}} }
	const shared, isolated = verbs.CarrierSharedMemory, verbs.CarrierTCPIsolated
	for name, c := range map[string]struct {
		setup setup
		// A peer that listens only joins the rings, and one that dials makes them.
		ifPeerListens, ifPeerDials verbs.Carrier
	}{
		"turned off":     {setup{policy: "0"}, verbs.CarrierTCPOff, verbs.CarrierTCPOff},
		"a relay":        {setup{relayed: true}, verbs.CarrierTCPRelayed, verbs.CarrierTCPRelayed},
		"no memfd":       {forbid("memfd"), shared, isolated},
		"no timerfd":     {forbid("timerfd"), shared, isolated},
		"no Unix socket": {forbid("Unix socket"), isolated, isolated},
		"no ioctl":       {forbid("ioctl"), isolated, isolated},
		"no large files": {setup{wrapper: []string{"prlimit", "--fsize=4096"}}, shared, isolated},
	} {
		t.Run(name, func(t *testing.T) {
			eachRole(t, c.setup, func(t *testing.T, setup setup) {
				want := c.ifPeerListens
				if setup.peerDials {
					want = c.ifPeerDials
				}
				s := setup.connect(t)
				s.keepBusyUntil(want)
				assert.Equal(t, want == shared, s.peersRings() > 0)
			})
		})
	}
}

// The connection and the peer are in the new namespace, and the rest of this process is not.
func TestAConnectionInAnotherNamespaceStaysOnTCP(t *testing.T) {
	eachRole(t, setup{}, func(t *testing.T, setup setup) {
		testenv.EnterNetworkNamespace(t)
		setup.connect(t).keepBusyUntil(verbs.CarrierTCPIsolated)
	})
}

func TestAPeerWithNoDescriptorsLeftGetsRingsOnceItHasSome(t *testing.T) {
	t.Parallel()
	eachRole(t, setup{args: []string{"-hoard"}}, func(t *testing.T, setup setup) {
		t.Parallel()
		s := setup.connect(t)
		s.keepBusyUntil(verbs.CarrierTCPAtLimit)
		s.signal(unix.SIGUSR1)
		s.keepBusyUntil(verbs.CarrierSharedMemory)
	})
}

func TestABadSettingIsRefusedByName(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	address := setup{}.startPeer(t).WaitFor("listening")
	t.Setenv(rc.RingsVariable, "yes")
	const remedy = `RDMALOOP_SOFT_SHM is "yes"; set it to 0, 1 or always`
	_, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{}, qpactor.Handler{})
	assert.ErrorContains(t, err, remedy)
	_, err = qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{})
	assert.ErrorContains(t, err, remedy)
}

func TestTwoUnprivilegedUsersShareRings(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can start processes as other users")
	}
	server := setup{}.startPeer(t, "-user", "61001")
	client := setup{}.startPeer(t, "-user", "61002", "-ask", "-dial", server.WaitFor("listening"))
	assert.Equal(t, "61002", client.WaitFor("sharing as user"))
}
