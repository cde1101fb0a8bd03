package dispatch

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
)

// blockNowAndThen returns how many of a handler's blocks held up the goroutine that polls.
func blockNowAndThen(t *testing.T, k kind) (held int) {
	const blocks, quickBetween = 40, 10
	near, far := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	w, onPoller := newWitness(t, near, far), make(chan bool, 1)
	blocker := k.open(t, near, far, func(data []byte) {
		polls := w.callerPolls()
		if string(data) == "block" {
			time.Sleep(6 * time.Millisecond)
		}
		onPoller <- polls
	}, ignore)
	runsOnPoller := func(order string) bool {
		w.look(t)
		require.NoError(t, blocker.feed([]byte(order)))
		return testenv.Receive(t, onPoller)
	}
	for ctx := testenv.Context(t); !runsOnPoller("quick"); {
		require.NoError(t, ctx.Err(), "quick callbacks never ran on the goroutine that polls")
	}
	for range blocks {
		if runsOnPoller("block") {
			held++
		}
		for range quickBetween {
			runsOnPoller("quick")
		}
	}
	return held
}

func TestAHandlerThatBlocksNowAndThenHoldsUpTheLoopOnlyOnce(t *testing.T) {
	skipInGuest(t)
	for _, k := range []kind{managed, unicast} {
		t.Run(k.name, func(t *testing.T) {
			// On a busy machine the timer that looks for blocks can come too late to see one.
			var held []int
			for range 4 {
				count := blockNowAndThen(t, k)
				if count <= 1 {
					return
				}
				held = append(held, count)
			}
			t.Errorf("in each try the handler blocked the goroutine that polls more than once: %v", held)
		})
	}
}

// blockAmidAPoll has the middle one of several actors block on its second message, until the others have had all of theirs.
// It reports whether that callback ran on the goroutine that polls.
func blockAmidAPoll(t *testing.T, k kind, beforeWait func(*loop.Loop)) (onPoller bool) {
	const actors, blocker, messages = 3, 1, 4
	near, far := newStoppableLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	w := newWitness(t, near.Loop, far)
	var (
		links           []*link
		handled, echoed [actors]atomic.Int32
		warmed          atomic.Int32
		heldLoop        atomic.Bool
	)
	release := make(chan struct{})
	// count checks that a message of one byte has the next number. The longer ones are the warm-up.
	count := func(next *atomic.Int32, data []byte) {
		if len(data) > 1 {
			warmed.Add(1)
		} else if want := next.Add(1) - 1; int32(data[0]) != want {
			t.Errorf("message %d came in place of %d", data[0], want)
		}
	}
	for i := range actors {
		var on handler
		own := k.open(t, near.Loop, far, on.call, func(data []byte) { count(&echoed[i], data) })
		links = append(links, own)
		on.set(func(data []byte) {
			if i == blocker && data[0] == 1 {
				heldLoop.Store(w.callerPolls())
				beforeWait(near.Loop)
				comes(t, release)
			}
			count(&handled[i], data)
			if err := own.send(data); err != nil {
				t.Error(err)
			}
		})
	}
	for round := range int32(warmUp) {
		for _, each := range links {
			require.NoError(t, each.feed([]byte("warm")))
		}
		testenv.Eventually(t, func() bool { return warmed.Load() == 2*actors*(round+1) })
	}
	w.look(t)

	near.feedAtOnce(t, links, messages)
	for i := range actors {
		want := int32(messages)
		if i == blocker {
			want = 1
		}
		testenv.Eventually(t, func() bool { return echoed[i].Load() == want }, "the echoes of actor %d, beside a blocked callback", i)
	}
	assert.EqualValues(t, 1, handled[blocker].Load(), "a callback ran beside its own actor's blocked one")
	close(release)
	testenv.Eventually(t, func() bool { return echoed[blocker].Load() == messages })
	for i := range actors {
		assert.EqualValues(t, messages, handled[i].Load())
	}
	return heldLoop.Load()
}

func TestACallbackThatBlocksAmidAPollLosesAndReordersNothing(t *testing.T) {
	ways := map[string]func(*loop.Loop){"unannounced": func(*loop.Loop) {}, "after MayWait": func(l *loop.Loop) { _ = l.MayWait() }}
	// The guest is so slow that only the first kind's callbacks would run on the goroutine that polls.
	for _, k := range testenv.Forms(alwaysOnPoller, managed, unshared, raw, unicast, multicast) {
		for way, beforeWait := range ways {
			t.Run(k.name+"/"+way, func(t *testing.T) {
				// On a busy machine the loop can take the callbacks for slow ones, and leave them to other workers.
				for range 5 {
					if blockAmidAPoll(t, k, beforeWait) {
						return
					}
				}
				t.Skip("nothing was lost, but the callback never ran on the goroutine that polls")
			})
		}
	}
}
