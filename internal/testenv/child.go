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

// Role is a program that the test binary can run as a child process, in place of its tests. Give it
// to [Main], and start it with [Start].
type Role struct {
	Name string
	// Main is the child's main function, and may be that of a real program. Its arguments are in
	// os.Args, and the process exits with status 0 when it returns.
	Main func()
}

// runRole runs the named role, and returns the exit status for the process.
func runRole(name string, roles []Role) (status int) {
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
	// Process is there for sending signals to the child.
	Process *os.Process

	t      testing.TB
	output transcript
	// scanned is how much of the output WaitFor has read.
	scanned int
	// exited is closed once status has been set.
	exited chan struct{}
	status int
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

// StartUnder runs the test binary again, in a role, through a wrapper command such as env or
// prlimit. The wrapper must end by executing its arguments. The child is killed when the test ends.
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
	cmd.Stdout = &c.output
	cmd.Stderr = &c.output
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

// WaitFor waits for the next whole line of output that contains text, and returns the rest of that
// line, trimmed. It fails the test if the child exits or [Timeout] passes first.
func (c *Child) WaitFor(text string) string {
	c.t.Helper()
	timeout := time.After(Timeout())
	ended := false
	for {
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
