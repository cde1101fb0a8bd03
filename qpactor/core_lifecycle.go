package qpactor

import (
	"cmp"
	"context"
	"errors"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// Stage is how far an actor has got between its handshake and its OnClose. It is
// for diagnosis: print it. The manual's architecture page has the stages.
type Stage uint8

// An actor's stage only rises, and only in enterLocked. Each says what the
// actor waits for there, and so why its OnClose has not yet come.
const (
	// stageOpening waits for the handshake and OnRequest, up to HandshakeTimeout.
	// A dial that fails passes through the later stages too, but gets no OnClose.
	stageOpening Stage = iota
	// stageOpen lasts until an abort, a failure or the end of a graceful close. That close waits for the send
	// queue to empty and for the device to complete it and, if managed, for the peer to confirm that and to end
	// too. If no message or transfer moves for CloseTimeout (10 s by default), it ends with ErrStalled.
	stageOpen
	// stageStopping waits for the slow calls that the actor has out on a lane. On kernel
	// iWARP one can be a connect, which takes TCP about two minutes to give up.
	stageStopping
	// stageAwaitingEstablished is for a connection whose first message came before the
	// CM's ESTABLISHED, and opened it. It waits for that event, up to a second.
	stageAwaitingEstablished
	// stageAwaitingAcks is for a raw connection whose peer's disconnect came before the
	// acknowledgement of its last requests. It waits for that, up to half a second.
	stageAwaitingAcks
	// stageDisconnecting waits for one slow call: the reject, the disconnect, or the QP's move to the error state.
	stageDisconnecting
	// stageAwaitingDisconnect is for a connection that is ending without a cause so far. It waits for the CM's DISCONNECTED,
	// up to a second, and after a raw connection's graceful close its QP works until then. On the provider "soft", which is not Soft-RoCE,
	// a graceful close waits up to a minute, while the peer takes the last bytes.
	stageAwaitingDisconnect
	// stageDraining waits up to 250 ms for flushed requests, and then for a lane to destroy the QP.
	stageDraining
	// stageDelivering waits, with no limit, for the handler to take the messages that had arrived: so for a
	// worker, for a callback to return, or for Resume. Close resumes too, and an abort drops the messages.
	stageDelivering
	// stageSealed takes no more funcs or timers. It waits, with no limit, for those that it has taken to run.
	stageSealed
	// stageClosed begins with OnClose. When that returns, the actor gives up its place in every limit.
	stageClosed
)

// String names the stage.
func (s Stage) String() string {
	names := [...]string{"opening", "open", "stopping", "awaiting ESTABLISHED", "awaiting acknowledgements",
		"disconnecting", "awaiting DISCONNECTED", "draining", "delivering", "sealed", "closed"}
	return names[min(s, stageClosed)]
}

// intent is how the actor has been asked to end. Any goroutine may raise it, in
// askLocked, and the reactor acts on it in its next flush.
type intent uint8

const (
	intentStay intent = iota
	// intentCloseWrite takes no more sends.
	intentCloseWrite
	// intentClose also asks the peer to end.
	intentClose
	// intentAbort sends and delivers nothing more.
	intentAbort
)

// life is what the actor's lock guards of its life cycle, besides stage and intent.
type life struct {
	// opened is set by the reactor, which reads it without the lock.
	opened bool
	// owesClose is set once the user has the actor, or is sure to get it.
	owesClose bool
	// endedWell means that a graceful close is complete, whatever the teardown stirs up.
	endedWell bool
	// lastStage is stageSealed or stageClosed, once the actor is that far.
	lastStage Stage
	// cause is for OnClose. lateCause is that of an abort during a teardown which may yet find an earlier one.
	cause, lateCause error
	// firstRefusal is what sends got before the cause was known.
	firstRefusal error
	// early is the tasks that wait for OnOpen, and promised counts the results that are still to be queued.
	early    []func()
	promised int
}

// enterLocked keeps the last stages apart, since a worker enters them while the reactor reads c.stage without the lock.
func (c *core) enterLocked(s Stage) {
	if s > stageDelivering {
		c.life.lastStage = s
	} else {
		c.stage = max(c.stage, s)
	}
}

func (c *core) stageLocked() Stage { return max(c.stage, c.life.lastStage) }

func (c *core) enter(s Stage) {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.enterLocked(s)
}

// setCauseLocked keeps the first cause.
func (c *core) setCauseLocked(cause error) { c.life.cause = cmp.Or(c.life.cause, cause) }

// askLocked raises the intent. Sends that come later are refused, for the reason why if the actor has no cause.
func (c *core) askLocked(i intent, why error) {
	c.intent = max(c.intent, i)
	c.refuseSendsLocked(why)
	if i >= intentClose {
		c.inbox.paused = false
		c.wakeIfDueLocked()
	}
	c.scheduleReviewLocked()
}

func (c *core) ask(i intent) {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.askLocked(i, nil)
}

func (c *core) abortLocked(cause error) {
	if c.intent == intentAbort || c.stageLocked() == stageClosed {
		return
	}
	if c.stage >= stageStopping && c.stage < stageDelivering {
		c.life.lateCause = cause
	} else {
		c.setCauseLocked(cause)
	}
	c.askLocked(intentAbort, nil)
}

func (c *core) abort(cause error) {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.abortLocked(cause)
}

// userAbort ignores the actor's own refusal, so that aborting on any failed send never spoils a graceful close.
func (c *core) userAbort(cause error) {
	c.actor.Lock()
	first, latest := c.life.firstRefusal, c.room.refusal
	c.actor.Unlock()
	if first == nil || !errors.Is(cause, first) && !errors.Is(cause, latest) {
		c.abort(abortedBy(cause))
	}
}

func (c *core) isStopping() bool {
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.intent == intentAbort || c.stage >= stageStopping
}

// open queues OnOpen, and reports false if it is too late. Data that trails a disconnect can still open an actor. Reactor only.
func (c *core) open() bool {
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.intent == intentAbort || c.life.cause != nil {
		return false
	}
	c.enterLocked(stageOpen)
	c.life.opened, c.life.owesClose = true, true
	c.inbox.greeted = !c.has.onOpen && len(c.life.early) == 0
	if !c.inbox.greeted {
		c.actor.Post(c.greet)
	}
	c.releaseEarlyTasksLocked()
	c.wakeIfDueLocked()
	c.scheduleReviewLocked()
	return true
}

func (c *core) greet() {
	c.actor.Lock()
	c.inbox.greeted = true
	c.actor.Unlock()
	if c.has.onOpen {
		c.transport.onOpen()
	}
}

func (c *core) releaseEarlyTasksLocked() {
	for _, task := range c.life.early {
		c.actor.Post(task)
	}
	c.life.early = nil
}

// opening is all that waits until the actor has opened or never will.
type opening struct {
	// postponed belongs to the reactor, once the actor has joined its loop.
	postponed []func()
	// over is nil unless someone is going to call awaitOpen.
	over chan struct{}
}

func (o *opening) postpone(f func()) { o.postponed = append(o.postponed, f) }

// expectWaiter comes before the actor joins its loop.
func (o *opening) expectWaiter() {
	o.over = make(chan struct{})
	o.postpone(func() { close(o.over) })
}

// resume runs what was postponed.
func (o *opening) resume() {
	postponed := o.postponed
	o.postponed = nil
	for _, f := range postponed {
		f()
	}
}

// awaitOpen waits until the actor has opened, or gives the reason why it never will. giveUpLocked explains the end of ctx.
func (c *core) awaitOpen(ctx context.Context, giveUpLocked func() error) error {
	select {
	case <-c.opening.over:
	case <-ctx.Done():
	}
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.life.opened {
		return nil
	}
	if ctx.Err() != nil {
		c.abortLocked(giveUpLocked())
	}
	return cmp.Or(c.life.cause, c.life.lateCause)
}

// stop begins the teardown, or moves it on. The cause is nil if there is none yet. Reactor only.
func (c *core) stop(cause error) {
	c.actor.Lock()
	if !c.life.endedWell && c.stage < stageDelivering {
		c.setCauseLocked(cause)
	}
	first := c.stage < stageStopping
	if first {
		c.enterLocked(stageStopping)
		c.refuseSendsLocked(nil)
		c.wakeIfDueLocked()
	}
	c.actor.Unlock()
	if first {
		c.transport.stopping()
		c.opening.resume()
	}
	if c.steps == 0 {
		c.transport.continueTeardown()
	}
}

// drain destroys the QP, if there is one. It then calls closeRest, which may block or be nil, and last reclaim, on the reactor.
func (c *core) drain(closeRest, reclaim func()) {
	c.enter(stageDraining)
	if c.link != nil {
		c.link.Drain(closeRest, reclaim)
		return
	}
	c.reactor.Lanes.Blocking.Go(func() {
		closeRest()
		c.reactor.Post(reclaim)
	})
}

// settleCauseLocked fixes the cause once the QP is gone. It returns the error of all work that is left unfinished.
func (c *core) settleCauseLocked() (unfinished error) {
	c.setCauseLocked(c.life.lateCause)
	closed := &closedError{c.life.cause}
	if c.life.cause != nil {
		c.room.refusal = c.transport.refusalFor(closed)
	}
	return closed
}

// finish ends the teardown. The QP is gone, and all operations have their results. Reactor only.
func (c *core) finish() {
	if c.device != nil {
		c.device.Release()
	}
	c.actor.Lock()
	defer c.actor.Unlock()
	c.setCauseLocked(c.life.lateCause)
	c.enterLocked(stageDelivering)
	if c.life.owesClose {
		c.releaseEarlyTasksLocked()
	}
	c.life.early = nil
	if !c.life.owesClose && c.actor.Idle() && c.inbox.waiting() == 0 {
		// No user has this actor, so it needs no worker to end.
		c.actor.Seal()
		c.enterLocked(stageClosed)
		c.leave()
		return
	}
	c.actor.Wake()
}

// closeIfDueLocked is the end of every turn from stageDelivering on.
func (c *core) closeIfDueLocked() {
	if c.stageLocked() == stageDelivering && c.inbox.waiting() == 0 && c.life.promised == 0 {
		// Not before: a paused handler may need a task to resume. Not later: tasks can renew themselves for ever.
		c.enterLocked(stageSealed)
		c.actor.Seal()
		c.timers.StopAll()
	}
	if c.stageLocked() != stageSealed || c.actor.Tasks() > 0 {
		return
	}
	c.enterLocked(stageClosed)
	c.inbox.shrink()
	cause, owed := c.life.cause, c.life.owesClose
	c.actor.BeginCallback()
	func() {
		defer c.leave()
		if owed {
			c.transport.onClose(cause)
		}
	}()
	c.actor.EndCallback()
}

func (c *core) leave() {
	c.transport.leaveLimits()
	c.reactor.Leave((*coreMember)(c))
}

// closeLevel is how loudly to log an actor's end.
func closeLevel(ending reactor.Ending) zapcore.Level {
	switch ending {
	case reactor.EndClean, reactor.EndIdle:
		return zap.DebugLevel
	case reactor.EndAborted, reactor.EndReset:
		return zap.InfoLevel
	default:
		return zap.WarnLevel
	}
}

// coreMember is the actor as its loop's shutdown sees it.
type coreMember core

func (m *coreMember) Shutdown() {
	c := (*core)(m)
	c.actor.Lock()
	defer c.actor.Unlock()
	// An accepted connection's peer may have begun to send, so let it open first.
	if c.life.owesClose {
		c.askLocked(intentClose, nil)
	} else {
		c.abortLocked(loop.ErrClosed)
	}
}

func (m *coreMember) Abort(cause error) { (*core)(m).abort(abortedBy(cause)) }
