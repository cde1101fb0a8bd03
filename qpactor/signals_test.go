//go:build linux

package qpactor_test

import (
	"io"
	"os"
	"runtime/pprof"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// signalEveryThread runs the CPU profiler, and sends each thread SIGURG every 2 ms, until the test ends.
func signalEveryThread(t *testing.T) {
	t.Helper()
	if pprof.StartCPUProfile(io.Discard) == nil { // -cpuprofile may have started it
		t.Cleanup(pprof.StopCPUProfile)
	}
	var sender sync.WaitGroup
	sender.Go(func() {
		for t.Context().Err() == nil {
			threads, _ := os.ReadDir("/proc/self/task")
			for _, thread := range threads[:min(len(threads), 64)] {
				id, _ := strconv.Atoi(thread.Name())
				_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG)
			}
			time.Sleep(2 * time.Millisecond)
		}
	})
	t.Cleanup(sender.Wait)
}

// The server is a group, so that ids also move between channels. Without keepalive only the CM's event can end a raw connection.
func TestConnectionsComeAndGoUnderSignals(t *testing.T) {
	group, l := rig.NewGroup(t, 3, loop.Config{}), rig.NewLoop(t, loop.Config{})
	config, served := qpactor.Config{Raw: true}, rig.NewRecorder()
	ln, err := qpactor.ListenGroup(group, testenv.ListenAddr(), config, qpactor.Handler{OnMessage: rig.Echo, OnClose: served.Handler().OnClose})
	require.NoError(t, err)
	signalEveryThread(t)
	for range testenv.Scale(100, 30) {
		client := rig.NewRecorder()
		c := rig.Dial(t, l, ln.Addr().String(), config, client.Handler())
		require.NoError(t, c.Send([]byte("hello")))
		require.Equal(t, "hello", string(testenv.Receive(t, client.Messages, "the echo")))
		require.NoError(t, c.Close())
		require.NoError(t, testenv.Receive(t, client.Closed, "the client's OnClose"))
		require.NoError(t, testenv.Receive(t, served.Closed, "the server's OnClose"))
	}
	require.NoError(t, ln.Err())
}
