package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "rdmaloop", Main: main}) }

func command(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, errs strings.Builder
	status = run(testenv.Context(t), args, console.Console{Out: &out, Err: &errs})
	return status, out.String(), errs.String()
}

func decode[T any](t *testing.T, text string) (report T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &report), text)
	return report
}

func TestHelpGoesToStandardOutput(t *testing.T) {
	for line, want := range map[string]string{"--help": usage, "help": usage, "doctor -h": doctorHelp, "help ping": pingHelp, "ping x --help": pingHelp} {
		status, out, errs := command(t, strings.Fields(line)...)
		assert.Equal(t, exitOK, status, line)
		assert.Equal(t, want, out)
		assert.Empty(t, errs)
	}
}

func TestAWrongCommandLineSaysWhatIsWrong(t *testing.T) {
	for line, want := range map[string]string{
		"":                                "Usage:",
		"pong":                            `no command "pong"`,
		"doctor now":                      "takes no argument",
		"doctor --timeout 0":              "--timeout must be",
		"doctor --fix":                    "not defined",
		"ping":                            "give the host",
		"ping 127.0.0.1 ::1":              "give one address",
		"ping 127.0.0.1 --size 0":         "--size must be",
		"ping 127.0.0.1 --size 2000000":   "--size must be",
		"ping 127.0.0.1 --bulk-size -1":   "--bulk-size must be",
		"ping 127.0.0.1 --count 0":        "--count must be",
		"ping 127.0.0.1 --duration 5":     "invalid value",
		"ping 127.0.0.1 --timeout -1s":    "more than 0",
		"selftest a b":                    "give one address",
		"selftest --skip connect":         "can be skipped are reject",
		"selftest --connections 0":        "--connections must be",
		"selftest --timeout 0":            "--timeout must be",
		"selftest --from eth0":            "invalid value",
		"selftest --listen --json":        "for the end that dials",
		"ping --listen ::1 --duration 1s": "for the end that dials",
	} {
		status, out, errs := command(t, strings.Fields(line)...)
		assert.Equal(t, exitUsage, status, line)
		assert.Contains(t, errs, want)
		assert.Empty(t, out)
	}
}

func TestThePortMayBeLeftOut(t *testing.T) {
	for given, want := range map[string]string{
		"": ":7471", ":9": ":9", "host": "host:7471", "host:9": "host:9", "::1": "[::1]:7471", "[::1]": "[::1]:7471", "[::1]:9": "[::1]:9",
	} {
		assert.Equal(t, want, withPort(given))
	}
}
