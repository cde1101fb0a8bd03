package reactor

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

// awaiting has a new goroutine poll for own, with time to spare, and call arrive once in the reactor's
// place. Its channel gets that goroutine's identity when it begins, and is closed when it has left or ended.
func awaiting(t *testing.T, r *Reactor, own *caller, arrive func()) <-chan goroutine.ID {
	life := make(chan goroutine.ID, 1)
	r.Post(func() { r.waiters.spin.limit = time.Hour })
	turns(t, r)
	go func() {
		defer close(life)
		life <- goroutine.Current()
		for arrived := false; !arrived && t.Context().Err() == nil; runtime.Gosched() {
			sent := make(chan struct{})
			r.MarkForPush(&Dirty{Flusher: flusher(func() { close(sent) })})
			r.Push()
			<-sent
			looks := 0
			r.Await(&own.Actor, func() bool {
				// The first look comes before it has the loop.
				looks++
				if looks == 2 {
					arrived = true
					arrive()
				}
				return false
			})
		}
	}()
	return life
}

// newInlineCaller makes an actor that the reactor runs however slow the host is.
func newInlineCaller(r *Reactor) *caller {
	c := newCaller(r)
	c.Init(r.Scheduler, c, true)
	return c
}

func TestAWaiterRunsItsOwnCallbacksAndNobodyElses(t *testing.T) {
	for _, mine := range []bool{true, false} {
		r, ranOn := newReactor(t, 1), make(chan goroutine.ID, 1)
		own, woken := newInlineCaller(r), newInlineCaller(r)
		if mine {
			woken = own
		}
		life := awaiting(t, r, own, func() {
			woken.wakeInPass(func() { ranOn <- goroutine.Current() })
		})
		assert.Equal(t, mine, testenv.Receive(t, life) == testenv.Receive(t, ranOn))
		require.Zero(t, testenv.Receive(t, life))
		turns(t, r)
	}
}

func TestAWaiterGivesTheLoopBackForPostedWork(t *testing.T) {
	r, present := newReactor(t, 1), make(chan struct{})
	awaiting(t, r, newCaller(r), func() { close(present) })
	testenv.Receive(t, present)
	turns(t, r)
}

func TestTheLoopGoesOnWhateverAWaitersCallbackDoes(t *testing.T) {
	t.Run("blocks", func(t *testing.T) {
		r, entered, release := newReactor(t, 2), make(chan struct{}), make(chan struct{})
		defer close(release)
		own := newInlineCaller(r)
		awaiting(t, r, own, func() { own.wakeInPass(func() { close(entered); <-release }) })
		testenv.Receive(t, entered)
		turns(t, r)
	})
	for want, crash := range map[any]func(){"boom": func() { panic("boom") }, nil: runtime.Goexit} {
		t.Run("crashes", func(t *testing.T) {
			r := newReactor(t, 1)
			own := newInlineCaller(r)
			awaiting(t, r, own, func() { own.wakeInPass(crash) })
			assert.Equal(t, want, testenv.Receive(t, own.crashes))
			turns(t, r)
		})
	}
}

func TestNobodyPollsWithoutHavingSent(t *testing.T) {
	r := newReactor(t, 1)
	r.Post(func() { r.waiters.spin.limit = time.Hour })
	turns(t, r)
	testenv.Eventually(t, r.turn.isFree)
	looks := 0
	r.Await(nil, func() bool { looks++; return looks > 1 })
	assert.LessOrEqual(t, looks, 1)
}

func TestAnInlineCallbackPollsForNoLoop(t *testing.T) {
	inline, r, asked := newReactor(t, 0), newReactor(t, 1), make(chan bool, 1)
	turns(t, r)
	testenv.Eventually(t, r.turn.isFree)
	inline.Post(func() {
		looked := false
		r.Await(nil, func() bool { looked = true; return true })
		asked <- looked
	})
	assert.False(t, testenv.Receive(t, asked), "the other loop's callbacks could not wait on this goroutine")
}
