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

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
)

// tasker is an actor that only runs tasks.
type tasker struct {
	actor.Actor
	crashes []any
}

func newTasker(s *actor.Scheduler) *tasker {
	a := &tasker{}
	a.Init(s, a, false)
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

// idleLoop is a loop whose passes the test makes itself.
type idleLoop struct{ woken, replaced atomic.Int32 }

func (l *idleLoop) Wake()                    { l.woken.Add(1) }
func (l *idleLoop) Push()                    {}
func (l *idleLoop) GoOnWithout(goroutine.ID) { l.replaced.Add(1) }

func withWorkers(t *testing.T, workers int, test func(t *testing.T, s *actor.Scheduler)) {
	synctest.Test(t, func(t *testing.T) {
		s, err := actor.New(&idleLoop{}, workers, zap.NewNop())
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
			runs++
			if runs == 1 {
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
