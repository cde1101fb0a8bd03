package actor

import (
	"container/heap"
	"math"
	"time"
)

// imminence is how long before a timer's time its actor begins to read the clock between messages. The runtime
// serves its own timers only when it has a free processor, which a busy handler can withhold for about that long.
const imminence = 25 * time.Millisecond

// Timers is the set of an actor's pending timers. They run in the order of their times, and those of one
// time in the order in which they were set. The actor's lock guards it, and the zero value is empty.
type Timers struct{ queue *timerQueue }

// timerQueue exists from an actor's first timer on. Its times count from born.
type timerQueue struct {
	actor   *Actor
	post    func(task func()) bool
	born    time.Time
	pending timerHeap
	// settings counts the calls of Reset.
	settings uint64

	// alarm calls ring at ringsAt, which is never if it is not set.
	alarm   *time.Timer
	ringsAt time.Duration
	// task is runDue, and posted is set from its posting until it returns.
	task   func()
	posted bool
}

const never time.Duration = math.MaxInt64

// Timer runs a func as one of an actor's tasks. Its methods take the actor's lock.
type Timer struct {
	queue   *timerQueue
	run     func()
	due     time.Duration
	setting uint64
	// index is the timer's place in the heap, or notPending.
	index int
}

const notPending = -1

// New makes a stopped timer. The set's timers reach the mailbox through post, which is called with a locked.
func (ts *Timers) New(a *Actor, post func(task func()) bool, run func()) *Timer {
	a.Lock()
	defer a.Unlock()
	if ts.queue == nil {
		ts.queue = &timerQueue{actor: a, post: post, born: time.Now(), ringsAt: never}
		ts.queue.task = ts.queue.runDue
	}
	return &Timer{queue: ts.queue, run: run, index: notPending}
}

// StopAll stops every timer. The actor must be locked.
func (ts *Timers) StopAll() {
	q := ts.queue
	if q == nil {
		return
	}
	for _, t := range q.pending {
		t.index = notPending
	}
	q.pending, q.ringsAt, q.actor.imminent = nil, never, nil
	if q.alarm != nil {
		q.alarm.Stop()
	}
}

// Stop reports whether it kept the func from running.
func (t *Timer) Stop() bool {
	t.queue.actor.Lock()
	defer t.queue.actor.Unlock()
	if t.index == notPending {
		return false
	}
	heap.Remove(&t.queue.pending, t.index)
	return true
}

// Reset runs the func after d, and reports whether it replaced a pending run. It allocates nothing.
func (t *Timer) Reset(d time.Duration) bool {
	q := t.queue
	q.actor.Lock()
	defer q.actor.Unlock()
	if q.actor.sealed {
		return false
	}
	now, wasPending := q.now(), t.index != notPending
	q.settings++
	t.due, t.setting = now+min(d, never-now), q.settings
	if wasPending {
		heap.Fix(&q.pending, t.index)
	} else {
		heap.Push(&q.pending, t)
	}
	q.schedule(now)
	return wasPending
}

func (q *timerQueue) now() time.Duration { return time.Since(q.born) }

// schedule posts the task if the first timer is due, and otherwise sees to it that the queue is looked at in time.
func (q *timerQueue) schedule(now time.Duration) {
	q.actor.imminent = nil
	if q.posted || len(q.pending) == 0 {
		return
	}
	switch due := q.pending[0].due; {
	case due <= now:
		q.posted = q.post(q.task)
	case due-now <= imminence:
		q.actor.imminent = q
		q.ringBy(due, now)
	default:
		q.ringBy(due-imminence, now)
	}
}

// ringBy leaves an earlier alarm as it is, so a timer that is put off with each message costs the runtime nothing.
func (q *timerQueue) ringBy(at, now time.Duration) {
	if at >= q.ringsAt {
		return
	}
	q.ringsAt = at
	if q.alarm == nil {
		q.alarm = time.AfterFunc(at-now, q.ring)
	} else {
		q.alarm.Reset(at - now)
	}
}

func (q *timerQueue) ring() {
	q.actor.Lock()
	defer q.actor.Unlock()
	q.ringsAt = never
	q.schedule(q.now())
}

// runDue runs the timers that were due when it began, up to the budget of a run. The rest follow even if one panics.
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
	return h[i].due < h[j].due || h[i].due == h[j].due && h[i].setting < h[j].setting
}

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *timerHeap) Push(timer any) {
	t := timer.(*Timer)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	t.index = notPending
	return t
}
