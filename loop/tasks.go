package loop

import (
	"errors"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

// ErrWouldBlock means that a bounded queue is full, and that nothing was added to it.
var ErrWouldBlock = errors.New("the queue is full; try again when it has drained")

// Do has f run as a callback of the loop. The funcs given to Do and to [Loop.AfterFunc] run one at
// a time, and in order. A panic in one is counted and logged or, if the loop has no logger, written
// to standard error.
//
// Do fails with [ErrWouldBlock] while 4,096 funcs are waiting, and with [ErrClosed] once a shutdown
// has begun.
func (l *Loop) Do(f func()) error {
	tasks := &l.tasks.actor
	tasks.Lock()
	defer tasks.Unlock()
	if tasks.Tasks() >= actor.MaxTasks {
		return ErrWouldBlock
	}
	if !tasks.Post(f) {
		return ErrClosed
	}
	return nil
}

// AfterFunc has f run after d, in the same queue as the funcs given to [Loop.Do]. A shutdown stops
// the timer.
func (l *Loop) AfterFunc(d time.Duration, f func()) *Timer {
	tasks := &l.tasks.actor
	timer := l.tasks.timers.New(tasks, tasks.Post, f)
	timer.Reset(d)
	return &Timer{timer: timer}
}

// Timer is a pending call of [Loop.AfterFunc]. Any goroutine may call its methods.
type Timer struct{ timer *actor.Timer }

// Stop cancels the timer, and reports whether that kept the func from running.
func (t *Timer) Stop() bool { return t.timer.Stop() }

// Reset has the func run after d, and reports whether that replaced a pending run.
func (t *Timer) Reset(d time.Duration) bool { return t.timer.Reset(d) }

// taskActor runs funcs, called tasks, one at a time as callbacks of the loop. Unlike the actor of a
// connection, it has no messages to deliver. It joins the reactor as a member, so a shutdown waits
// for the tasks that it has accepted. A shutdown also seals the actor, which means that the actor
// refuses later tasks.
//
// The actor's lock guards timers and onSeal.
type taskActor struct {
	actor   actor.Actor
	timers  actor.Timers
	reactor *reactor.Reactor
	// onSeal, if it is set, is called when the actor is sealed, with the actor's lock held.
	onSeal func()
}

// newTaskActor returns an actor, which is already sealed if the loop's shutdown has begun.
func newTaskActor(r *reactor.Reactor) *taskActor {
	t := &taskActor{reactor: r}
	const inline = false // A task may block, so it needs a worker if the loop has workers.
	t.actor.Init(r.Scheduler, t, inline)
	if err := r.Join(t); err != nil {
		t.actor.Seal()
	}
	return t
}

// Shutdown stops the timers and refuses later tasks. It implements reactor.Member.
func (t *taskActor) Shutdown() {
	t.actor.Lock()
	defer t.actor.Unlock()
	if t.actor.Sealed() {
		return
	}
	t.actor.Seal()
	t.timers.StopAll()
	if t.onSeal != nil {
		t.onSeal()
	}
	t.actor.Wake()
}

// Abort does no more than Shutdown, because a task that has been accepted always runs.
func (t *taskActor) Abort(error) { t.Shutdown() }

// Deliver has no messages to deliver. It only takes a sealed actor out of the reactor's members,
// once the last task has run. It implements actor.Behaviour.
func (t *taskActor) Deliver() (more bool) {
	if t.actor.Sealed() && t.actor.Tasks() == 0 {
		t.reactor.Leave(t)
	}
	return false
}

// Crashed reports a task's panic. The other tasks still run.
func (t *taskActor) Crashed(value any, stack []byte) {
	const takenByOnClose = false // A task has no OnClose that could report the panic.
	t.reactor.ReportPanic(t, value, stack, takenByOnClose)
}

// String names the actor in logs.
func (t *taskActor) String() string { return "a func given to the loop's Do, AfterFunc or Watch" }
