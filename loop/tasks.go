package loop

import (
	"errors"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

// ErrWouldBlock means that a bounded queue is full, and that nothing was added to it.
var ErrWouldBlock = errors.New("the queue is full; try again when it has drained")

// Do runs f as a callback of the loop. Such funcs, and the loop's timers, run
// one at a time and in order. A panic in one is counted and logged, or with no
// logger written to standard error. Do fails with
// [ErrWouldBlock] while 4,096 are waiting, and with [ErrClosed] once a shutdown has begun.
func (l *Loop) Do(f func()) error {
	t := l.tasks
	t.box.Lock()
	defer t.box.Unlock()
	if t.box.Tasks() >= actor.MaxTasks {
		return ErrWouldBlock
	}
	if !t.box.Post(f) {
		return ErrClosed
	}
	return nil
}

// AfterFunc runs f after d, in line with the funcs given to [Loop.Do]. A shutdown stops it.
func (l *Loop) AfterFunc(d time.Duration, f func()) *Timer {
	t := &Timer{l.tasks.timers.New(&l.tasks.box, l.tasks.box.Post, f)}
	t.Reset(d)
	return t
}

// Timer is a pending call of [Loop.AfterFunc].
type Timer struct{ timer *actor.Timer }

// Stop reports whether it kept the func from running.
func (t *Timer) Stop() bool { return t.timer.Stop() }

// Reset runs the func after d, and reports whether that replaced a pending run.
func (t *Timer) Reset(d time.Duration) bool { return t.timer.Reset(d) }

// tasks is an actor that has nothing but tasks, and ends with its loop.
type tasks struct {
	box    actor.Actor
	timers actor.Timers
	r      *reactor.Reactor
	// sealed runs, locked, when the actor stops taking tasks.
	sealed func()
}

func newTasks(r *reactor.Reactor) *tasks {
	t := &tasks{r: r}
	t.box.Init(r.Scheduler, t, false)
	if r.Join(t) != nil {
		t.box.Seal()
	}
	return t
}

func (t *tasks) Deliver() bool {
	if t.box.Sealed() && t.box.Tasks() == 0 {
		t.r.Leave(t)
	}
	return false
}

func (t *tasks) Crashed(value any, stack []byte) { t.r.ReportPanic(t, value, stack, false) }

func (t *tasks) String() string { return "a func given to the loop's Do, AfterFunc or Watch" }

func (t *tasks) Shutdown() {
	t.box.Lock()
	defer t.box.Unlock()
	if t.box.Sealed() {
		return
	}
	t.box.Seal()
	t.timers.StopAll()
	if t.sealed != nil {
		t.sealed()
	}
	t.box.Wake()
}

func (t *tasks) Abort(error) { t.Shutdown() }
