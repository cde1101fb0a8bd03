package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/selftest"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// skipAllBut is the option that leaves only these checks after the first.
func skipAllBut(names ...string) string {
	return "--skip=" + strings.Join(slices.DeleteFunc(selftest.Optional(), func(name string) bool { return slices.Contains(names, name) }), ",")
}

func outcomes(t *testing.T, report selftestReport) map[string]selftest.Outcome {
	require.Len(t, report.Runs, 1)
	found := map[string]selftest.Outcome{}
	for _, c := range report.Runs[0].Checks {
		found[c.Name] = c.Outcome
	}
	return found
}

func TestSelftestPassesAllThatTheDeviceCanDoAgainstAnotherProcess(t *testing.T) {
	server := testenv.Start(t, "rdmaloop", "selftest", "--listen", testenv.ListenAddr())
	var out strings.Builder
	args := []string{"selftest", server.WaitFor("run: rdmaloop selftest"), "--json", "--connections=40", "--timeout=3m"}
	require.Equal(t, exitOK, run(t.Context(), args, console.Console{Out: &out, Err: os.Stderr}), &out)

	report, device := decode[selftestReport](t, out.String()), testenv.Device(t).Info()
	needs := map[string]verbs.Capabilities{
		"immediate": verbs.CapSendImmediate, "atomics": verbs.CapAtomics, "datagrams": verbs.CapUD, "multicast": verbs.CapMulticast,
	}
	want := map[string]selftest.Outcome{"connect": selftest.Passed}
	for _, name := range selftest.Optional() {
		want[name] = selftest.Passed
		if !device.Capabilities.Has(needs[name]) {
			want[name] = selftest.Skipped
		}
		assert.Contains(t, selftestHelp, name)
	}
	assert.Equal(t, want, outcomes(t, report))
	assert.Equal(t, passed, report.Verdict)
	assert.Equal(t, device.Driver, report.Runs[0].Peer.Driver)
	assert.NotEmpty(t, report.Kernel)
	assert.NotEmpty(t, report.Doctor.Devices)
	require.NoError(t, server.Process.Signal(os.Interrupt))
	assert.Zero(t, server.Wait())
}

func TestSelftestOnOneHostPrintsATable(t *testing.T) {
	status, out, errs := command(t, "selftest", skipAllBut("reject"))
	assert.Equal(t, exitOK, status, out)
	assert.Empty(t, errs)
	assert.Contains(t, out, "against "+testenv.Host().String())
	assert.Regexp(t, `reject +passed .* with its private data\n +messages +skipped +as asked`, out)
	assert.Contains(t, out, "2 passed, 10 skipped, 0 failed")
}

func TestSelftestFailsWhenTheDeviceCannotSend(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	t.Setenv("RDMALOOP_PROVIDER", string(name))
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.PostSend {
			return os.ErrInvalid
		}
		return nil
	})
	status, out, _ := command(t, "selftest")
	assert.Equal(t, exitFailed, status)
	assert.Regexp(t, `connect +FAILED`, out)
	assert.Contains(t, out, "0 passed, 11 skipped, 1 failed")
	testenv.Eventually(t, func() bool { return len(stack.Open()) == 0 }, "the loop's end")
}

func TestSelftestFailsWhenDatagramsAreLost(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	stack, name := rig.Faulty(t, faulty.Config{Without: provider.CapAtomics})
	t.Setenv("RDMALOOP_PROVIDER", string(name))
	stack.DropDatagrams(func() bool { return true })
	status, out, _ := command(t, "selftest", "--json", fmt.Sprintf("--timeout=%ds", testenv.Scale(3, 8)), skipAllBut("atomics", "datagrams"))
	assert.Equal(t, exitFailed, status)
	found := outcomes(t, decode[selftestReport](t, out))
	assert.Equal(t, selftest.Failed, found["datagrams"], out)
	assert.Equal(t, selftest.Skipped, found["atomics"], "which this device lacks")
	testenv.Eventually(t, func() bool { return len(stack.Open()) == 0 }, "the loop's end")
}

func TestSelftestDoesNotPassAHostThatHasNoDevice(t *testing.T) {
	child := testenv.StartUnder(t, testenv.WithoutDevices(t), "rdmaloop", "selftest", skipAllBut())
	assert.Equal(t, exitEmbeddedOnly, child.Wait())
	assert.Contains(t, child.Output(), "only the embedded provider was checked")
}

func TestSelftestSaysWhenNobodyListens(t *testing.T) {
	status, out, _ := command(t, "selftest", testenv.ClosedAddr(t).String())
	assert.Equal(t, exitFailed, status)
	assert.Contains(t, strings.Join(strings.Fields(out), " "), `start "rdmaloop selftest --listen" there`)
}
