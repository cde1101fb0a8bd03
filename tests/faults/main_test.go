package faults

import (
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const pollEvery = 10 * time.Millisecond

func TestMain(m *testing.M) {
	// These tests mostly wait for timeouts, so more can overlap than there are cores.
	must(flag.Set("test.parallel", fmt.Sprint(testenv.Scale(8, 3))))
	testenv.Main(m,
		testenv.Role{Name: "server", Main: serverMain},
		testenv.Role{Name: "sender", Main: senderMain},
		testenv.Role{Name: "user-changer", Main: userChangerMain},
		testenv.Role{Name: "far-side", Main: farSideMain},
	)
}

// must ends a role, which has no test to fail.
func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// peerTimeout is short enough to wait for, and long enough that a loaded machine answers a ping within it.
func peerTimeout() time.Duration { return time.Duration(testenv.Scale(2, 4)) * time.Second }

// requireEndedBy fails unless a wait ended about when its limit said: not long before, and not after twice as long.
func requireEndedBy(t *testing.T, limit, took time.Duration, what string) {
	t.Helper()
	require.Greater(t, took, limit/2, what)
	require.Less(t, took, 2*limit, what)
}

func listen(t *testing.T, l *loop.Loop, address string, config qpactor.Config, handler qpactor.Handler) *qpactor.Listener {
	t.Helper()
	listener, err := qpactor.Listen(l, address, config, handler)
	require.NoError(t, err)
	return listener
}

func protocolName(raw bool) string {
	if raw {
		return "raw"
	}
	return "managed"
}

// onBothProtocols is for a sender that runs ahead of its peer, which only some devices allow a raw one.
func onBothProtocols(t *testing.T, test func(t *testing.T, raw bool)) {
	t.Parallel()
	for _, raw := range []bool{false, true} {
		t.Run(protocolName(raw), func(t *testing.T) {
			t.Parallel()
			if raw {
				testenv.Require(t, verbs.CapWaitsForReceive)
			}
			test(t, raw)
		})
	}
}

// freeze stops a child, and returns once all its threads have stopped.
func freeze(t *testing.T, child *testenv.Child) {
	t.Helper()
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	require.Eventually(t, func() bool {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", child.Process.Pid))
		for _, thread := range threads {
			if stat, _ := os.ReadFile(thread); !strings.Contains(string(stat), ") T ") {
				return false
			}
		}
		return len(threads) > 0
	}, testenv.Timeout(), pollEvery)
}
