package actor_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// makePass makes one pass, in which route stands for the routing of so many completions.
func makePass(s *actor.Scheduler, completions int, route func()) {
	h := new(actor.Holder)
	h.MakePasses(func() {
		s.BeginPass(h, completions)
		route()
		s.EndPass()
	})
}

// arrive makes a pass with so many completions, one of which gives a the callback.
// It waits for the callback's end, and reports whether the reactor ran it.
func arrive(s *actor.Scheduler, a *tasker, completions int, callback func()) (onLoop bool) {
	me, done := goroutine.Current(), make(chan struct{})
	makePass(s, completions, func() {
		a.Lock()
		defer a.Unlock()
		a.WakeInPass()
		a.Post(func() {
			defer close(done)
			onLoop = goroutine.Current() == me
			callback()
		})
	})
	<-done
	synctest.Wait()
	return onLoop
}

func quick() {}

// trusted returns an actor that has passed its trial.
func trusted(t *testing.T, s *actor.Scheduler) *tasker {
	a := newTasker(s)
	for range 100 {
		if arrive(s, a, 1, quick) {
			return a
		}
	}
	require.FailNow(t, "a quick actor never came to run on the loop")
	return nil
}

func TestAnActorThatAlwaysBlocksNeverHoldsTheLoop(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		a := newTasker(s)
		for range 100 {
			onLoop := arrive(s, a, 1, func() { time.Sleep(time.Millisecond) })
			require.False(t, onLoop)
		}
	})
}

func TestAnActorThatBlocksNowAndThenSoonStopsHoldingTheLoop(t *testing.T) {
	for oneIn, took := range map[int]time.Duration{10: 400 * time.Microsecond, 100: 2 * time.Millisecond, 8000: 20 * time.Millisecond} {
		withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
			a, bystander, stalls := trusted(t, s), trusted(t, s), 0
			for i := range 12 * oneIn {
				s.TimeNext()
				if i%oneIn != 0 {
					arrive(s, a, 1, quick)
				} else if arrive(s, a, 1, func() { time.Sleep(took) }) {
					stalls++
				}
			}
			assert.Positive(t, stalls)
			assert.LessOrEqual(t, stalls, 2, "one callback in %d takes %v", oneIn, took)
			onLoop := arrive(s, bystander, 1, quick)
			assert.True(t, onLoop, "only the actor that blocks pays for it")
		})
	}
}

func TestAnActorThatBlockedOnceComesBack(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		a := trusted(t, s)
		arrive(s, a, 1, func() { time.Sleep(time.Minute) })
		away := 0
		for onLoop := false; !onLoop && away < 20_000; away++ {
			onLoop = arrive(s, a, 1, quick)
		}
		assert.Greater(t, away, 1000)
		assert.Less(t, away, 20_000)
	})
}

func TestManyActorsThatEachBlockOnceHoldTheLoopOnlyAFewTimes(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		var actors []*tasker
		for range 100 {
			actors = append(actors, trusted(t, s))
		}
		stalls := 0
		for _, a := range actors {
			if arrive(s, a, 1, func() { time.Sleep(time.Second) }) {
				stalls++
			}
		}
		assert.Equal(t, 5, stalls)
	})
}

func TestSlowCallbacksGoToOtherWorkersOnlyUnderLoad(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		a, slow := trusted(t, s), func() { time.Sleep(20 * time.Microsecond) }
		s.TimeNext()
		for range 10 {
			onLoop := arrive(s, a, 1, slow)
			require.True(t, onLoop)
		}
		onLoop := arrive(s, a, 64, slow)
		assert.False(t, onLoop)
	})
}

func TestTimeSpentPostingIsNotHeldAgainstACallback(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		a := trusted(t, s)
		for range 10 {
			s.TimeNext()
			onLoop := arrive(s, a, 64, func() {
				assert.True(t, s.WithTurn(func() { time.Sleep(10 * time.Millisecond) }))
			})
			require.True(t, onLoop)
		}
	})
}

func TestTheLoopGoesOnWithinFiveMillisecondsOfABlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		loop := &idleLoop{}
		s, err := actor.New(loop, 2, zap.NewNop())
		require.NoError(t, err)
		defer s.Close()
		arrive(s, trusted(t, s), 1, func() {
			time.Sleep(5*time.Millisecond + time.Microsecond)
			assert.EqualValues(t, 1, loop.replaced.Load())
			assert.False(t, s.WithTurn(quick), "the turn is no longer this callback's")
		})
		_, workers := s.Load()
		assert.Zero(t, workers)
	})
}

func TestTheReactorCountsAsAWorkerUnlessTheActorIsInline(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		a, inline := trusted(t, s), &tasker{}
		inline.Init(s, inline, true)
		start := time.Now()
		newTasker(s).do(func() { time.Sleep(time.Second) })
		onLoop := arrive(s, inline, 1, func() { assert.Zero(t, time.Since(start)) })
		assert.True(t, onLoop)
		onLoop = arrive(s, a, 1, func() { assert.Equal(t, time.Second, time.Since(start)) })
		assert.False(t, onLoop)

		ran := false
		onLoop = arrive(s, a, 1, func() {
			newTasker(s).do(func() { ran = true })
			synctest.Wait()
			assert.False(t, ran, "the reactor has the only place")
		})
		assert.True(t, onLoop)
		assert.True(t, ran)
	})
}

func TestAnInlineCallbackThatBlocksIsNamedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.WarnLevel)
		s, err := actor.New(&idleLoop{}, 0, zap.New(core))
		require.NoError(t, err)
		defer s.Close()
		a := newTasker(s)
		for _, took := range []time.Duration{50 * time.Millisecond, 50 * time.Millisecond, 50 * time.Millisecond, time.Minute} {
			require.Zero(t, logs.Len())
			onLoop := arrive(s, a, 1, func() { time.Sleep(took) })
			require.True(t, onLoop)
		}
		require.Equal(t, 1, logs.Len())
		assert.Equal(t, "tasker", logs.All()[0].ContextMap()["actor"])
	})
}

func TestManyActorsThatAllTurnSlowHoldTheLoopOnlyBriefly(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		const tooShortToBlock = 900 * time.Microsecond
		var actors []*tasker
		for range 200 {
			actors = append(actors, trusted(t, s))
		}
		var held time.Duration
		for _, a := range actors {
			if arrive(s, a, 1, func() { time.Sleep(tooShortToBlock) }) {
				held += tooShortToBlock
			}
		}
		assert.Less(t, held, 30*time.Millisecond)
	})
}

func TestAPanicBetweenRunsIsNotTakenForTheLastActors(t *testing.T) {
	withWorkers(t, 2, func(t *testing.T, s *actor.Scheduler) {
		a := trusted(t, s)
		assert.PanicsWithValue(t, "a fault of the library", func() {
			makePass(s, 1, func() {
				a.Lock()
				require.True(t, a.Admit())
				a.BeginRun()
				a.Run()
				panic("a fault of the library")
			})
		})
		assert.Empty(t, a.crashes)
		makePass(s, 0, quick)
	})
}
