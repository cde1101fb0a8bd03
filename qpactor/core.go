package qpactor

import (
	"fmt"
	"net/netip"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// core is what a Conn and an Endpoint have in common: the actor that runs their callbacks, the
// inbox, the room in the send queue and the life cycle. Its methods are in the files core_*.go.
//
// "The lock" is always the actor's. A method whose name ends in Locked must be called with it held.
// The reactor is the goroutine that polls the loop's devices at present, and "Reactor only" marks
// what no other goroutine may call. docs/architecture.md has a glossary of the other terms.
//
// The fields that a message touches come first and end with life, so that the reactor can prefetch
// them in one piece.
type core struct {
	actor actor.Actor

	// These fields never change.
	reactor   *reactor.Reactor
	transport transport
	dirty     reactor.Dirty

	// link is the QP. It is set once, under the lock, by a slow call whose result the reactor waits
	// for. So the reactor may read it without the lock.
	link *queues.Link

	// The lock guards these fields. flushDue is set while the actor waits for the reactor to flush
	// it, and reviewDue if that flush must also look at the intent and the timeouts.
	flushDue  bool
	reviewDue bool
	inbox     inbox
	room      flow.Room
	life      lifecycle.Life
	tasks     pendingTasks
	timers    actor.Timers
	// firstRefusal is the error that sends got before the cause of the end was known.
	firstRefusal error

	// These fields are set before the user sees the actor. device stays nil if it did not open.
	loop     *loop.Loop
	id       *cmevents.ID
	device   *queues.Device
	spec     queues.LinkSpec
	local    netip.AddrPort
	peerData []byte
	// namespace is the network namespace in which the actor's steps run.
	namespace  *netns.Namespace
	hasOnOpen  bool
	hasOnClose bool

	// These fields belong to the reactor. steps counts the unfinished steps, which are slow calls
	// that run off the reactor (core_step.go). isPinning is set while one pins a region.
	steps     int
	isPinning bool
	opening   opening
	sweep     reactor.SweepEntry

	userState atomic.Pointer[stateEntry]
}

// transport is what the core needs from the Conn or the Endpoint that embeds it.
type transport interface {
	fmt.Stringer

	// deliverLocked runs the callback for one arrival.
	deliverLocked(a *arrival)
	// repostLocked gives a receive buffer back to the device, once its message has been delivered.
	// It runs on the reactor.
	repostLocked(slot uint32, buf *bufpool.Buffer)

	// These three run the handler's callbacks of the same names.
	onOpen()
	onWritable()
	onClose(cause error)

	// refusalFor returns the error for work that comes once the actor is ending.
	refusalFor(closed *closedError) error
	// beginTeardown runs once, on the reactor, when the actor stops.
	beginTeardown()
	// continueTeardown takes the next step towards finishTeardown, if it can. It runs on the
	// reactor whenever something may have changed and no step is out.
	continueTeardown()
	// leaveLimits stops counting the actor against the limits of its listener and its loop.
	leaveLimits()
}

// events is everything that the reactor tells an actor. Conn and Endpoint implement it on a second
// type over the same struct (connEvents and endpointEvents), which keeps it out of their API.
type events interface {
	queues.LinkOwner
	reactor.Flusher
	reactor.CMHandler
	reactor.Sweeper
}

func reactorOf(l *loop.Loop) *reactor.Reactor { return handle.Get[*reactor.Reactor](l) }

func (c *core) init(l *loop.Loop, id *cmevents.ID, t transport, ev events, inline bool) {
	c.reactor = reactorOf(l)
	c.loop = l
	c.id = id
	c.transport = t
	c.dirty.Flusher = ev
	c.sweep.Sweeper = ev
	c.actor.Init(c.reactor.Scheduler, (*coreActor)(c), inline)
	c.inbox.shrink()
}

// joinLoop makes the actor a member of its loop and the owner of its id. It fails if the loop is
// shutting down. The caller holds the lock or has a step out, either of which keeps a shutdown from
// tearing the actor down before the id's events are routed to it.
func (c *core) joinLoop(ev events) error {
	if err := c.reactor.Join((*coreMember)(c)); err != nil {
		return err
	}
	c.reactor.RouteCM(c.id, ev)
	return nil
}

// scheduleFlushLocked asks the reactor to visit the actor and post its queued work.
func (c *core) scheduleFlushLocked() {
	if !c.flushDue {
		c.flushDue = true
		c.reactor.MarkDirty(&c.dirty)
	}
}

func (c *core) scheduleFlush() {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.scheduleFlushLocked()
}

// scheduleReviewLocked schedules a flush that also looks at the intent and the timeouts.
func (c *core) scheduleReviewLocked() {
	c.reviewDue = true
	c.scheduleFlushLocked()
}

// markForPushLocked schedules a flush without waking the reactor. The caller must end with
// unlockAndPush, which wakes the reactor only if the caller cannot post the work itself.
func (c *core) markForPushLocked() {
	if !c.flushDue {
		c.flushDue = true
		c.reactor.MarkForPush(&c.dirty)
	}
}

// unlockAndPush ends a call that may have queued work. If the reactor is asleep, the calling
// goroutine posts that work itself, which is faster than waking a thread.
func (c *core) unlockAndPush() {
	c.actor.Unlock()
	c.reactor.Push()
}

// unlocked gives up the lock while it runs f, such as a long copy.
func (c *core) unlocked(f func()) {
	c.actor.Unlock()
	defer c.actor.Lock()
	f()
}

// acquireDevice opens the loop's PD and pools on the id's device. It may block.
func (c *core) acquireDevice() error {
	device, err := c.reactor.Queues.Device(c.id.Device())
	c.actor.Lock()
	defer c.actor.Unlock()
	c.device = device
	c.local = c.id.LocalAddr()
	return err
}

// createLink makes the QP. It may block.
func (c *core) createLink(owner queues.LinkOwner) error {
	link, err := c.device.NewLink(c.id, c.spec, owner)
	c.actor.Lock()
	defer c.actor.Unlock()
	c.link = link
	return err
}

// startLink posts the QP's receives, and reports whether the actor can go on opening.
func (c *core) startLink() bool {
	if err := c.link.Start(); err != nil {
		c.stop(err)
	}
	return c.life.IsOpening()
}

func (c *core) qp() *verbs.QP {
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.link == nil {
		return nil
	}
	return c.link.QP
}

// deviceRemoved stops the actor, and tells the loop that the device is gone.
func (c *core) deviceRemoved() {
	c.actor.Lock()
	device := c.device
	c.actor.Unlock()
	c.stop(fmt.Errorf("%v: %w", c.id.Device(), cmevents.ErrDeviceRemoved))
	if device != nil {
		device.Removed()
	}
}
