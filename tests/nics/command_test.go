//go:build cgo && linux

package nics

import (
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var buildCommand = sync.OnceValue(func() error { return run("go", "build", "-buildvcs=false", "-o", built, "../../cmd/rdmaloop") })

// consult runs the doctor on the NIC after prepare, and checks its exit status and its words.
func consult(t *testing.T, n nic, prepare func(*testing.T), status int, words ...string) {
	t.Helper()
	expectOf(t, "doctor", n, prepare, status, words...)
}

func expectOf(t *testing.T, command string, n nic, prepare func(*testing.T), status int, words ...string) {
	t.Helper()
	if !inChild() && lacking() == nil {
		require.NoError(t, buildCommand())
	}
	on(t, func(t *testing.T, _ nic) {
		prepare(t)
		program := exec.CommandContext(t.Context(), built+"/rdmaloop", command, "--timeout=30s")
		output, _ := program.CombinedOutput()
		t.Log("\n" + string(output))
		assert.Equal(t, status, program.ProcessState.ExitCode())
		text := strings.Join(strings.Fields(string(output)), " ")
		for _, want := range words {
			assert.Contains(t, text, want)
		}
	}, n)
}

func TestDoctorShowsTheDriverAndItsQuirks(t *testing.T) {
	consult(t, cxgb4, addEFA, 0, "nic0: cxgb4; quirks", "no-inline-write", "late-post-is-invalid", "RDMA is usable.")
}

func TestDoctorWarnsOfALimitThatFewRingsWouldFill(t *testing.T) {
	consult(t, mlx5IB, func(*testing.T) {}, 0, "nic0: mlx5, which pins about", "the rings of", "connections on nic0 would fill", "ulimit -l unlimited")
}

func TestDoctorFindsALimitTooSmallForTheFirstRings(t *testing.T) {
	consult(t, mlx5RoCE, func(t *testing.T) { limitLockedMemory(t, 64<<10) }, 1, "ulimit -l unlimited", "NOT usable")
	consult(t, bnxtRE, func(t *testing.T) { limitLockedMemory(t, 0) }, 1, "no room for its smallest queues", "ulimit -l unlimited")
}

func TestDoctorFindsAZeroGUID(t *testing.T) {
	consult(t, mlx5IB, func(t *testing.T) { t.Setenv("IMITATE_ZERO_GUID", "1") }, 1, "Problem: nic0 has a node GUID of 0", "vf N node_guid")
}

func TestDoctorSaysThatEFAHasNoRC(t *testing.T) {
	consult(t, efa, func(*testing.T) {}, 3, "Problem: this machine has no RDMA device with RC connections, only nic0")
}

func TestSelftestPassesUnderAnOrdinaryUsersLimit(t *testing.T) {
	for _, n := range []nic{mlx5IB, bnxtRE, erdma} {
		expectOf(t, "selftest", n, func(*testing.T) {}, 0, "for 200, raise the locked-memory limit")
	}
}
