package actor

import (
	"container/heap"
	"math"
	"time"
)

const (
	// imminence is how long before a timer is due its actor begins to read the clock between
	// messages. The runtime serves its own timers only when it has a free processor, and a busy
	// handler can keep a processor for about this long.
	imminence = 25 * time.Millisecond

	// never is the time of an alarm that is not set.
	never time.Duration = math.MaxInt64
	// notPending is the index of a timer that is not in the heap.
	notPending = -1
)

// Timers is the set of an actor's timers. They run in the order of their times, and timers with the
// same time run in the order in which they were set. The actor's lock guards the set, and the zero
// value is empty.
type Timers struct{ queue *timerQueue }

// Timer runs a func as one of an actor's tasks. Any goroutine may call its methods, which take the
// actor's lock. That lock guards due, sequence and index.
type Timer struct {
	queue *timerQueue
	run   func()
	due   time.Duration
	// sequence orders the timers that are due at the same time.
	sequence uint64
	// index is the timer's position in the heap, or notPending.
	index int
}

// New makes a stopped timer that calls run. The set hands its task to the actor through post, which
// it calls with the actor locked. New itself takes that lock.
func (ts *Timers) New(a *Actor, post func(task func()) bool, run func()) *Timer {
	a.Lock()
	defer a.Unlock()
	if ts.queue == nil {
		ts.queue = &timerQueue{actor: a, post: post, epoch: time.Now(), alarmAt: never}
		ts.queue.task = ts.queue.runDue
	}
	return &Timer{queue: ts.queue, run: run, index: notPending}
}

// StopAll stops every timer of the set. The actor must be locked.
func (ts *Timers) StopAll() {
	q := ts.queue
	if q == nil {
		return
	}
	for _, t := range q.pending {
		t.index = notPending
	}
	q.pending = nil
	q.alarmAt = never
	q.actor.imminent = nil
	if q.alarm != nil {
		q.alarm.Stop()
	}
}

// Reset has the func run after d, and reports whether that replaced a pending run. It allocates
// nothing, and does nothing once the actor is sealed.
func (t *Timer) Reset(d time.Duration) bool {
	q := t.queue
	q.actor.Lock()
	defer q.actor.Unlock()
	if q.actor.sealed {
		return false
	}
	now := q.now()
	t.due = now + min(d, never-now)
	q.resets++
	t.sequence = q.resets
	wasPending := t.index != notPending
	if wasPending {
		heap.Fix(&q.pending, t.index)
	} else {
		heap.Push(&q.pending, t)
	}
	q.schedule(now)
	return wasPending
}

// Stop cancels the timer, and reports whether that kept the func from running.
func (t *Timer) Stop() bool {
	t.queue.actor.Lock()
	defer t.queue.actor.Unlock()
	if t.index == notPending {
		return false
	}
	heap.Remove(&t.queue.pending, t.index)
	return true
}

// timerQueue serves all of an actor's timers with one runtime timer, the alarm. It exists from the
// actor's first timer on. The fields actor, post, epoch and task never change, and the actor's lock
// guards the others.
type timerQueue struct {
	actor *Actor
	post  func(task func()) bool
	// epoch is the zero of all the queue's times.
	epoch   time.Time
	pending timerHeap
	// resets counts the calls of Reset.
	resets uint64

	// alarm calls onAlarm at the time alarmAt.
	alarm   *time.Timer
	alarmAt time.Duration
	// task is the method value of runDue. posted is set from when it is posted until it returns.
	task   func()
	posted bool
}

func (q *timerQueue) now() time.Duration { return time.Since(q.epoch) }

// schedule posts the task if the first timer is due. Otherwise it makes sure that it is itself
// called again in time. The actor is locked.
func (q *timerQueue) schedule(now time.Duration) {
	q.actor.imminent = nil
	if q.posted || len(q.pending) == 0 {
		return
	}
	due := q.pending[0].due
	switch {
	case due <= now:
		q.posted = q.post(q.task)
	case due-now <= imminence:
		q.actor.imminent = q
		q.setAlarmBy(due, now)
	default:
		q.setAlarmBy(due-imminence, now)
	}
}

// setAlarmBy makes sure that the alarm fires no later than at. It leaves an earlier alarm as it is,
// so a timer that is put off with each message costs the runtime nothing.
func (q *timerQueue) setAlarmBy(at, now time.Duration) {
	if at >= q.alarmAt {
		return
	}
	q.alarmAt = at
	if q.alarm == nil {
		q.alarm = time.AfterFunc(at-now, q.onAlarm)
	} else {
		q.alarm.Reset(at - now)
	}
}

func (q *timerQueue) onAlarm() {
	q.actor.Lock()
	defer q.actor.Unlock()
	q.alarmAt = never
	q.schedule(q.now())
}

// runDue is the task that runs the timers which were due when it began, up to RunBudget of them.
// The rest are scheduled again, even if one of these panics.
func (q *timerQueue) runDue() {
	defer func() {
		q.actor.Lock()
		defer q.actor.Unlock()
		q.posted = false
		q.schedule(q.now())
	}()
	now := q.now()
	for range RunBudget {
		t := q.takeDue(now)
		if t == nil {
			return
		}
		t.run()
	}
}

func (q *timerQueue) takeDue(now time.Duration) *Timer {
	q.actor.Lock()
	defer q.actor.Unlock()
	if len(q.pending) == 0 || q.pending[0].due > now {
		return nil
	}
	return heap.Pop(&q.pending).(*Timer)
}

// timerHeap is a heap.Interface that has the next timer to run on top.
type timerHeap []*Timer

func (h timerHeap) Len() int { return len(h) }

func (h timerHeap) Less(i, j int) bool {
	if h[i].due != h[j].due {
		return h[i].due < h[j].due
	}
	return h[i].sequence < h[j].sequence
}

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index = i
	h[j].index = j
}

func (h *timerHeap) Push(timer any) {
	t := timer.(*Timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	t.index = notPending
	return t
}
