package networks

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	stoppedConns = 40
	// A farewell is 2 MB, which is more than a peer that does not read has room for.
	farewellCount, farewellSize = 500, 4000
	// prompt allows for a loaded machine, and is still less than any wait for a peer that these tests could meet.
	prompt = 4 * time.Second
)

func TestMain(m *testing.M) {
	testenv.Main(m,
		testenv.Role{Name: "holder", Main: holderMain},
		testenv.Role{Name: "sender", Main: senderMain},
		testenv.Role{Name: "cramped server", Main: crampedServerMain},
		testenv.Role{Name: "file server", Main: fileServerMain},
	)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func requireSockets(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("only the embedded provider has sockets")
	}
}

func sendFarewell(c *qpactor.Conn) error {
	for range farewellCount {
		if err := c.SendContext(context.Background(), make([]byte, farewellSize)); err != nil {
			return err
		}
	}
	return c.Close()
}

// holderMain dials raw connections, and stops itself.
func holderMain() {
	l := must(loop.New(loop.Config{}))
	for range stoppedConns {
		must(qpactor.Dial(context.Background(), l, os.Args[1], qpactor.Config{Raw: true}, qpactor.Handler{}))
	}
	must(0, syscall.Kill(os.Getpid(), syscall.SIGSTOP))
	<-l.Done()
}

func TestClosesTowardsAStoppedClientDelayNothingElse(t *testing.T) {
	requireSockets(t)
	l, raw := must(loop.New(loop.Config{})), qpactor.Config{Raw: true}
	defer l.Close()
	opened := make(chan *qpactor.Conn, stoppedConns)
	holder := testenv.Start(t, "holder", rig.Listen(t, l, raw, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { opened <- c }}))
	testenv.Eventually(t, func() bool {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", holder.Process.Pid))
		return strings.Contains(string(stat), ") T ")
	}, "the client's stop")
	for range stoppedConns {
		c := testenv.Receive(t, opened, "a connection")
		for range 256 {
			require.NoError(t, c.SendContext(testenv.Context(t), make([]byte, 4000)))
		}
		require.NoError(t, c.Close())
	}

	began, healthy := time.Now(), rig.NewRecorder()
	c, _ := rig.Connect(t, l, raw, healthy.Handler(), qpactor.Handler{})
	require.NoError(t, c.Close())
	require.NoError(t, testenv.Receive(t, healthy.Closed, "another connection's OnClose"))
	refusing := rig.Listen(t, l, raw, qpactor.Handler{OnRequest: func(*qpactor.Request) {}})
	_, err := qpactor.Dial(testenv.Context(t), l, refusing, raw, qpactor.Handler{})
	require.ErrorIs(t, err, cmevents.ErrRejected)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if err := l.Shutdown(ctx); err != nil {
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	assert.Less(t, time.Since(began), prompt)
}

// senderMain exits as soon as its loop has shut down.
func senderMain() {
	l := must(loop.New(loop.Config{}))
	must(0, sendFarewell(must(qpactor.Dial(context.Background(), l, os.Args[1], qpactor.Config{Raw: true}, qpactor.Handler{}))))
	must(0, l.Shutdown(context.Background()))
}

func TestAllThatWasSentBeforeAShutdownReachesALateReaderThatAnswers(t *testing.T) {
	requireSockets(t)
	var count atomic.Int32
	closed := make(chan error, 1)
	address := rig.Listen(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{Raw: true}, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			c.Pause()
			time.AfterFunc(1500*time.Millisecond, c.Resume)
		},
		OnMessage: func(c *qpactor.Conn, _ qpactor.Message) {
			count.Add(1)
			_ = c.Send([]byte("thanks")) // It fails once the sender's end is known.
		},
		OnClose: func(_ *qpactor.Conn, err error) { closed <- err },
	})
	require.Zero(t, testenv.Start(t, "sender", address).Wait())
	_ = testenv.Receive(t, closed, "OnClose") // The answers were not all taken, which may be reported.
	assert.EqualValues(t, farewellCount, count.Load())
}

func TestSilentTCPClientsAreLoggedAndCountedAndDelayNoDial(t *testing.T) {
	requireSockets(t)
	const silent, waiting = 3000, 1024
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil || limit.Cur < 2*silent {
		t.Skip("needs more descriptors")
	}
	core, logs := observer.New(zap.WarnLevel)
	l := rig.NewLoop(t, loop.Config{Logger: zap.New(core)})
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	for range silent {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		defer conn.Close()
	}
	began := time.Now()
	rig.Dial(t, l, address, qpactor.Config{}, qpactor.Handler{})
	assert.Less(t, time.Since(began), prompt)
	testenv.Eventually(t, func() bool { return l.Stats().DroppedHandshakes >= silent-waiting }, "the count")
	require.NotZero(t, logs.Len())
	assert.Contains(t, logs.All()[0].ContextMap()["error"], "sent no request")
	assert.Less(t, logs.Len(), 100, "the log is not flooded")
}

// crampedServerMain uses up its descriptors, and raises its limit again at SIGUSR1.
func crampedServerMain() {
	l := must(loop.New(loop.Config{Logger: zap.NewExample()}))
	ln := must(qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{}))
	var limit syscall.Rlimit
	must(0, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	usual := limit
	limit.Cur = 64
	must(0, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
	for err := error(nil); err == nil; {
		_, err = syscall.Dup(0)
	}
	resume := make(chan os.Signal, 1)
	signal.Notify(resume, syscall.SIGUSR1)
	fmt.Println("listening on", ln.Addr())
	<-resume
	must(0, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual))
	fmt.Println("accepts failed:", l.Stats().AcceptFailures > 0)
	<-l.Done()
}

func TestAServerOutOfDescriptorsSaysSoAndRecovers(t *testing.T) {
	requireSockets(t)
	l, server := rig.NewLoop(t, loop.Config{}), testenv.Start(t, "cramped server")
	address := server.WaitFor("listening on")
	_, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{}, qpactor.Handler{})
	require.ErrorContains(t, err, "out of descriptors")
	assert.Contains(t, server.WaitFor("too many open files"), "ulimit -n")
	require.NoError(t, server.Process.Signal(syscall.SIGUSR1))
	assert.Equal(t, "true", server.WaitFor("accepts failed:"))
	rig.Dial(t, l, address, qpactor.Config{}, qpactor.Handler{})
}
