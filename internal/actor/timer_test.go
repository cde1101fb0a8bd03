package actor

import (
	"math"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// timerBench is one timer whose firings wait, as in a mailbox, until takeTurn.
type timerBench struct {
	*Timer
	actor  Actor
	timers Timers
	due    []func()
	runs   int
}

func eachTimerCase(t *testing.T, cases map[string]func(t *testing.T, b *timerBench)) {
	for name, test := range cases {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := &timerBench{}
				b.Timer = b.timers.New(&b.actor, b.post, func() { b.runs++ })
				assert.False(t, b.Reset(time.Hour), "a new timer is not pending")
				test(t, b)
			})
		})
	}
}

func (b *timerBench) post(task func()) bool {
	b.due = append(b.due, task)
	return true
}

// pass lets time go by, and returns how often the func has run once the actor has had its turn.
func (b *timerBench) pass(d time.Duration) int {
	b.sleep(d)
	b.takeTurn()
	return b.runs
}

func (b *timerBench) takeTurn() {
	b.actor.Lock()
	due := b.due
	b.due = nil
	b.actor.Unlock()
	for _, task := range due {
		task()
	}
}

// sleep lets time go by while the actor is busy.
func (b *timerBench) sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestATimer(t *testing.T) {
	eachTimerCase(t, map[string]func(*testing.T, *timerBench){
		"runs once, on time": func(t *testing.T, b *timerBench) {
			assert.Zero(t, b.pass(time.Hour-1))
			assert.Equal(t, 1, b.pass(1))
			assert.Equal(t, 1, b.pass(2*time.Hour))
			assert.False(t, b.Stop())
		},
		"can be stopped while it waits in the mailbox": func(t *testing.T, b *timerBench) {
			b.sleep(time.Hour)
			assert.True(t, b.Stop())
			assert.Zero(t, b.pass(time.Hour))
		},
		"that is reset in the mailbox runs only at the new time": func(t *testing.T, b *timerBench) {
			b.sleep(time.Hour)
			assert.True(t, b.Reset(time.Minute))
			assert.Zero(t, b.pass(time.Minute-1))
			assert.Equal(t, 1, b.pass(1))
		},
		"can be put off for ever": func(t *testing.T, b *timerBench) {
			b.sleep(time.Second)
			b.Reset(math.MaxInt64)
			assert.Zero(t, b.pass(2*time.Hour))
		},
		"runs after another has panicked": func(t *testing.T, b *timerBench) {
			b.timers.New(&b.actor, b.post, func() { panic("boom") }).Reset(time.Minute)
			assert.Panics(t, func() { b.pass(time.Hour) })
			assert.Equal(t, 1, b.pass(0))
		},
		"ends with its actor, and cannot be started again": func(t *testing.T, b *timerBench) {
			b.actor.Lock()
			b.actor.Seal()
			b.timers.StopAll()
			b.actor.Unlock()
			assert.False(t, b.Reset(0))
			assert.Zero(t, b.pass(2*time.Hour))
		},
	})
}

func TestTimersRunInTheOrderOfTheirTimes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			b := &timerBench{}
			type setting struct {
				timer int
				due   time.Time
			}
			var pending []setting
			var ran []int
			timers := make([]*Timer, 8)
			for i := range timers {
				timers[i] = b.timers.New(&b.actor, b.post, func() { ran = append(ran, i) })
			}
			forget := func(timer int) bool {
				before := len(pending)
				pending = slices.DeleteFunc(pending, func(s setting) bool { return s.timer == timer })
				return len(pending) < before
			}
			anyTimer := rapid.IntRange(0, len(timers)-1)
			anyDelay := rapid.SampledFrom([]time.Duration{0, 1, time.Millisecond, imminence, 2 * imminence, time.Hour})
			t.Repeat(map[string]func(*rapid.T){
				"reset": func(t *rapid.T) {
					i, d := anyTimer.Draw(t, "timer"), anyDelay.Draw(t, "delay")
					require.Equal(t, forget(i), timers[i].Reset(d))
					pending = append(pending, setting{i, time.Now().Add(d)})
				},
				"stop": func(t *rapid.T) {
					i := anyTimer.Draw(t, "timer")
					require.Equal(t, forget(i), timers[i].Stop())
				},
				"be busy": func(t *rapid.T) { b.sleep(anyDelay.Draw(t, "time")) },
				"take a turn": func(t *rapid.T) {
					b.pass(anyDelay.Draw(t, "time"))
					slices.SortStableFunc(pending, func(a, b setting) int { return a.due.Compare(b.due) })
					var want []int
					for ; len(pending) > 0 && !pending[0].due.After(time.Now()); pending = pending[1:] {
						want = append(want, pending[0].timer)
					}
					require.Equal(t, want, ran)
					ran = nil
				},
			})
		})
	})
}

// BenchmarkTimers sets, puts off and runs each of so many timers of one actor.
func BenchmarkTimers(b *testing.B) {
	for _, count := range []int{10_000, 100_000} {
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			bench, timers := &timerBench{}, make([]*Timer, count)
			for i := range timers {
				timers[i] = bench.timers.New(&bench.actor, bench.post, func() { bench.runs++ })
			}
			b.ReportAllocs()
			for b.Loop() {
				for _, d := range []time.Duration{time.Hour, 2 * time.Hour, 0} {
					for _, timer := range timers {
						timer.Reset(d)
					}
				}
				for bench.runs = 0; bench.runs < count; {
					bench.takeTurn()
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/timer")
		})
	}
}
