package qpactor

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// core is the actor that a Conn and an Endpoint both are: its mailbox, tasks,
// back-pressure and life cycle. A method whose name ends in Locked needs box's lock.
//
// What a message touches comes first, up to life, so that it can be prefetched in one piece.
type core struct {
	actor actor.Actor

	// These never change.
	reactor   *reactor.Reactor
	transport transport
	dirty     reactor.Dirty

	// These change under the lock, and only on the reactor or in one of its
	// steps. So the reactor reads them without the lock.
	link  *queues.Link
	stage Stage

	// The lock guards these.
	intent intent
	// flushDue is set while the reactor has yet to flush, and reviewDue if that flush must also look at intent and timeouts.
	flushDue, reviewDue bool
	inbox               inbox
	room                sendRoom
	life                life
	timers              actor.Timers

	// These are set before the user sees the actor. device stays nil if it could not be opened.
	loop     *loop.Loop
	id       *cmevents.ID
	device   *queues.Device
	spec     queues.LinkSpec
	local    netip.AddrPort
	peerData []byte
	// namespace is where the actor's slow calls run.
	namespace *netns.Namespace
	has       struct{ onOpen, onWritable, onClose bool }

	// These belong to the reactor. steps counts the calls that are out on a lane.
	steps   int
	opening opening
	sweep   reactor.SweepEntry

	userState atomic.Pointer[stateEntry]
}

// transport is what RC and UD do differently.
type transport interface {
	fmt.Stringer
	// deliverLocked runs the callback for one arrival.
	deliverLocked(a *arrival)
	// repostLocked gives a receive buffer back to the device, once its message has been delivered. Reactor only.
	repostLocked(slot uint32, buf *bufpool.Buffer)
	onOpen()
	onWritable()
	onClose(cause error)
	// refusalFor is the error of work that comes too late.
	refusalFor(closed *closedError) error
	// stopping runs on the reactor when the actor enters stageStopping.
	stopping()
	// continueTeardown takes the next step towards core.finish, if it can. It runs
	// on the reactor whenever something may have changed and no step is out.
	continueTeardown()
	// leaveLimits gives up the actor's place in counts and limits.
	leaveLimits()
}

// events is what the reactor tells an actor. Conn and Endpoint take it through
// a second type over the same struct, which keeps these methods out of their API.
type events interface {
	queues.LinkOwner
	reactor.Flusher
	reactor.CMHandler
	reactor.Sweeper
}

func reactorOf(l *loop.Loop) *reactor.Reactor { return handle.Get[*reactor.Reactor](l) }

func (c *core) init(l *loop.Loop, id *cmevents.ID, t transport, ev events, inline bool) {
	c.reactor, c.loop, c.id, c.transport = reactorOf(l), l, id, t
	c.actor.Init(c.reactor.Scheduler, (*coreActor)(c), inline)
	c.dirty.Flusher, c.sweep.Sweeper = ev, ev
	c.inbox.shrink()
}

// joinLocked fails if the loop is shutting down. Otherwise the actor owns its id.
func (c *core) joinLocked(ev events) error {
	if err := c.reactor.Join((*coreMember)(c)); err != nil {
		return err
	}
	c.reactor.Route(c.id, ev)
	return nil
}

// scheduleFlushLocked has the reactor post the actor's queued work.
func (c *core) scheduleFlushLocked() {
	if !c.flushDue {
		c.flushDue = true
		c.reactor.MarkDirty(&c.dirty)
	}
}

// markForPushLocked is scheduleFlushLocked for a caller that ends with unlockAndPush. It wakes nobody.
func (c *core) markForPushLocked() {
	if !c.flushDue {
		c.flushDue = true
		c.reactor.MarkForPush(&c.dirty)
	}
}

func (c *core) scheduleReviewLocked() {
	c.reviewDue = true
	c.scheduleFlushLocked()
}

func (c *core) scheduleFlush() {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.scheduleFlushLocked()
}

// unlockAndPush ends a call that may have queued work, which the caller then posts itself if waiting would gain nothing.
func (c *core) unlockAndPush() {
	c.actor.Unlock()
	c.reactor.Push()
}

// unlocked gives up the lock for f, such as a long copy.
func (c *core) unlocked(f func()) {
	c.actor.Unlock()
	defer c.actor.Lock()
	f()
}

