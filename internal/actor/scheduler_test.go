package actor_test

import (
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/actor"
)

// tasker is an actor that only runs tasks.
type tasker struct {
	actor.Actor
	crashes []any
}

func newTasker(s *actor.Scheduler) *tasker {
	a := &tasker{}
	a.Init(s, a)
	return a
}

func (a *tasker) Deliver() bool               { return false }
func (a *tasker) Crashed(value any, _ []byte) { a.crashes = append(a.crashes, value) }
func (a *tasker) String() string              { return "tasker" }

func (a *tasker) do(task func()) {
	a.Lock()
	defer a.Unlock()
	a.Post(task)
}

func withWorkers(t *testing.T, workers int, test func(t *testing.T, s *actor.Scheduler)) {
	synctest.Test(t, func(t *testing.T) {
		s, err := actor.NewPooled(workers)
		require.NoError(t, err)
		defer s.Close()
		test(t, s)
	})
}

func TestBlockedActorsDelayOthersOnlyOnceEveryWorkerIsTaken(t *testing.T) {
	withWorkers(t, 3, func(t *testing.T, s *actor.Scheduler) {
		start, began := time.Now(), make([]time.Duration, 5)
		for i := range began {
			newTasker(s).do(func() {
				began[i] = time.Since(start) / time.Second
				time.Sleep(time.Second)
			})
		}
		synctest.Wait()
		backlog, workers := s.Load()
		assert.Equal(t, []int{2, 3}, []int{backlog, workers})
		time.Sleep(time.Minute)
		synctest.Wait()
		assert.Equal(t, []time.Duration{0, 0, 0, 1, 1}, began)
	})
}

func TestAnActorThatNeverPausesSharesTheOnlyWorker(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		busy, other, runs, servedAfter := newTasker(s), newTasker(s), 0, 0
		var again func()
		again = func() {
			if runs++; runs == 1 {
				other.do(func() { servedAfter = runs })
			}
			if runs < 1000 {
				busy.do(again)
			}
		}
		busy.do(again)
		synctest.Wait()
		assert.Equal(t, 1000, runs)
		assert.Equal(t, 1, servedAfter)
	})
}

func TestACrashCostsNeitherTheWorkerNorLaterTasks(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		a, ran := newTasker(s), false
		a.do(func() { panic("boom") })
		a.do(runtime.Goexit)
		a.do(func() { ran = true })
		synctest.Wait()
		assert.Equal(t, []any{"boom", nil}, a.crashes)
		assert.True(t, ran)
		_, workers := s.Load()
		assert.Zero(t, workers)
	})
}

func TestTheReactorCountsAsAWorkerOnlyWithinTheLimit(t *testing.T) {
	withWorkers(t, 1, func(t *testing.T, s *actor.Scheduler) {
		newTasker(s).do(func() { time.Sleep(time.Second) })
		woken, ran := newTasker(s), false
		woken.Lock()
		woken.WakeInBatch()
		woken.Post(func() { ran = true })
		woken.Unlock()
		require.False(t, s.Enlist())
		time.Sleep(time.Minute)
		require.True(t, s.Enlist())
		require.False(t, s.Enlist())
		assert.False(t, s.Run(s.Batch.Pop()))
		assert.True(t, ran)
		s.Retire(nil)
		assert.True(t, s.Enlist())
	})
}

func TestAnInlineCallbackThatBlocksIsNamedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.WarnLevel)
		var woken atomic.Bool
		s := actor.NewInline(func() { woken.Store(true) }, zap.New(core))
		defer s.Close()
		a := newTasker(s)
		for _, took := range []time.Duration{50 * time.Millisecond, 50 * time.Millisecond, 50 * time.Millisecond, time.Minute} {
			require.Zero(t, logs.Len())
			a.do(func() { time.Sleep(took) })
			require.True(t, woken.Swap(false) && s.Pending())
			s.Dispatch()
		}
		require.Equal(t, 1, logs.Len())
		assert.Equal(t, "tasker", logs.All()[0].ContextMap()["actor"])
	})
}
