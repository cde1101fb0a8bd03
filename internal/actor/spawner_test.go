package actor_test

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

type job func()

func (j job) Run() { j() }

func newInlineTasker(s *actor.Scheduler) *tasker {
	a := &tasker{}
	a.Init(s, a, true)
	return a
}

// spawn makes a pass in which a callback starts the jobs, and the next, which runs them. It reports whether the first ran on the loop.
func spawn(s *actor.Scheduler, p *actor.Spawner, first job, rest ...job) (onLoop bool) {
	me, began := goroutine.Current(), make(chan bool, 1)
	arrive(s, newInlineTasker(s), 1, func() {
		p.Go(job(func() {
			began <- goroutine.Current() == me
			first()
		}))
		for _, j := range rest {
			p.Go(j)
		}
	})
	makePass(s, 0, quick)
	synctest.Wait()
	return <-began
}

func trustedSpawner(t *testing.T, s *actor.Scheduler) *actor.Spawner {
	p := actor.NewSpawner(s)
	for range 100 {
		if spawn(s, p, quick) {
			return p
		}
	}
	require.FailNow(t, "quick jobs never came to run on the loop")
	return nil
}

func TestJobsThatAlwaysBlockNeverHoldTheLoop(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := actor.NewSpawner(s)
		for range 100 {
			require.False(t, spawn(s, p, func() { time.Sleep(time.Millisecond) }))
			time.Sleep(time.Millisecond)
		}
		time.Sleep(time.Second)
	})
}

func TestJobsBehindOneThatBlocksWaitAtMostFiveMilliseconds(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := trustedSpawner(t, s)
		start, waited := time.Now(), make(chan time.Duration, 3)
		block := func() {
			waited <- time.Since(start)
			time.Sleep(time.Second)
		}
		require.True(t, spawn(s, p, block, block, block))
		for range cap(waited) {
			assert.LessOrEqual(t, <-waited, 5*time.Millisecond)
		}
		assert.False(t, spawn(s, p, quick), "the record keeps later jobs off the loop")
		time.Sleep(time.Minute)
	})
}

func TestJobsBehindOneThatGivesUpTheTurnDoNotWait(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := trustedSpawner(t, s)
		start, second := time.Now(), make(chan struct{})
		assert.True(t, spawn(s, p, func() {
			s.GiveUpTurn()
			<-second
		}, func() { close(second) }))
		assert.Zero(t, time.Since(start))
	})
}

func TestJobsNeedNoWorker(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		newTasker(s).do(func() { time.Sleep(time.Second) })
		start := time.Now()
		trustedSpawner(t, s)
		assert.Zero(t, time.Since(start))
		time.Sleep(time.Minute)
	})
}

func TestAJobThatEndsItsGoroutineCostsNoOtherJob(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p, ran := trustedSpawner(t, s), make(chan struct{})
		go spawn(s, p, runtime.Goexit, func() { close(ran) })
		<-ran
		synctest.Wait()
		assert.True(t, spawn(s, p, quick))
	})
}

func TestClosingWaitsForNoJobAndLosesNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		loop := &idleLoop{}
		s, err := actor.New(loop, 1, zap.NewNop())
		require.NoError(t, err)
		stuck, unreached := trustedSpawner(t, s), trustedSpawner(t, s)
		release, ran := make(chan struct{}), make(chan struct{})
		arrive(s, newInlineTasker(s), 1, func() {
			stuck.Go(job(func() { <-release }))
			unreached.Go(job(func() { close(ran) }))
		})
		s.Go(func() { makePass(s, 0, quick) })
		time.Sleep(time.Second)
		require.EqualValues(t, 1, loop.replaced.Load(), "the turn has come back from the stuck job")
		s.Close()
		<-ran
		close(release)
	})
}

func TestASlowInlineActorLeavesTheLoopAndStillNeedsNoWorker(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		newTasker(s).do(func() { time.Sleep(time.Second) })
		a, slow := newInlineTasker(s), func() { time.Sleep(time.Millisecond) }
		start := time.Now()
		assert.True(t, arrive(s, a, 1, slow))
		assert.False(t, arrive(s, a, 1, slow))
		assert.False(t, arrive(s, a, 1, quick))
		assert.True(t, arrive(s, a, 1, quick), "it comes back as soon as it is quick again")
		assert.Equal(t, 2*time.Millisecond, time.Since(start))
		time.Sleep(time.Minute)
	})
}

func TestQuickJobsComeBackThoughTheirGoroutinesAreSometimesHeldUp(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := actor.NewSpawner(s)
		for range 10 {
			require.False(t, spawn(s, p, func() { time.Sleep(10 * time.Millisecond) }))
			time.Sleep(time.Second)
		}
		away := 0
		for away < 5000 && !spawn(s, p, quick) {
			away++
		}
		assert.Greater(t, away, 1000)
		assert.Less(t, away, 5000)
	})
}

func TestTheReactorHearsOnceOfJobsThatGotGoroutines(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := trustedSpawner(t, s)
		assert.True(t, s.HasSpawned(), "the trial")
		assert.False(t, s.HasSpawned())
		require.True(t, spawn(s, p, quick))
		assert.False(t, s.HasSpawned())
	})
}

func TestAJobMayMakePassesOfItsOwnAndIsWatchedAgainAfterwards(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := trustedSpawner(t, s)
		var blockedAt time.Time
		lostTurn := make(chan time.Duration, 1)
		require.True(t, spawn(s, p, func() {
			s.BetweenPasses(func() {
				assert.False(t, s.InPass())
				// That is long enough for the watchdog to find nothing running, and to stop.
				time.Sleep(time.Second)
				blockedAt = time.Now()
			})
			assert.True(t, s.WithTurn(quick))
			for s.WithTurn(quick) && time.Since(blockedAt) < time.Second {
				time.Sleep(100 * time.Microsecond)
			}
			lostTurn <- time.Since(blockedAt)
		}))
		assert.LessOrEqual(t, <-lostTurn, 6*time.Millisecond)
		time.Sleep(time.Minute)
	})
}

func TestOnlyTheLastJobOfAPassMayMakePassesOfItsOwn(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p := trustedSpawner(t, s)
		var allowed []string
		try := func(who string) job {
			return func() { s.BetweenPasses(func() { allowed = append(allowed, who) }) }
		}
		try("a goroutine")()
		require.True(t, arrive(s, newInlineTasker(s), 1, try("a callback")))
		require.True(t, spawn(s, p, try("the first job"), try("the last job")))
		assert.Equal(t, []string{"the last job"}, allowed)
	})
}

// waitingJob spends its time waiting for its loop.
type waitingJob struct{ ranOn chan goroutine.ID }

func (j waitingJob) Run() {
	j.ranOn <- goroutine.Current()
	time.Sleep(j.Waited())
}

func (waitingJob) Waited() time.Duration { return 500 * time.Microsecond }

func TestAJobsWaitsForItsLoopDoNotKeepItOffTheLoop(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		p, j := actor.NewSpawner(s), waitingJob{ranOn: make(chan goroutine.ID, 1)}
		onLoop := false
		for i := 0; i < 100 && !onLoop; i++ {
			arrive(s, newInlineTasker(s), 1, func() { p.Go(j) })
			makePass(s, 0, quick)
			onLoop = <-j.ranOn == goroutine.Current()
			time.Sleep(time.Millisecond)
		}
		assert.True(t, onLoop)
	})
}
