package actor

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// timerBench is one timer whose firings wait, as in a mailbox, until runDue.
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
				b.Timer = b.timers.New(&b.actor, func(task func()) bool {
					b.due = append(b.due, task)
					return true
				}, func() { b.runs++ })
				assert.False(t, b.Reset(time.Hour), "a new timer is not pending")
				test(t, b)
			})
		})
	}
}

// pass lets time go by, and returns how often the func has run once the actor has had its turn.
func (b *timerBench) pass(d time.Duration) int {
	b.sleep(d)
	b.actor.Lock()
	due := b.due
	b.due = nil
	b.actor.Unlock()
	for _, task := range due {
		task()
	}
	return b.runs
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
