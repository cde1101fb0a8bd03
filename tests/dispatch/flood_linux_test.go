package dispatch

import (
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// flood keeps messages going round between two actors of l, so that each poll's callbacks feed the next poll.
type flood struct {
	messages atomic.Int64
	stopped  atomic.Bool
}

func startFlood(t *testing.T, l *loop.Loop, k kind, inFlight int) *flood {
	f := new(flood)
	var there, back handler
	own := k.open(t, l, l, there.call, back.call)
	returnWith := func(send func([]byte) error) func([]byte) {
		return func(data []byte) {
			f.messages.Add(1)
			if f.stopped.Load() {
				return
			}
			if err := send(data); err != nil && !f.stopped.Load() {
				t.Error(err)
			}
		}
	}
	there.set(returnWith(own.send))
	back.set(returnWith(own.feed))
	t.Cleanup(f.stop)
	for range inFlight {
		require.NoError(t, own.feed([]byte("again")))
	}
	f.requireGoesOn(t)
	return f
}

func (f *flood) stop() { f.stopped.Store(true) }

func (f *flood) requireGoesOn(t *testing.T) {
	enough := f.messages.Load() + int64(testenv.Scale(1000, 100))
	testenv.Eventually(t, func() bool { return f.messages.Load() > enough })
}

func TestAFloodStarvesNoDescriptorTimerFuncOrAccept(t *testing.T) {
	for _, k := range testenv.Forms(raw, managed, unicast) {
		for _, inFlight := range []int{1, 16} {
			t.Run(fmt.Sprint(k.name, " with ", inFlight), func(t *testing.T) {
				eachPairOfLoops(t, func(t *testing.T, near, far *loop.Loop) { requireServedDuringFlood(t, near, far, k, inFlight) })
			})
		}
	}
}

func requireServedDuringFlood(t *testing.T, near, far *loop.Loop, k kind, inFlight int) {
	served := make(chan string, 8)
	report := func(what string) func() { return func() { served <- what } }
	address := rig.Listen(t, near, qpactor.Config{}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, _ qpactor.Message) {
			c.AfterFunc(time.Millisecond, report("a new connection's timer"))
		},
	})
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	defer writer.Close()
	watcher, err := near.Watch(int(reader.Fd()), loop.Readable, func(loop.Readiness) {
		_, _ = reader.Read(make([]byte, 1))
		served <- "a descriptor"
	})
	require.NoError(t, err)
	defer watcher.Close()

	// One at a time, so that none is served only because another has woken the loop.
	f := startFlood(t, near, k, inFlight)
	requireServed := func(what string, err error) {
		require.NoError(t, err)
		require.Equal(t, what, testenv.Receive(t, served, what))
		f.requireGoesOn(t)
	}
	_, err = writer.WriteString("x")
	requireServed("a descriptor", err)
	requireServed("a func", near.Do(report("a func")))
	near.AfterFunc(time.Millisecond, report("a timer"))
	requireServed("a timer", nil)
	requireServed("a new connection's timer", rig.Dial(t, far, address, qpactor.Config{}, qpactor.Handler{}).Send([]byte("hello")))
}

// idleCost sleeps, and returns how often the process's threads were woken meanwhile and the CPU time that they used.
func idleCost(t *testing.T, d time.Duration) (wakeUps int64, cpu time.Duration) {
	var before, after syscall.Rusage
	require.NoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &before))
	time.Sleep(d)
	require.NoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &after))
	used := func(u *syscall.Rusage) int64 { return u.Utime.Nano() + u.Stime.Nano() }
	return int64(after.Nvcsw - before.Nvcsw), time.Duration(used(&after) - used(&before)) //nolint:unconvert // Nvcsw has 32 bits on some machines.
}

func TestALoopWakesNobodyOnceItsTrafficHasStopped(t *testing.T) {
	// The test's own sleep wakes a few of the runtime's threads. The pool's and the keepalive's timers
	// leave gaps of this length, and a timer that ticks at 20 ms or less leaves none.
	const gap, ownWakeUps = 200 * time.Millisecond, 8
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		l := rig.NewLoop(t, config)
		var floods []*flood
		for _, k := range testenv.Forms(managed, raw, unicast) {
			floods = append(floods, startFlood(t, l, k, 4))
		}
		for _, f := range floods {
			f.stop()
		}
		for ctx := testenv.Context(t); ; {
			wakeUps, cpu := idleCost(t, gap)
			if wakeUps <= ownWakeUps && cpu < gap/10 {
				return
			}
			require.NoError(t, ctx.Err(), "in %v the idle process woke %d times and used %v", gap, wakeUps, cpu)
		}
	})
}
