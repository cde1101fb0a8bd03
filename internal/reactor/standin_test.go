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

// standingIn has a new goroutine stand in for own, with time to spare, and call arrive once in the reactor's
// place. Its channel gets that goroutine's identity when it begins, and is closed when it has left or ended.
func standingIn(t *testing.T, r *Reactor, own *caller, arrive func()) <-chan goroutine.ID {
	life := make(chan goroutine.ID, 1)
	r.Post(func() { r.standIn.limit = time.Hour })
	turns(t, r)
	go func() {
		defer close(life)
		life <- goroutine.Current()
		for arrived := false; !arrived && t.Context().Err() == nil; runtime.Gosched() {
			sent := make(chan struct{})
			r.MarkForKick(&Dirty{Flusher: flusher(func() { close(sent) })})
			r.Kick()
			<-sent
			looks := 0
			r.StandIn(&own.Actor, func() bool {
				// The first look comes before it has the loop.
				if looks++; looks == 2 {
					arrived, r.carrier.lastWoke = true, r.now()
					arrive()
				}
				return false
			})
		}
	}()
	return life
}

func TestAStandInRunsItsOwnCallbacksAndNobodyElses(t *testing.T) {
	for _, mine := range []bool{true, false} {
		r, ranOn := newReactor(t, 1), make(chan goroutine.ID, 1)
		own, woken := newCaller(r), newCaller(r)
		if mine {
			woken = own
		}
		life := standingIn(t, r, own, func() {
			// However slow the host, the traffic counts as steady.
			r.carrier.lastWoke += time.Minute
			woken.wakeInBatch(func() { ranOn <- goroutine.Current() })
		})
		assert.Equal(t, mine, testenv.Receive(t, life) == testenv.Receive(t, ranOn))
		require.Zero(t, testenv.Receive(t, life))
		turns(t, r)
	}
}

func TestAStandInGivesTheLoopBackForPostedWork(t *testing.T) {
	r, present := newReactor(t, 1), make(chan struct{})
	standingIn(t, r, newCaller(r), func() { close(present) })
	testenv.Receive(t, present)
	turns(t, r)
}

func TestTheLoopGoesOnWhateverAStandInsCallbackDoes(t *testing.T) {
	t.Run("blocks", func(t *testing.T) {
		r, entered, release := newReactor(t, 2), make(chan struct{}), make(chan struct{})
		defer close(release)
		own := newCaller(r)
		standingIn(t, r, own, func() { own.wakeInBatch(func() { close(entered); <-release }) })
		testenv.Receive(t, entered)
		turns(t, r)
	})
	for want, crash := range map[any]func(){"boom": func() { panic("boom") }, nil: runtime.Goexit} {
		t.Run("crashes", func(t *testing.T) {
			r := newReactor(t, 1)
			own := newCaller(r)
			standingIn(t, r, own, func() { own.wakeInBatch(crash) })
			assert.Equal(t, want, testenv.Receive(t, own.crashes))
			turns(t, r)
		})
	}
}

func TestNobodyStandsInWithoutHavingSent(t *testing.T) {
	r := newReactor(t, 1)
	r.Post(func() { r.standIn.limit = time.Hour })
	turns(t, r)
	testenv.Eventually(t, r.sleeper.asleep.Load)
	looks := 0
	r.StandIn(nil, func() bool { looks++; return looks > 1 })
	assert.LessOrEqual(t, looks, 1)
}

func TestAnInlineCallbackStandsInForNoLoop(t *testing.T) {
	inline, r, asked := newReactor(t, 0), newReactor(t, 1), make(chan bool, 1)
	turns(t, r)
	testenv.Eventually(t, r.sleeper.asleep.Load)
	inline.Post(func() {
		looked := false
		r.StandIn(nil, func() bool { looked = true; return true })
		asked <- looked
	})
	assert.False(t, testenv.Receive(t, asked), "the other loop's callbacks could not wait on this goroutine")
}
