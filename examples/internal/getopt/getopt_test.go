package getopt_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
)

type values struct {
	verbose, check bool
	server         string
	count, tos     int
	timeout        time.Duration
}

func (v *values) options() *getopt.Set {
	var set getopt.Set
	set.Bool(&v.verbose, "v", "print")
	set.Bool(&v.check, "check", "compare")
	set.Text(&v.server, "s", "address", "the server")
	set.Int(&v.count, "c", "count", 1, 100, "how many")
	set.IntAnyBase(&v.tos, "t", "tos", 0, 255, "type of service")
	set.Duration(&v.timeout, "timeout", "time", "give up")
	return &set
}

func TestSpellings(t *testing.T) {
	for line, want := range map[string]values{
		"":                        {count: 1},
		"-c 4":                    {count: 4},
		"-c4 -c5 --":              {count: 5},
		"-vc4":                    {verbose: true, count: 4},
		"-vvc 010":                {verbose: true, count: 10},
		"-s -v":                   {server: "-v", count: 1},
		"-sv":                     {server: "v", count: 1},
		"-t 0x20":                 {tos: 32, count: 1},
		"-t010":                   {tos: 8, count: 1},
		"--timeout 1.5 --check":   {timeout: 1500 * time.Millisecond, check: true, count: 1},
		"--timeout=20ms -s fd::1": {timeout: 20 * time.Millisecond, server: "fd::1", count: 1},
	} {
		got := values{count: 1}
		assert.NoError(t, got.options().Parse(strings.Fields(line)), line)
		assert.Equal(t, want, got, line)
	}
}

func TestMistakes(t *testing.T) {
	for line, want := range map[string]string{
		"-x":            `unknown option "-x"`,
		"-vé":           `unknown option "-é"`,
		"--v":           `unknown option "--v"`,
		"-vc":           "option -c needs a value (count)",
		"--timeout":     "option --timeout needs a value (time)",
		"--check=1":     "option --check takes no value",
		"-c 4x":         `option -c "4x": want a number from 1 to 100`,
		"-c 0":          `option -c "0": want a number from 1 to 100`,
		"-t 0x100":      `option -t "0x100": want a number from 0 to 255`,
		"--timeout -1s": `option --timeout "-1s": want a time such as 10s or 500ms`,
		"host":          `unexpected argument "host"`,
		"-":             `unexpected argument "-"`,
		"-- -v":         `unexpected argument "-v"`,
	} {
		assert.EqualError(t, new(values).options().Parse(strings.Fields(line)), want, line)
	}
}

func TestHelp(t *testing.T) {
	set := new(values).options()
	assert.ErrorIs(t, set.Parse([]string{"-vh"}), getopt.ErrHelp)
	assert.ErrorIs(t, set.Parse([]string{"--help"}), getopt.ErrHelp)
	assert.Regexp(t, `(?s)^usage: tool\n\t\[-v\] +print\n.*\t\[--timeout time\] +give up\n$`, set.Usage("tool"))
}
