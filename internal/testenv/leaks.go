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
)

// Main is a package's TestMain. It points verbs.Auto at the provider under
// test, runs the tests, and fails if goroutines or descriptors are left. In a
// process started by [Start] it plays one of the roles instead.
func Main(m *testing.M, roles ...Role) {
	if err := os.Setenv("RDMALOOP_PROVIDER", string(ProviderName())); err != nil {
		panic(err)
	}
	if name := os.Getenv(roleVariable); name != "" {
		os.Exit(play(name, roles))
	}
	leaks := watchLeaks()
	status := m.Run()
	if status == 0 {
		if err := leaks(); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL: after all tests:", err)
			status = 1
		}
	}
	os.Exit(status)
}

// CheckLeaks fails the test if it leaves goroutines or descriptors. Call it
// first, so that it checks after the other cleanups, and not in a parallel test.
func CheckLeaks(t testing.TB) {
	t.Helper()
	leaks := watchLeaks()
	t.Cleanup(func() { assert.NoError(t, leaks()) })
}

// leakPatience is how long things that are ending in the background get.
func leakPatience() time.Duration { return time.Duration(Scale(5, 15)) * time.Second }

func watchLeaks() (check func() error) {
	goroutines, before := goleak.IgnoreCurrent(), Descriptors()
	find := func() error {
		// os/signal starts its goroutine once, for good.
		if err := goleak.Find(goroutines, goleak.IgnoreAnyFunction("os/signal.loop")); err != nil {
			return err
		}
		left := slices.DeleteFunc(Descriptors(), func(fd string) bool { return slices.Contains(before, fd) })
		if len(left) > 0 {
			return fmt.Errorf("descriptors left open: %s", strings.Join(left, ", "))
		}
		return nil
	}
	return func() error {
		deadline := time.Now().Add(leakPatience())
		for {
			if err := find(); err == nil || time.Now().After(deadline) {
				return err
			}
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// Descriptors lists the open descriptors, each as "number -> target". It leaves
// out those that librdmacm keeps for the life of the process.
func Descriptors() (open []string) {
	// Opening the folder also starts Go's poller, whose descriptors thus count from the start.
	dir, err := os.Open("/proc/self/fd")
	if err != nil {
		return nil
	}
	names, _ := dir.Readdirnames(0)
	_ = dir.Close()
	for _, name := range names {
		target, err := os.Readlink("/proc/self/fd/" + name)
		if err == nil && !keptByLibrary(name, target) {
			open = append(open, name+" -> "+target)
		}
	}
	return open
}

// keptByLibrary matches a device's context and, next to it, the context's async
// descriptor. A completion channel has the same target but other neighbours.
func keptByLibrary(name, target string) bool {
	const context = "/dev/infiniband/uverbs"
	if target != "anon_inode:[infinibandevent]" {
		return strings.HasPrefix(target, context)
	}
	var fd int
	_, _ = fmt.Sscan(name, &fd)
	for fd--; fd >= 0; fd-- {
		earlier, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd))
		if earlier == target || strings.HasPrefix(earlier, context) {
			return earlier != target
		}
	}
	return false
}
