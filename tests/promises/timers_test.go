package promises

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
)

func skipInGuest(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("timers do not depend on the device")
	}
}

// requireTimersInOrder sets timers in a shuffled order, from a callback that lasts until all are due.
func requireTimersInOrder(t *testing.T, do func(func()) error, afterFunc func(time.Duration, func())) {
	const count, spacing = 100, 50 * time.Microsecond
	// A timer's time lies between the two readings of the clock around its setting.
	type window struct{ earliest, latest time.Time }
	windows, ran := make([]window, count), make(chan int, count)
	require.NoError(t, do(func() {
		for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(count) {
			delay := time.Duration(i) * spacing
			windows[i].earliest = time.Now().Add(delay)
			afterFunc(delay, func() { ran <- i })
			windows[i].latest = time.Now().Add(delay)
		}
		for began := time.Now(); time.Since(began) < count*spacing; {
		}
	}))
	var passed time.Time
	for range count {
		i := testenv.Receive(t, ran)
		w := windows[i]
		require.False(t, w.latest.Before(passed), "a timer ran after one that was due later")
		passed = slices.MaxFunc([]time.Time{passed, w.earliest}, time.Time.Compare)
	}
}

func TestTimersRunInTheOrderOfTheirTimes(t *testing.T) {
	skipInGuest(t)
	eachKind(t, func(t *testing.T, l *loop.Loop, k kind) {
		s := k.open(t, l, callbacks{func(lent) {}, func(error) {}})
		requireTimersInOrder(t, s.Do, func(d time.Duration, f func()) { s.AfterFunc(d, f) })
	})
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		l := rig.NewLoop(t, config)
		requireTimersInOrder(t, l.Do, func(d time.Duration, f func()) { l.AfterFunc(d, f) })
	})
}

func TestADueTimerOrFuncGoesBeforeTheNextMessage(t *testing.T) {
	skipInGuest(t)
	const messages, delay = 12, 200 * time.Microsecond
	eachKind(t, func(t *testing.T, l *loop.Loop, k kind) {
		var self atomic.Pointer[subject]
		calls := make(chan string, 3*messages)
		s := k.open(t, l, callbacks{onClose: func(error) {}, onData: func(lent) {
			calls <- "message "
			assert.NoError(t, self.Load().Do(func() { calls <- "func " }))
			self.Load().AfterFunc(delay, func() { calls <- "timer " })
			// A handler that computes gives the runtime no chance to serve its timers.
			for began := time.Now(); time.Since(began) <= delay; {
			}
		}})
		self.Store(&s)
		for range messages {
			require.NoError(t, s.feed([]byte("tick")))
		}
		var order strings.Builder
		for range cap(calls) {
			order.WriteString(testenv.Receive(t, calls))
		}
		assert.Equal(t, strings.Repeat("message func timer ", messages), order.String())
	})
}

func TestResettingATimerAllocatesNothing(t *testing.T) {
	skipInGuest(t)
	l := rig.NewLoop(t, loop.Config{})
	s := kinds[0].open(t, l, callbacks{func(lent) {}, func(error) {}})
	ofActor, ofLoop := s.AfterFunc(time.Hour, func() {}), l.AfterFunc(time.Hour, func() {})
	delay := time.Hour
	assert.Zero(t, testing.AllocsPerRun(1000, func() {
		delay -= time.Second
		ofActor.Reset(delay)
		ofLoop.Stop()
		ofLoop.Reset(delay)
	}))
}
