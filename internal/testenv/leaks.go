package testenv

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Main is a package's TestMain. It points verbs.Auto at the provider under
// test, runs the tests, and fails if goroutines or descriptors are left. In a
// process started by [Start] it runs one of the roles instead.
func Main(m *testing.M, roles ...Role) { runMain(roles, m.Run) }

func runMain(roles []Role, runTests func() (status int)) {
	if name := os.Getenv(roleVariable); name != "" {
		os.Exit(runRole(name, roles))
	}
	// Child processes inherit this setting, unless their wrapper changes it.
	setenv("RDMALOOP_PROVIDER", string(ProviderName()))
	leaks := watchLeaks()
	status := runTests()
	if status == 0 {
		if err := leaks(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL: after all tests:", err)
			status = 1
		}
	}
	os.Exit(status)
}

func setenv(name, value string) {
	if err := os.Setenv(name, value); err != nil {
		panic(err)
	}
}

// CheckLeaks fails the test if it leaves goroutines or descriptors. Call it
// first, so that it checks after the other cleanups, and not in a parallel test.
func CheckLeaks(t testing.TB) {
	t.Helper()
	leaks := watchLeaks()
	t.Cleanup(func() { assert.NoError(t, leaks()) })
}

// leakTimeout is how long goroutines and descriptors may take to go, once a test has ended.
func leakTimeout() time.Duration { return time.Duration(Scale(5, 15)) * time.Second }

// watchLeaks notes the present goroutines and descriptors. It returns a func that waits for all
// later ones to go, and fails if they do not.
func watchLeaks() (check func() error) {
	// librdmacm opens some descriptors on first use, and keeps them for the life of the process.
	if p, err := verbs.Open(ProviderName()); err == nil {
		_, _ = p.Devices()
	}
	goroutines := goleak.IgnoreCurrent()
	before := Descriptors()
	find := func() error {
		// os/signal starts a goroutine on first use, and never ends it.
		if err := goleak.Find(goroutines, goleak.IgnoreAnyFunction("os/signal.loop")); err != nil {
			return err
		}
		if left := slices.DeleteFunc(added(before, Descriptors()), isTestLog); len(left) > 0 {
			return fmt.Errorf("descriptors left open: %s", strings.Join(left, ", "))
		}
		return nil
	}
	return func() error {
		deadline := time.Now().Add(leakTimeout())
		for {
			if err := find(); err == nil || time.Now().After(deadline) {
				return err
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// isTestLog recognizes the log for go test's cache, which a second m.Run opens and never closes.
func isTestLog(descriptor string) bool { return strings.HasSuffix(descriptor, "/testlog.txt") }

// added returns the descriptors in after that are not in before. It compares their targets and not
// their numbers, because a device that was deleted and added again is opened under new numbers.
func added(before, after []string) []string {
	target := func(fd string) string { return strings.TrimLeft(fd, "0123456789") }
	known := map[string]int{}
	for _, fd := range before {
		known[target(fd)]++
	}
	return slices.DeleteFunc(after, func(fd string) bool {
		known[target(fd)]--
		return known[target(fd)] >= 0
	})
}

// Descriptors lists the open descriptors, each as "number -> target".
func Descriptors() (open []string) {
	// Opening the folder also starts Go's poller, so its descriptors never look like a leak.
	dir, err := os.Open("/proc/self/fd")
	if err != nil {
		return nil
	}
	names, _ := dir.Readdirnames(0)
	_ = dir.Close()
	for _, name := range names {
		target, err := os.Readlink("/proc/self/fd/" + name)
		if err == nil {
			open = append(open, name+" -> "+target)
		}
	}
	return open
}
