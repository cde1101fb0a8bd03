package lane_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/lane"
)

func TestALaneRunsJobsInOrderUpToItsWidth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, began, start := lane.New(2), make([]time.Duration, 5), time.Now()
		for i := range began {
			l.Go(func() {
				began[i] = time.Since(start) / time.Second
				time.Sleep(time.Second)
			})
		}
		assert.Equal(t, lane.Load{Running: 2, Queued: 3, Delayed: 3}, l.Load())
		l.Wait()
		assert.Equal(t, []time.Duration{0, 0, 1, 1, 2}, began)
		assert.Equal(t, lane.Load{Delayed: 3}, l.Load())
	})
}

func TestCallsThatWaitForAPeerDelayNoOtherBelowTheCap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, start := lane.NewSet(), time.Now()
		stuck := func() { time.Sleep(time.Minute) }
		for range lane.MaxBlocking - 1 {
			s.Blocking.Go(stuck)
		}
		for _, l := range []*lane.Lane{s.Setup, s.Teardown, s.Memory, s.Blocking} {
			l.Go(func() { assert.Zero(t, time.Since(start)) })
		}
		synctest.Wait()
		s.Blocking.Go(stuck)
		assert.Zero(t, s.Blocking.Load().Delayed)
		s.Blocking.Go(stuck)
		assert.EqualValues(t, 1, s.Blocking.Load().Delayed)
		assert.Equal(t, 1, s.Backlog())
		s.Wait()
	})
}

func TestASetWaitsForWorkThatPassesBetweenItsLanes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, done := lane.NewSet(), false
		s.Memory.Go(func() {
			time.Sleep(time.Second)
			s.Setup.Go(func() {
				time.Sleep(time.Second)
				done = true
			})
		})
		s.Wait()
		assert.True(t, done)
	})
}
