package dispatch

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
)

func TestNoMoreCallbacksRunAtOnceThanWorkers(t *testing.T) {
	skipInGuest(t)
	const requests, blockEvery = 300, 100
	for _, workers := range []int{1, 2} {
		t.Run(fmt.Sprint(workers), func(t *testing.T) {
			near, far := rig.NewLoop(t, loop.Config{Workers: workers}), rig.NewLoop(t, loop.Config{})
			var running atomic.Int32
			var callers sync.WaitGroup
			var links []*link
			release := make(chan struct{})
			for i, k := range []kind{managed, raw, unicast, managed, raw, unicast} {
				var back handler
				answered := make(chan struct{}, 1)
				own := k.open(t, near, far, func(data []byte) {
					if now := int(running.Add(1)); now > workers {
						t.Errorf("%d callbacks run at once", now)
					}
					switch string(data) {
					case "block":
						time.Sleep(6 * time.Millisecond)
					case "stay":
						comes(t, release)
					}
					running.Add(-1)
					answered <- struct{}{}
				}, back.call)
				back.set(func(data []byte) { assert.NoError(t, own.feed(data)) })
				links = append(links, own)
				// Callbacks run on workers, on the loop, on a goroutine that has lost the loop by blocking, and in Poll.
				callers.Go(func() {
					for n := 1; n <= requests; n++ {
						order := "quick"
						if (n+10*i)%blockEvery == 0 {
							order = "block"
						}
						assert.NoError(t, own.send([]byte(order)))
						if own.conn != nil && i < 2 {
							own.conn.Poll()
						}
						if !assert.True(t, comes(t, answered)) {
							return
						}
					}
				})
			}
			callers.Wait()

			// Nor has any place among the workers been lost.
			for _, each := range links {
				require.NoError(t, each.feed([]byte("stay")))
			}
			testenv.Eventually(t, func() bool { return int(running.Load()) == workers && near.Stats().Backlog == len(links)-workers })
			close(release)
		})
	}
}

// entryPoint returns the function with which the calling goroutine was started.
func entryPoint() string {
	var callers [128]uintptr
	// The last is the runtime's, to which every goroutine returns.
	n := runtime.Callers(0, callers[:])
	frame, _ := runtime.CallersFrames(callers[n-2 : n-1]).Next()
	return frame.Function
}

func TestCallbacksOnTheGoroutineThatPollsAreOnAnAntsWorkerToo(t *testing.T) {
	skipInGuest(t)
	near, far := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	w, onPoller := newWitness(t, near, far), make(chan bool, 1)
	// A block moves the polling to a new goroutine, which must be a worker as well.
	for range 2 {
		own := managed.open(t, near, far, func(data []byte) {
			if entry := entryPoint(); !strings.HasPrefix(entry, "github.com/panjf2000/ants/") {
				t.Errorf("a callback runs on a goroutine that began with %s", entry)
			}
			if string(data) == "wait" {
				assert.NoError(t, near.MayWait())
			}
			onPoller <- w.callerPolls()
		}, ignore)
		for _, order := range []string{"quick", "wait"} {
			for ctx, polled := testenv.Context(t), false; !polled; {
				require.NoError(t, ctx.Err(), "the callback never ran on the goroutine that polls")
				w.look(t)
				require.NoError(t, own.feed([]byte(order)))
				polled = testenv.Receive(t, onPoller)
			}
		}
	}
}
