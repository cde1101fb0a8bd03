package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const roleVariable = "RDMALOOP_TEST_ROLE"

// Role is a part that the test binary can play in a child process. Give it to [Main].
type Role struct {
	Name string
	// Main is like a program's main, which it can be: its arguments are in
	// os.Args, and the process exits with status 0 when it returns.
	Main func()
}

func play(name string, roles []Role) (status int) {
	for _, role := range roles {
		if role.Name == name {
			role.Main()
			return 0
		}
	}
	fmt.Fprintf(os.Stderr, "testenv.Main was given no role %q\n", name)
	return 2
}

// Child is a process that a test has started.
type Child struct {
	// Process takes signals.
	Process *os.Process

	t      testing.TB
	output transcript
	// scanned is how much of the output WaitFor has passed.
	scanned int
	exited  chan struct{}
	status  int
}

// transcript collects a child's output, and signals each addition.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
	grew chan struct{}
}

func (o *transcript) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	select {
	case o.grew <- struct{}{}:
	default:
	}
	return o.text.Write(p)
}

// Start runs the test binary again, in a role. The child is killed when the test ends.
func Start(t testing.TB, role string, args ...string) *Child {
	t.Helper()
	return StartUnder(t, nil, role, args...)
}

// StartUnder is [Start] through a command, such as env or prlimit, that ends by executing its arguments.
func StartUnder(t testing.TB, wrapper []string, role string, args ...string) *Child {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	return start(t, role, slices.Concat(wrapper, []string{self}, args))
}

func start(t testing.TB, role string, line []string) *Child {
	t.Helper()
	c := &Child{t: t, exited: make(chan struct{}), output: transcript{grew: make(chan struct{}, 1)}}
	cmd := exec.CommandContext(t.Context(), line[0], line[1:]...)
	// The race detector would otherwise sleep for a second at exit.
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.Stdout, cmd.Stderr = &c.output, &c.output
	require.NoError(t, cmd.Start())
	c.Process = cmd.Process
	go func() {
		_ = cmd.Wait()
		c.status = cmd.ProcessState.ExitCode()
		close(c.exited)
	}()
	t.Cleanup(func() {
		<-c.exited
		if t.Failed() {
			t.Logf("output of %s %q:\n%s", role, line, c.Output())
		}
	})
	return c
}

// Output returns what the child has written so far, to stdout and stderr.
func (c *Child) Output() string {
	c.output.mu.Lock()
	defer c.output.mu.Unlock()
	return c.output.text.String()
}

// WaitFor waits for the next whole line that contains text, and returns what follows text on it, trimmed.
func (c *Child) WaitFor(text string) string {
	c.t.Helper()
	timeout := time.After(Timeout())
	for ended := false; ; {
		for line := range strings.Lines(c.Output()[c.scanned:]) {
			if !strings.HasSuffix(line, "\n") {
				break
			}
			c.scanned += len(line)
			if _, rest, found := strings.Cut(line, text); found {
				return strings.TrimSpace(rest)
			}
		}
		require.False(c.t, ended, "the child never printed %q", text)
		select {
		case <-c.output.grew:
		case <-c.exited:
			ended = true
		case <-timeout:
			ended = true
		}
	}
}

// Wait waits for the child to end, and returns its exit status: -1 if a signal ended it.
func (c *Child) Wait() int {
	c.t.Helper()
	select {
	case <-c.exited:
	case <-time.After(Timeout()):
		require.FailNow(c.t, "the child did not exit")
	}
	return c.status
}
