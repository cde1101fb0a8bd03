package loop_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// epollSetWith returns what the members of the epoll set that holds the pipe are, as the kernel names them.
func epollSetWith(t *testing.T, pipe *os.File) (members []string) {
	t.Helper()
	info, err := pipe.Stat()
	require.NoError(t, err)
	paths, err := filepath.Glob("/proc/self/fdinfo/*")
	require.NoError(t, err)
	for _, path := range paths {
		text, _ := os.ReadFile(path) // The listing's own descriptor has gone.
		found := false
		members = nil
		for _, match := range regexp.MustCompile(`tfd:\s+(\d+)`).FindAllSubmatch(text, -1) {
			link := "/proc/self/fd/" + string(match[1])
			target, _ := os.Readlink(link)
			other, err := os.Stat(link)
			found = found || err == nil && os.SameFile(info, other)
			members = append(members, target)
		}
		// Go's own poller holds both ends of the pipe, and the loop's set only one.
		if found && len(slices.DeleteFunc(slices.Clone(members), func(m string) bool { return !strings.HasPrefix(m, "pipe:") })) == 1 {
			return members
		}
	}
	require.FailNow(t, "no epoll set holds the watched descriptor")
	return nil
}

func TestOneEpollSetHoldsTheCMAndTheCompletionChannel(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	l := newLoop(t, loop.Config{})
	watcher, err := l.Watch(int(r.Fd()), loop.Readable, func(loop.Readiness) {})
	require.NoError(t, err)
	defer watcher.Close()
	require.Len(t, epollSetWith(t, r), 2, "the pipe and the CM channel")

	ln, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)
	for range 10 {
		_, err := qpactor.Dial(testenv.Context(t), l, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{})
		require.NoError(t, err)
	}
	members := epollSetWith(t, r)
	require.Len(t, members, 4, "and for all the connections, one completion channel and one source of async events")
	if testenv.InGuest() {
		assert.Contains(t, members, "/dev/infiniband/rdma_cm")
		assert.Contains(t, members, "anon_inode:[infinibandevent]")
	}
}
