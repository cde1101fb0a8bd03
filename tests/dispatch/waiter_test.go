package dispatch

import (
	"math"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestABusyLoopHearsEveryCQAfterAWaiterHasLeftItInACallback(t *testing.T) {
	skipInGuest(t)
	// A waiter sleeps on the device only if there are Ps to spare.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	near, far := rig.NewLoop(t, loop.Config{Spin: time.Nanosecond}), rig.NewLoop(t, loop.Config{})
	// Two such send queues do not fit the first CQ.
	deep := connections("", qpactor.Config{Raw: true, Inline: true, SendDepth: 1500})
	var onReply, onRequest handler
	var funcsLeft atomic.Int64
	leftOnArrival := make(chan int64, 1)
	onData := func([]byte) { leftOnArrival <- funcsLeft.Load() }
	own, bystander := deep.open(t, near, far, onReply.call, onRequest.call), deep.open(t, near, far, onData, ignore)

	funcsLeft.Store(math.MaxInt64)
	defer funcsLeft.Store(0)
	// These funcs run on the loop, and keep it from sleeping.
	var keepBusy func()
	keepBusy = func() {
		if funcsLeft.Add(-1) > 0 {
			_ = bystander.conn.Do(keepBusy)
		}
	}
	waiter, ranOnWaiter := goroutine.Current(), make(chan bool, 1)
	onRequest.set(func(data []byte) {
		for began := time.Now(); time.Since(began) < 300*time.Microsecond; {
			runtime.Gosched()
		}
		assert.NoError(t, own.feed(data))
	})
	onReply.set(func([]byte) {
		here := goroutine.Current() == waiter
		if here {
			keepBusy()
			assert.NoError(t, near.MayWait())
		}
		ranOnWaiter <- here
	})
	for range 1000 {
		require.NoError(t, own.send(nil))
		own.conn.Poll()
		if testenv.Receive(t, ranOnWaiter) {
			require.NoError(t, bystander.feed(nil))
			funcsLeft.Store(1_000_000)
			assert.Positive(t, testenv.Receive(t, leftOnArrival), "the message waited until the loop had nothing else to do")
			return
		}
	}
	t.Skip("the callback never ran on the waiter")
}
