package main

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/bench/internal/link"
)

func TestMain(m *testing.M) {
	playRole()
	m.Run()
}

func tiny(args ...string) []string {
	return append([]string{"-turns", "1", "-time", "20ms", "-many", "20"}, args...)
}

// smoke runs tiny turns. A turn fails if any echo is wrong or missing; its speed is not judged.
func smoke(t *testing.T, args ...string) string {
	t.Helper()
	var table bytes.Buffer
	require.NoError(t, run(t.Context(), tiny(args...), &table, io.Discard))
	return table.String()
}

// assertEveryRowHasARatio also holds -json to one object a line, and nothing else.
func assertEveryRowHasARatio(t *testing.T, args ...string) {
	t.Helper()
	var listed, measured []string
	for line := range strings.Lines(smoke(t, append(args, "-list")...)) {
		listed = append(listed, strings.Fields(line)[1])
	}
	for line := range strings.Lines(smoke(t, append(args, "-json")...)) {
		var row struct {
			Name  string
			Ratio float64
		}
		require.NoError(t, json.Unmarshal([]byte(line), &row), line)
		assert.Positive(t, row.Ratio, row.Name)
		measured = append(measured, row.Name)
	}
	require.NotEmpty(t, listed)
	assert.Equal(t, listed, measured)
}

func needCgo(t *testing.T) {
	t.Helper()
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
		t.Skip("the null device needs cgo")
	}
}

func TestNullDevice(t *testing.T) {
	needCgo(t)
	assertEveryRowHasARatio(t, "-parts", "a")
}

func TestNullDeviceWakesAnArmedLoop(t *testing.T) {
	needCgo(t)
	assertEveryRowHasARatio(t, "-parts", "a", "-rows", "managed-64x1-pool", "-polling", "events")
}

func TestEmbeddedProvider(t *testing.T) {
	// On a loaded machine, 64 connections may each be too slow to count as busy.
	t.Setenv("RDMALOOP_SOFT_SHM", "always")
	for _, part := range []string{"c", "bulk", "rpc", "tcp", "scale-soft"} {
		t.Run(part, func(t *testing.T) { assertEveryRowHasARatio(t, "-parts", part) })
	}
}

func TestEmulatedLinks(t *testing.T) {
	network, err := link.New(t.Context(), link.Shape{Count: 1})
	if err != nil {
		t.Skip(err)
	}
	network.Close()
	assertEveryRowHasARatio(t, "-parts", "links")
}

func TestSharedMemoryAgainstUCX(t *testing.T) {
	if _, err := exec.LookPath("ucx_perftest"); err != nil {
		t.Skip("needs ucx-utils")
	}
	assertEveryRowHasARatio(t, "-parts", "ucx")
}

func TestNoRowOfSharedMemoryGivesAFigureForTCP(t *testing.T) {
	t.Setenv("RDMALOOP_SOFT_SHM", "0")
	var measured bytes.Buffer
	err := run(t.Context(), tiny("-parts", "c,bulk,rpc", "-json"), &measured, io.Discard)
	assert.ErrorContains(t, err, "the row is for shared memory, but a connection uses TCP")
	assert.Empty(t, measured.String())
}

func TestALatencyHasItsTailAndCPUTimeBesideIt(t *testing.T) {
	const latency = `[\d.]+ µs median, [\d.]+ µs p99.9, [\d.]+ µs CPU`
	table := smoke(t, "-parts", "c", "-rows", "rtt-pool")
	assert.Regexp(t, `\| `+latency+` \| gnet: `+latency+` \|`, table)
	assert.Contains(t, table, "Steal time")
}

func TestProfiles(t *testing.T) {
	dir := t.TempDir()
	smoke(t, "-parts", "c", "-rows", "rtt-pool", "-cpuprofile", dir)
	for _, end := range []string{"server", "client"} {
		profile, err := os.ReadFile(filepath.Join(dir, "rtt-pool-"+end+".prof"))
		require.NoError(t, err)
		assert.NotEmpty(t, profile)
	}
}

func TestBadArguments(t *testing.T) {
	for args, complaint := range map[string]string{
		"-parts z":                 `no part "z"`,
		"-rows nothing":            "matches no row",
		"-rows (":                  "-rows",
		"-turns 0":                 "must be positive",
		"-polling fast":            "want one of",
		"-agent":                   "-agent -host",
		"-parts scale -server ::1": "one host",
		"extra":                    "unexpected argument",
	} {
		assert.ErrorContains(t, run(t.Context(), strings.Fields(args), io.Discard, io.Discard), complaint, args)
	}
}

func TestAServerThatCannotStartFailsItsRow(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	var table bytes.Buffer
	err := run(t.Context(), strings.Fields("-parts b -rows accept -turns 1 -many 10 -host 127.0.0.1 -cecho unused"), &table, io.Discard)
	assert.ErrorContains(t, err, "apt install rdmacm-utils")
	assert.Contains(t, table.String(), "**failed**")
}
