package qpactor

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
)

// A task is a func that runs in line with an actor's callbacks. It comes from Do, from a timer,
// from an operation's result, or from an event that the handler observes.

// Events that the handler only observes are dropped once this many tasks wait.
const mostObservedEvents = 8 * actor.MaxTasks

// pendingTasks is the tasks that cannot be handed to the actor's scheduler yet.
type pendingTasks struct {
	// beforeOpen holds the tasks that wait for OnOpen.
	beforeOpen []func()
	// results counts the accepted operations whose result will become a task.
	results int
}

// postLocked queues a task behind OnOpen. It reports false if it is too late, because OnClose is
// due.
func (c *core) postLocked(task func()) bool {
	if c.life.HasOpened() || c.life.IsTornDown() {
		return c.actor.Post(task)
	}
	c.tasks.beforeOpen = append(c.tasks.beforeOpen, task)
	return true
}

// releaseEarlyTasksLocked queues the tasks that have waited for OnOpen.
func (c *core) releaseEarlyTasksLocked() {
	for _, task := range c.tasks.beforeOpen {
		c.actor.Post(task)
	}
	c.tasks.beforeOpen = nil
}

// backlogLocked counts the tasks that wait, and those that accepted operations will add.
func (c *core) backlogLocked() int {
	return c.actor.Tasks() + len(c.tasks.beforeOpen) + c.tasks.results
}

// do queues a task of the user's.
func (c *core) do(task func()) error {
	c.actor.Lock()
	defer c.actor.Unlock()
	if !c.actor.Sealed() && c.backlogLocked() >= actor.MaxTasks {
		c.room.Block()
		return ErrWouldBlock
	}
	if !c.postLocked(task) {
		return c.room.Refusal()
	}
	return nil
}

// reserveResultLocked keeps a place among the tasks for an operation's result. OnClose then waits
// until postResultLocked has filled that place.
func (c *core) reserveResultLocked() error {
	if err := c.room.Refusal(); err != nil {
		return err
	}
	if c.backlogLocked() >= actor.MaxTasks {
		c.room.Block()
		return ErrWouldBlock
	}
	c.tasks.results++
	return nil
}

func (c *core) postResultLocked(task func()) {
	c.tasks.results--
	c.postLocked(task)
}

// observe queues a call of a callback that only watches events, such as OnCompletion. It does
// nothing if the callback is nil. owner is the Conn or the Endpoint that embeds c.
func observe[Owner, Event any](c *core, callback func(Owner, Event), owner Owner, event *Event) {
	if callback == nil {
		return
	}
	copied := *event
	c.actor.Lock()
	defer c.actor.Unlock()
	c.observeLocked(func() { callback(owner, copied) })
}

// observeLocked queues such a call, or counts it as skipped if the actor is far behind.
func (c *core) observeLocked(task func()) {
	if c.backlogLocked() >= mostObservedEvents {
		c.reactor.Counters.EventsSkipped.Add(1)
		return
	}
	c.postLocked(task)
}

func (c *core) afterFunc(d time.Duration, f func()) *Timer {
	t := &Timer{timer: c.timers.New(&c.actor, c.postLocked, f)}
	t.Reset(d)
	return t
}

// Timer is a pending call of [Conn.AfterFunc] or [Endpoint.AfterFunc].
type Timer struct{ timer *actor.Timer }

// Stop cancels the call, and reports whether that kept the func from running. From one of the
// actor's own callbacks it is never too late, unless the func has already run.
func (t *Timer) Stop() bool { return t.timer.Stop() }

// Reset runs the func after d, and reports whether that replaced a pending run.
func (t *Timer) Reset(d time.Duration) bool { return t.timer.Reset(d) }
