package netns_test

import (
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func namespaceOf(t *testing.T, task string) string {
	name, err := os.Readlink("/proc/" + task + "/ns/net")
	assert.NoError(t, err)
	return name
}

// offFirstThread runs test as a subtest, on any thread but the process's first.
func offFirstThread(t *testing.T, test func(*testing.T)) {
	t.Run("elsewhere", func(t *testing.T) {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			offFirstThread(t, test)
			return
		}
		test(t)
	})
}

func TestWorkInANamespaceLeavesTheProcessWhereItWas(t *testing.T) {
	outside := namespaceOf(t, "self")
	var namespace *netns.Namespace
	var inside string
	offFirstThread(t, func(t *testing.T) {
		testenv.EnterNetworkNamespace(t)
		var err error
		namespace, err = netns.OfCaller()
		require.NoError(t, err)
		inside = namespaceOf(t, "thread-self")
	})
	if inside == "" {
		t.Skip("there is no second namespace")
	}
	defer namespace.Close()

	// Each call uses up a thread, so the first thread is soon offered to one.
	for range 100 {
		require.NoError(t, namespace.Do(func() error {
			assert.Equal(t, inside, namespaceOf(t, "thread-self"))
			return nil
		}))
		require.Equal(t, outside, namespaceOf(t, "self"))
	}
}
