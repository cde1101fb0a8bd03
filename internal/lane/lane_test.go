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

// chain is a job whose Finish starts the next, and notes how many goroutines the lane has then.
type chain struct {
	lane  *lane.Lane
	left  int
	loads []lane.Load
}

func (*chain) Run() { time.Sleep(time.Second) }

func (c *chain) Finish() {
	c.left--
	if c.left > 0 {
		c.lane.Start(c)
		c.loads = append(c.loads, c.lane.Load())
	}
}

func TestAJobThatAnotherStartsAsItFinishesNeedsNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &chain{lane: lane.New(8), left: 3}
		c.lane.Start(c)
		c.lane.Wait()
		assert.Equal(t, []lane.Load{{Running: 1}, {Running: 1}}, c.loads)
	})
}

type note struct {
	into *[]string
	text string
}

func (n note) Run()  { *n.into = append(*n.into, n.text) }
func (note) Finish() {}

func TestWorkThatIsBegunGoesAheadOfNewWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var order []string
		l := lane.New(1)
		l.Go(func() { time.Sleep(time.Second) })
		l.Start(note{&order, "new"})
		l.Continue(note{&order, "begun"})
		l.Continue(note{&order, "begun later"})
		l.Wait()
		assert.Equal(t, []string{"begun", "begun later", "new"}, order)
	})
}
