package main

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	playRole()
	m.Run()
}

// smoke runs tiny turns. A turn fails if any echo is wrong or missing; its speed is not judged.
func smoke(t *testing.T, args ...string) string {
	t.Helper()
	var table bytes.Buffer
	args = append([]string{"-turns", "1", "-time", "20ms", "-many", "20"}, args...)
	require.NoError(t, run(t.Context(), args, &table, io.Discard))
	return table.String()
}

func assertEveryRowHasFigures(t *testing.T, args ...string) {
	t.Helper()
	table, listed := smoke(t, args...), smoke(t, append(args, "-list")...)
	require.NotEmpty(t, listed)
	for line := range strings.Lines(listed) {
		assert.Regexp(t, "(?m)^\\| `"+strings.Fields(line)[1]+"`"+` \|[^|]+\| \d`, table)
	}
	assert.NotRegexp(t, "NaN|Inf", table)
	assert.Contains(t, table, "Steal time")
}

func needCgo(t *testing.T) {
	t.Helper()
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
		t.Skip("the null device needs cgo")
	}
}

func TestNullDevice(t *testing.T) {
	needCgo(t)
	assertEveryRowHasFigures(t, "-parts", "a")
}

func TestNullDeviceWakesAnArmedLoop(t *testing.T) {
	needCgo(t)
	assertEveryRowHasFigures(t, "-parts", "a", "-rows", "managed-64x1-pool", "-polling", "events")
}

func TestLoopback(t *testing.T) {
	assertEveryRowHasFigures(t, "-parts", "c", "-rows", "(rtt|rate)-(inline|pool)|request.*|grpc|polling-1cpu|rate-pool-busy")
}

func TestLargeTransfers(t *testing.T) {
	needCgo(t)
	assertEveryRowHasFigures(t, "-parts", "bulk")
}

func TestScaleOnSoft(t *testing.T) {
	assert.Contains(t, smoke(t, "-parts", "scale-soft"), "| Server | 2 connections | 20 connections |")
}

func TestProfiles(t *testing.T) {
	dir := t.TempDir()
	smoke(t, "-parts", "c", "-rows", "rtt-inline", "-cpuprofile", dir)
	for _, end := range []string{"server", "client"} {
		profile, err := os.ReadFile(filepath.Join(dir, "soft-rtt-inline-"+end+".prof"))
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
		"-inflight 17":             "from 1 to 16",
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
