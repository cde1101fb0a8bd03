package reactor

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// inBubble runs test with a reactor that has no goroutine, and a func that lets time pass for it.
func inBubble(t *testing.T, test func(r *Reactor, pass func(time.Duration))) {
	synctest.Test(t, func(*testing.T) {
		r := &Reactor{}
		r.Queues = queues.NewSet(r, lane.NewSet(), zap.NewNop(), 1)
		r.sweep.init()
		defer r.sweep.stop()
		test(r, func(d time.Duration) {
			for end := time.Now().Add(d); time.Now().Before(end); r.runPosted() {
				time.Sleep(time.Millisecond / 4)
				synctest.Wait()
			}
		})
	})
}

type sweeper struct {
	SweepEntry
	limit, total time.Duration
	sweeps       int
	during       func()
}

func newSweeper(r *Reactor, limit time.Duration) *sweeper {
	s := &sweeper{limit: limit}
	s.Sweeper = s
	r.SweepWithin(&s.SweepEntry, limit)
	return s
}

func (s *sweeper) Sweep(elapsed time.Duration) time.Duration {
	s.sweeps++
	s.total += elapsed
	if s.during != nil {
		s.during()
	}
	return s.limit
}

func TestEachSweeperPaysForItsOwnLimit(t *testing.T) {
	inBubble(t, func(r *Reactor, pass func(time.Duration)) {
		patient, hasty := newSweeper(r, time.Minute), newSweeper(r, 100*time.Millisecond)
		pass(3100 * time.Millisecond)
		assert.Equal(t, 3, patient.sweeps)
		assert.Equal(t, 3*time.Second, patient.total)
		assert.InDelta(t, 3100*time.Millisecond, hasty.total, float64(5*time.Millisecond))
		assert.GreaterOrEqual(t, hasty.sweeps, 31*sweepsPerLimit)
	})
}

func TestANewcomerIsChargedOnlyItsOwnTime(t *testing.T) {
	inBubble(t, func(r *Reactor, pass func(time.Duration)) {
		newSweeper(r, time.Minute)
		pass(900 * time.Millisecond)
		late := newSweeper(r, time.Minute)
		pass(200 * time.Millisecond)
		assert.Equal(t, 100*time.Millisecond, late.total)
	})
}

func TestAShorterLimitTakesEffectAtOnceAndIsNotChargedThePast(t *testing.T) {
	inBubble(t, func(r *Reactor, pass func(time.Duration)) {
		s := newSweeper(r, time.Minute)
		pass(900 * time.Millisecond)
		r.SweepWithin(&s.SweepEntry, 100*time.Millisecond)
		r.SweepWithin(&s.SweepEntry, time.Hour)
		pass(5 * time.Millisecond)
		require.Equal(t, 1, s.sweeps)
		assert.Less(t, s.total, 10*time.Millisecond)

		pass(500 * time.Millisecond)
		assert.Equal(t, 2, s.sweeps, "what Sweep returned puts it back among those swept each second")
	})
}

func TestASweeperLeavesAndComesBack(t *testing.T) {
	inBubble(t, func(r *Reactor, pass func(time.Duration)) {
		s := newSweeper(r, time.Second)
		s.limit = 0
		pass(time.Second)
		require.Equal(t, 1, s.sweeps)
		for i := range r.sweep {
			assert.False(t, r.sweep[i].armed, "an empty sweep keeps no timer")
		}
		r.SweepWithin(&s.SweepEntry, time.Second)
		pass(time.Second)
		assert.Equal(t, 2, s.sweeps)
		assert.Less(t, s.total, 100*time.Millisecond)
	})
}

func TestASweepMayMoveItselfAndOthers(t *testing.T) {
	inBubble(t, func(r *Reactor, pass func(time.Duration)) {
		first, second, third := newSweeper(r, time.Minute), newSweeper(r, time.Minute), newSweeper(r, time.Minute)
		first.during = func() {
			first.during = nil
			r.SweepWithin(&first.SweepEntry, time.Second)
			r.SweepWithin(&second.SweepEntry, time.Second)
		}
		pass(1100 * time.Millisecond)
		assert.Equal(t, []int{2, 1, 1}, []int{first.sweeps, second.sweeps, third.sweeps})
	})
}

func TestTimeInWhichTheLoopDidNotRunIsNotCharged(t *testing.T) {
	inBubble(t, func(r *Reactor, pass func(time.Duration)) {
		s := newSweeper(r, time.Minute)
		time.Sleep(time.Hour)
		pass(time.Millisecond)
		assert.Equal(t, 2*slowestSweep, s.total)
	})
}