// acquireDevice opens the loop's PD and pools on the id's device. It may block, so call it in a step.
func (c *core) acquireDevice() error {
	d, err := c.reactor.Queues.Device(c.id.Device())
	c.actor.Lock()
	defer c.actor.Unlock()
	c.device, c.local = d, c.id.LocalAddr()
	return err
}

// createLink makes the QP. It may block, so call it in a step.
func (c *core) createLink(owner queues.LinkOwner) error {
	link, err := c.device.NewLink(c.id, c.spec, owner)
	c.actor.Lock()
	defer c.actor.Unlock()
	c.link = link
	return err
}

// startLink posts the receives, and reports whether the opening can go on.
func (c *core) startLink() bool {
	if err := c.link.Start(); err != nil {
		c.stop(err)
	}
	return c.stage == stageOpening
}

func (c *core) qp() *verbs.QP {
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.link == nil {
		return nil
	}
	return c.link.QP
}

func (c *core) deviceRemoved() {
	c.actor.Lock()
	d := c.device
	c.actor.Unlock()
	c.stop(fmt.Errorf("%v: %w", c.id.Device(), cmevents.ErrDeviceRemoved))
	if d != nil {
		d.Removed()
	}
}

// postLocked queues a callback behind OnOpen, and reports false once OnClose is due.
func (c *core) postLocked(task func()) bool {
	if c.life.opened || c.stage >= stageDelivering {
		return c.actor.Post(task)
	}
	c.life.early = append(c.life.early, task)
	return true
}

// backlogLocked counts the callbacks that wait, and those that accepted operations will add.
func (c *core) backlogLocked() int { return c.actor.Tasks() + len(c.life.early) + c.life.promised }

// promiseLocked keeps room for a result's callback, and holds back OnClose until fulfilLocked has queued it.
func (c *core) promiseLocked() error {
	switch {
	case c.room.refusal != nil:
		return c.room.refusal
	case c.backlogLocked() >= actor.MaxTasks:
		c.room.blocked = true
		return ErrWouldBlock
	}
	c.life.promised++
	return nil
}

func (c *core) fulfilLocked(task func()) {
	c.life.promised--
	c.postLocked(task)
}

// showLocked queues a callback that only observes, unless the actor is far behind.
func (c *core) showLocked(task func()) {
	if c.backlogLocked() >= 8*actor.MaxTasks {
		c.reactor.Counters.Unheard.Add(1)
		return
	}
	c.postLocked(task)
}

// show has callback, unless it is nil, observe an event of the actor a, whose core is c.
func show[Actor, Event any](c *core, callback func(Actor, Event), a Actor, event *Event) {
	if callback == nil {
		return
	}
	copied := *event
	c.actor.Lock()
	defer c.actor.Unlock()
	c.showLocked(func() { callback(a, copied) })
}

func (c *core) do(f func()) error {
	c.actor.Lock()
	defer c.actor.Unlock()
	switch {
	case !c.actor.Sealed() && c.backlogLocked() >= actor.MaxTasks:
		c.room.blocked = true
		return ErrWouldBlock
	case !c.postLocked(f):
		return c.room.refusal
	}
	return nil
}

func (c *core) afterFunc(d time.Duration, f func()) *Timer {
	t := &Timer{c.timers.New(&c.actor, c.postLocked, f)}
	t.Reset(d)
	return t
}

// Timer is a pending call of AfterFunc.
type Timer struct{ timer *actor.Timer }

// Stop reports whether it kept the func from running. From one of the actor's
// own callbacks it always does, unless the func has already run.
func (t *Timer) Stop() bool { return t.timer.Stop() }

// Reset runs the func after d, and reports whether that replaced a pending run.
func (t *Timer) Reset(d time.Duration) bool { return t.timer.Reset(d) }

// stateEntry is a link in the list of a user's values, one of each type.
type stateEntry struct {
	value any
	next  *stateEntry
}

func stateIn[T any](c *core) *T {
	for {
		first := c.userState.Load()
		for entry := first; entry != nil; entry = entry.next {
			if value, ok := entry.value.(*T); ok {
				return value
			}
		}
		if value := new(T); c.userState.CompareAndSwap(first, &stateEntry{value, first}) {
			return value
		}
	}
}
