package loop_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// membersOf returns the descriptors in an epoll set, and none for anything else.
func membersOf(fd string) (members []string) {
	info, _ := os.ReadFile("/proc/self/fdinfo/" + fd)
	for _, match := range regexp.MustCompile(`tfd:\s+(\d+)`).FindAllSubmatch(info, -1) {
		members = append(members, string(match[1]))
	}
	return members
}

// filesIn names the files that wake an epoll set. A provider may put a set of
// its own around one, to add events such as a device's removal.
func filesIn(fd string) (files []string) {
	for _, member := range membersOf(fd) {
		name, _ := os.Readlink("/proc/self/fd/" + member)
		files = append(append(files, name), filesIn(member)...)
	}
	return files
}

func TestOneEpollSetHoldsTheCMAndTheCompletionChannel(t *testing.T) {
	l := newLoop(t, loop.Config{})
	channel, err := l.NewChannel()
	require.NoError(t, err)
	open, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	found := slices.IndexFunc(open, func(path string) bool {
		return slices.Contains(membersOf(filepath.Base(path)), strconv.Itoa(channel.FD()))
	})
	require.GreaterOrEqual(t, found, 0, "no epoll set holds the CM channel")
	set := filepath.Base(open[found])
	require.Len(t, membersOf(set), 3, "the loop's wake-up, its own CM channel and the added one")

	ln, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)
	for range 10 {
		_, err := qpactor.Dial(testenv.Context(t), l, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{})
		require.NoError(t, err)
	}
	require.Len(t, membersOf(set), 5, "and for all the connections, one completion channel and one source of async events")
	if testenv.InGuest() {
		assert.Subset(t, filesIn(set), []string{"/dev/infiniband/rdma_cm", "anon_inode:[infinibandevent]"})
	}
}
