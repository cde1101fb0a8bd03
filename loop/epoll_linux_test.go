package loop_test

import (
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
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

// handlesOn returns the process's descriptors for the epoll set that holds a channel.
func handlesOn(t require.TestingT, channel *cmevents.Channel) (handles []string) {
	open, err := filepath.Glob("/proc/self/fd/*")
	require.NoError(t, err)
	for _, path := range open {
		if slices.Contains(membersOf(filepath.Base(path)), strconv.Itoa(channel.FD())) {
			handles = append(handles, filepath.Base(path))
		}
	}
	require.NotEmpty(t, handles, "no epoll set holds the CM channel")
	return handles
}

func TestOneEpollSetHoldsTheCMAndTheCompletionChannel(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{})
	channel, err := l.NewChannel()
	require.NoError(t, err)
	set := handlesOn(t, channel)[0]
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

// A reactor shows that it blocks by closing its second handle on the set, the one in Go's poller.
func TestAReactorThatBlocksInTheKernelStillHearsOtherGoroutines(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	server, ctx := rig.NewTidyLoop(t, loop.Config{Inline: true, Polling: loop.PollEvents}), testenv.Context(t)
	channel, err := server.NewChannel()
	require.NoError(t, err)
	accepted, heard := make(chan *qpactor.Conn, 1), make(chan string, 1)
	ln, err := qpactor.Listen(server, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
		OnOpen:    func(c *qpactor.Conn) { accepted <- c },
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) { assert.NoError(t, c.Send(m.Data)) },
	})
	require.NoError(t, err)
	// With no keepalive, nothing but the wake-up under test can end the sleep soon.
	client, err := qpactor.Dial(ctx, rig.NewTidyLoop(t, loop.Config{}), ln.Addr().String(), qpactor.Config{PeerTimeout: -1}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { heard <- string(m.Data) },
	})
	require.NoError(t, err)
	hear := func(want string) {
		select {
		case got := <-heard:
			require.Equal(t, want, got)
		case <-ctx.Done():
			require.FailNow(t, "never heard", want)
		}
	}
	echoUntilItBlocks := func() {
		for blocks := false; !blocks; blocks = len(handlesOn(t, channel)) == 1 {
			for range 50 {
				require.NoError(t, client.Send([]byte("echo")))
				hear("echo")
			}
		}
	}

	echoUntilItBlocks()
	require.NoError(t, (<-accepted).Send([]byte("news")))
	hear("news")
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Len(t, handlesOn(t, channel), 2, "a reactor that has company parks again")
	}, testenv.Timeout(), time.Millisecond)
	echoUntilItBlocks()
	require.NoError(t, server.Close())
}
